"""What each kernel's first PE did and when, and that as a trace for Perfetto."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.kernel import Compute


class Span(NamedTuple):
    """An instruction from its start to its end, waiting included."""

    kernel: str
    name: str
    layer: str
    step: int
    start: int
    end: int


def spans_of(loaded: LoadedPhase, k: int, finishes: Sequence[int]) -> Iterator[Span]:
    """`finishes` are the cycles in which the kernel's first PE finished each action, in turn."""
    kernel, actions = loaded.kernels[k], loaded.actions[k]
    first_step, time = -max(action.lead for action in actions), 0
    for count, finish in enumerate(finishes):
        rounds, position = divmod(count, len(actions))
        action, step = actions[position], first_step + rounds
        if step + action.lead < 0:
            continue
        done = actions[position - 1].instruction + 1 if position else 0
        for work in kernel.program[done : action.instruction]:
            assert isinstance(work, Compute)
            start, time = time, time + loaded.compute_cycles(k, work)
            yield Span(kernel.name, work.operation.name, work.layer, step, start, time)
        if action.instruction < len(kernel.program):
            name = "spread" if action.second_leg else kernel.program[action.instruction].mnemonic
            start, time = time, max(finish + 1, time)
            yield Span(kernel.name, name, "", step + action.lead, start, time)


def changes(column: np.ndarray, before: int, times: np.ndarray) -> list[int]:
    """The times at which a logged value changed."""
    return times[np.diff(column, prepend=before) != 0].tolist()


def chrome_trace(spans: Sequence[Span], clock_hz: int) -> dict[str, Any]:
    """The Trace Event format: one thread for each kernel, in microseconds of the wafer's clock."""
    threads = {name: n for n, name in enumerate(dict.fromkeys(span.kernel for span in spans), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": n, "args": {"name": name}}
        for name, n in threads.items()
    ]
    for span in spans:
        # Whole nanoseconds, so that rounding cannot make neighbours overlap.
        start, end = (cycle * 10**9 // clock_hz for cycle in (span.start, span.end))
        details = {
            "step": span.step,
            "layer": span.layer,
            "cycle": span.start,
            "cycles": span.end - span.start,
        }
        place = {
            "pid": 1,
            "tid": threads[span.kernel],
            "ts": start / 1000,
            "dur": (end - start) / 1000,
        }
        events.append({"ph": "X", "name": span.name, **place, "args": details})
    return {"traceEvents": events, "displayTimeUnit": "ns"}
