"""What limits a step, as a kind and a sentence."""

from collections.abc import Sequence
from typing import Any

from codegen.estimate import Estimate
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.instructions import Compute

# A step this much longer than the busiest kernel's work is limited by something else.
_CLOSE = 1.25
PARTS = {
    "compute": "arithmetic",
    "collectives": "exchanges among its own PEs",
    "flows": "flows to and from other kernels",
    "io": "I/O with the host",
}


def trains(loaded: LoadedPhase) -> bool:
    return any(
        isinstance(step, Compute) and kernel.by_name[kernel.storage(step.output)].kind == "state"
        for kernel in loaded.kernels
        for step in kernel.program
    )


def bottleneck(
    kernels: list[dict[str, Any]],
    cycles: int,
    phases: Sequence[LoadedPhase],
    estimates: list[Estimate],
    serial: bool = False,
) -> dict[str, Any]:
    if not kernels:
        return {"kind": "none", "kernel": None, "text": "Nothing runs on the wafer."}
    worst = max(kernels, key=lambda kernel: kernel["cycles"])
    kind, spent = max(worst["cycles_by_part"].items(), key=lambda entry: entry[1])
    text = (
        f"Kernel {worst['name']!r} works for {worst['cycles']:,} cycles a step, "
        f"{spent:,} of them on {PARTS[kind]}."
    )
    (x, y, side), on_link = estimates[0].link, round(estimates[0].link_cycles)
    if serial and len(kernels) > 1:
        kind, why = "serial", "A step feeds on the one before, so the kernels take turns."
    elif len(phases) > 1:
        kind, why = "phases", "Host ops cut the model into phases that run one after another."
    elif cycles <= _CLOSE * worst["cycles"] and on_link <= worst["cycles"]:
        return {"kind": kind, "kernel": worst["name"], "text": text}
    elif cycles <= _CLOSE * on_link:
        at_edge = (x, side) in (
            (0, "west"),
            (phases[0].target.width - 1, "east"),
        ) or side == "router"
        kind, link = (
            ("io", f"I/O channel at row {y}")
            if at_edge
            else ("link", f"link into ({x}, {y}) from the {side}")
        )
        why = f"The {link} is busy for {on_link:,} cycles a step."
    elif any(getattr(step, "sparse", False) for k in phases[0].kernels for step in k.program):
        kind, why = "io", "The wafer waits for its weights to come, or for gradients to leave."
    elif trains(phases[0]):
        kind, why = "training", "A step must pass forward and back before the next can begin."
    else:
        kind, why = "waiting", "Kernels wait for each other, on shared links or skip connections."
    return {"kind": kind, "kernel": worst["name"], "text": f"{why} {text}"}


def slowest_wafer(
    kernels: list[dict[str, Any]],
    spans: list[int],
    phases: Sequence[LoadedPhase],
    estimates: list[Estimate],
) -> dict[str, Any]:
    n = spans.index(max(spans))
    own = [kernel for kernel in kernels if kernel["phase"] == n]
    found = bottleneck(own, spans[n], [phases[n]], [estimates[n]])
    return found | {"text": f"Wafer {n} is the slowest of the chain. {found['text']}"}
