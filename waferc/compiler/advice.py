"""Advice that is checked: each piece is a compile with one option changed.

The planner's own price is too rough to promise a gain by, so nothing less than a compile will do.
"""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from codegen.report.formatting import percent
from wafer_model.errors import Error, Fault
from wafer_model.target import WSE2, Target
from waferc.compiler.job import Job, Source
from waferc.compiler.reproducer import summary
from waferc.program import Program

Report = dict[str, Any]
Wanted = bool | Literal["auto"]
_LEAST_GAIN, _MOST_LOSS = 1.05, 1.01
# A model is small if its instructions, and its PEs at this many to one, are no more than this.
_SMALL, _PES_PER_INSTRUCTION = 200, 100
_SHORT_SUMS, _MORE_EFFORT = 32, 2
_MEASURES = {"throughput": "cycles_per_step", "latency": "first_step_cycles"}
_log = logging.getLogger("waferc")


class _Change(NamedTuple):
    """One that is not `likely` is tried only when advice is asked for."""

    action: str
    options: dict[str, Any]
    caveat: str = ""
    likely: bool = True


def parse_advice(value: Any) -> Wanted:
    if isinstance(value, bool):
        return value
    if str(value).strip().lower() != "auto":
        raise Error(f"advice: {value!r} is unknown. Use True, False or 'auto'.")
    return "auto"


def _is_small(program: Program) -> bool:
    steps = sum(len(kernel.program) for loaded in program.phases for kernel in loaded.kernels)
    return steps + program.report["active_pes"] // _PES_PER_INSTRUCTION <= _SMALL


def _fabrics(target: Target, report: Report) -> Iterator[_Change]:
    """Only a WSE-2 has parts that `--target` can name."""
    size = {"name": target.name, "width": target.width, "height": target.height}
    if target != WSE2.model_copy(update=size):
        return
    kernels, sides = report["kernels"], (("x", "width"), ("y", "height"))
    width, height = (
        max(k[at] + k[side] for k in kernels) - min(k[at] for k in kernels) for at, side in sides
    )
    if 2 * width * height <= target.usable_pes:
        # Rows bring I/O channels, so the kernels' own box may be too low.
        for rows in dict.fromkeys((height, target.height)):
            if 2 * width * rows <= target.usable_pes:
                yield _Change("Take a smaller fabric", {"target": f"{width}x{rows}"})
    elif target.width < WSE2.width or target.height < WSE2.height:
        width, height = (
            max(min(2 * getattr(target, side), getattr(WSE2, side)), getattr(target, side))
            for _, side in sides
        )
        yield _Change("Take a larger fabric", {"target": f"{width}x{height}"})


def _changes(job: Job, report: Report) -> Iterator[_Change]:
    streams = report["mode"] == "streaming"
    if job.precision == "fp32":
        caveat = "Operands are rounded to 16 bits, so check the results."
        yield _Change("Use mixed precision", {"precision": "mixed"}, caveat)
    elif not job.short_sums and report["multiply_adds"]:
        caveat = "Sums are rounded to 16 bits, so check the results."
        yield _Change("Use 16-bit sums", {"short_sums": _SHORT_SUMS}, caveat)
    if not (streams or report["phases"] > 1 or job.replicas == "auto"):
        if report["batch"] % 2 == 0:
            yield _Change("Share the batch among replicas", {"replicas": "auto"})
        if report["replicas"] > 1:
            yield _Change("Use one replica", {"replicas": 1})
    if job.mode == "streaming":
        yield _Change("Keep the weights on the fabric", {"mode": "pipelined"})
    elif not streams and job.least_replicas == 1:
        yield _Change("Stream the weights", {"mode": "streaming"}, likely=False)
    (other,) = _MEASURES.keys() - {job.objective}
    yield _Change(f"Plan for {other}", {"objective": other})
    if job.dataflow != "auto":
        yield _Change("Let the planner choose each dataflow", {"dataflow": "auto"})
    if report["phases"] == 1:
        effort = max(job.effort, 1) + _MORE_EFFORT
        yield _Change("Spend more effort", {"effort": effort}, likely=False)
    yield from _fabrics(job.target, report)


def _flags(options: dict[str, Any]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())


def _verdict(change: _Change, before: Report, after: Report) -> tuple[str, float, str] | None:
    """What the change improves, by what factor, and that in words. None if it is not worth it."""
    gains = {aim: before[key] / max(after[key], 1) for aim, key in _MEASURES.items()}
    if after["usable_pes"] < before["usable_pes"] and gains[before["objective"]] < _LEAST_GAIN:
        if min(gains.values()) * _MOST_LOSS < 1:
            return None
        share = after["usable_pes"] / before["usable_pes"]
        return "usable_pes", 1 / share, f"is as fast on {percent(share)} of the PEs"
    for aim in (before["objective"], change.options.get("objective")):
        if aim and (gain := gains[aim]) >= _LEAST_GAIN:
            if aim == "throughput":
                return _MEASURES[aim], gain, f"gives {gain:.2f}x the samples/s"
            return _MEASURES[aim], gain, f"brings a step's result {gain:.2f}x as soon"
    return None


def _advice(change: _Change, before: Report, after: Report) -> dict[str, Any] | None:
    if not (verdict := _verdict(change, before, after)):
        return None
    (measure, gain, words), flags = verdict, _flags(change.options)
    step, latency = (f"{after[key]:,} cycles (now {before[key]:,})" for key in _MEASURES.values())
    text = f"`{flags}` {words}: a step takes {step}, and its latency is {latency}. {change.caveat}"
    return {
        "action": change.action,
        "options": change.options,
        "flags": flags,
        "measure": measure,
        "gain": gain,
        **{key: after[key] for key in (*_MEASURES.values(), "samples_per_second", "usable_pes")},
        "text": text.strip(),
    }


def _tried(job: Job, source: Source, change: _Change, cache_dir: Path | None) -> Report | None:
    """The compile that was asked for stands, whatever becomes of this one."""
    flags = _flags(change.options)
    try:
        return job.updated(change.options).program(source, (), cache_dir, f"Trying {flags}").report
    except Exception as error:
        if isinstance(error, Fault) or not isinstance(error, Error):
            _log.warning("%s could not be checked, because of a bug: %s", flags, summary(error))
        return None


def add_advice(
    program: Program, job: Job, source: Source, wanted: Wanted, cache_dir: Path | None = None
) -> None:
    """Puts in the report of `program`, which `job` made from `source`, the changes that gain."""
    if not wanted or not (report := program.report)["kernels"]:
        return
    if wanted == "auto" and not _is_small(program):
        return
    found: dict[str, dict[str, Any]] = {}
    tried = []
    for change in _changes(job, report):
        if change.action in found or not (change.likely or wanted is True):
            continue
        if not (after := _tried(job, source, change, cache_dir)):
            continue
        if "replicas" in change.options and after["replicas"] > 1:
            change = change._replace(options={"replicas": after["replicas"]})
        if advice := _advice(change, report, after):
            found[change.action] = advice
        tried.append(_flags(change.options))
    aim = _MEASURES[job.objective]
    ranked = sorted(found.values(), key=lambda advice: advice[aim])
    program._set_report(report | {"advice": ranked, "advice_tried": tried})
