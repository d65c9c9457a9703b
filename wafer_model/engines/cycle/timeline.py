"""What each kernel's first PE did and when, and that as a trace for Perfetto."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wafer_model.engines.cycle.loop import WORK
from wafer_model.engines.cycle.microcode import Label, Microcode
from wafer_model.loader.phase import LoadedPhase


class Span(NamedTuple):
    """An instruction from its start to its end, waiting included."""

    kernel: str
    name: str
    layer: str
    step: int
    start: int
    end: int


def spans_of(
    loaded: LoadedPhase, code: Microcode, labels: Sequence[Label], events: np.ndarray
) -> Iterator[Span]:
    """`events` has each row that a kernel's first PE took, with the step and the cycle."""
    owners = np.searchsorted(code.first_row, events[:, 0], "right") - 1
    for k, kernel in enumerate(loaded.kernels):
        taken, start = events[owners == k].tolist(), 0
        for (row, step, time), following in zip(taken, [*taken[1:], None]):
            if following and labels[following[0]] == labels[row] and following[1] == step:
                continue
            # Work begins when its row is taken, and a wait ends then.
            works = code.rows["kind"][row] == WORK
            end = (
                following[2]
                if works and following
                else time + works * int(code.rows["cycles"][row])
            )
            end = int(end)
            if (label := labels[row]).name:
                layer = getattr(kernel.program[label.instruction], "layer", "")
                yield Span(
                    kernel.name, label.name, layer, step + int(code.rows["lead"][row]), start, end
                )
            start = end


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
