"""What to change, worked out from the report's figures. A sweep can confirm each suggestion."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import networkx as nx

from codegen.report.data import PARTS
from codegen.report.formatting import percent
from codegen.report.page.floor_plan import FloorPlan
from wafer_model import isa
from wafer_model.program.instructions import Compute

Report = dict[str, Any]
_FULL_MEMORY, _SPARE_FABRIC, _WORTH_SAYING, _MUCH_IO = 0.9, 0.5, 0.1, 1 / 3
_HEADLINES = {
    "compute": "One kernel's arithmetic sets the pace",
    "collectives": "Exchanges inside one kernel set the pace",
    "flows": "Moving tensors between kernels sets the pace",
    "io": "I/O with the host sets the pace",
    "link": "One link sets the pace",
    "training": "The round trip of a training step sets the pace",
    "waiting": "Kernels spend much of a step waiting",
    "phases": "Host ops keep steps from overlapping",
    "none": "Nothing runs on the wafer",
}
_MEMORY_REMEDIES = {
    "constants": "`--precision mixed` halves the weights of products, and `--mode streaming` "
    "keeps them on the host",
    "state": "`--mode streaming` keeps weights and optimizer state on the host",
    "activations": "A smaller batch shrinks them",
    "skip_buffers": "They take only memory that is spare",
    "code": "`--mode streaming` loads the code in pieces",
}


class Advice(NamedTuple):
    """`evidence` marks flags with backquotes. It is about `kernel`, as (phase, index), if any."""

    action: str
    evidence: str
    kernel: tuple[int, int] | None = None


class _Skip(NamedTuple):
    """A flow that passes by `cycles` of work, into `slots` of `size` bytes each."""

    cycles: int
    sender: int
    receiver: int
    slots: int
    size: int


def headline(report: Report) -> str:
    return (
        "These kernels deadlock" if "fault" in report else _HEADLINES[report["bottleneck"]["kind"]]
    )


def _skips(plan: FloorPlan) -> list[_Skip]:
    loaded, graph = plan.loaded, nx.DiGraph()
    for transfer in loaded.transfers:
        (sender, _), (receiver, index) = transfer[:2]
        if sender != receiver and sender in plan.kernels and receiver in plan.kernels:
            kernel = loaded.kernels[receiver]
            buffer = kernel.by_name[kernel.program[index].writes[0]]
            graph.add_edge(
                sender, receiver, ring=(buffer.slots, buffer.bytes_per_pe // buffer.slots)
            )
    if not nx.is_directed_acyclic_graph(graph):
        return []
    order, skips = list(nx.topological_sort(graph)), []
    for position, start in enumerate(order):
        # The most work on a way from `start` to each kernel.
        longest = dict.fromkeys(graph[start], 0)
        for k in order[position + 1 :]:
            if k in longest:
                onward = longest[k] + plan.kernels[k]["cycles"]
                longest |= {n: max(longest.get(n, 0), onward) for n in graph[k]}
        for end, edge in graph[start].items():
            skips.append(_Skip(longest[end], start, end, *edge["ring"]))
    return skips


def _on_waiting(report: Report, plan: FloorPlan, busiest: dict[str, Any]) -> Advice:
    def spare(skip: _Skip) -> int:
        return plan.loaded.target.sram_bytes - plan.kernels[skip.receiver]["bytes_per_pe"]

    ratio = report["cycles_per_step"] / busiest["cycles"]
    gap = f"A step takes {ratio:.1f}x the busiest kernel's work"
    tight = [skip for skip in _skips(plan) if skip.cycles / skip.slots > busiest["cycles"]]
    if not tight:
        return Advice(
            "Try another placement",
            f"{gap}. Another `--seed` or a higher `--effort` changes which flows share links.",
        )
    # A buffer with a second slot no longer shares its first with temporaries, so it needs two.
    cramped = [skip for skip in tight if spare(skip) < 2 * skip.size]
    skip = max(cramped or tight, key=lambda skip: skip.cycles / skip.slots)
    found = (
        f"{gap}, and {len(tight)} skip connection(s) hold too few steps. The one into "
        f"{plan.brief_name(skip.receiver)!r} holds {skip.slots} and passes by {skip.cycles:,} "
        "cycles of work."
    )
    if cramped:
        action = "Make room to buffer skip connections"
        remedy = (
            f"Another takes {skip.size:,} bytes a PE, and {spare(skip):,} are free. A smaller "
            "batch leaves more room."
        )
    else:
        action = "Sweep the batch, for better buffered skip connections"
        remedy = "Their buffers change with the tiling: compare with `waferc sweep --batch`."
    return Advice(action, f"{found} {remedy}", (0, skip.receiver))


def _on_bottleneck(
    report: Report, plans: Sequence[FloorPlan], at: tuple[int, int]
) -> Iterator[Advice]:
    kind, plan = report["bottleneck"]["kind"], plans[at[0]]
    busiest, step = plan.kernels[at[1]], report["cycles_per_step"]
    parts = busiest["cycles_by_part"]
    if kind == "phases":
        names = ", ".join(dict.fromkeys(op["op"] for op in report["host_ops"]))
        yield Advice(
            "Replace the host ops, or move them out of the model",
            f"{names} cut it into {len(plans)} phases. A step takes {step:,} cycles and the "
            f"host's time; the busiest kernel needs {busiest['cycles']:,}.",
        )
    elif kind == "waiting":
        yield _on_waiting(report, plan, busiest)
    elif kind == "link":
        yield Advice(
            "Try another placement",
            "Another `--seed` or a higher `--effort` changes which flows share that link.",
        )
    if kind != "io" and parts["io"] < _MUCH_IO * busiest["cycles"]:
        return
    if report["mode"] == "streaming":
        yield Advice(
            "Use a larger batch, or keep the weights on the fabric",
            f"I/O takes {percent(parts['io'] / step)} of a step, and every step streams all the "
            "weights, whatever its batch. `waferc sweep --mode pipelined` finds the smallest "
            "fabric that holds them.",
            at,
        )
    else:
        yield Advice(
            "Move less to and from the host",
            f"{plan.brief_name(at[1])!r} spends {parts['io']:,} cycles a step on {PARTS['io']}, "
            f"at {plan.loaded.target.io_cycles_per_word} cycles a word on each channel. Smaller "
            "inputs and outputs shorten that.",
            at,
        )


def _on_precision(report: Report, plan: FloorPlan, at: tuple[int, int]) -> Iterator[Advice]:
    loaded, busiest = plan.loaded, plan.kernels[at[1]]
    products = sum(
        loaded.compute_cycles(at[1], step)
        for step in loaded.kernels[at[1]].program
        if isinstance(step, Compute) and isinstance(step.operation, isa.Product)
    )
    # A streamed kernel's flows are its weights, from the host.
    flows = busiest["cycles_by_part"]["io" if report["mode"] == "streaming" else "flows"]
    gain = loaded.target.half_multiply_rate / loaded.target.multiply_rate
    saved = products * (1 - 1 / gain) + flows / 2
    if not report["half"] and saved > _WORTH_SAYING * busiest["cycles"]:
        yield Advice(
            "Try mixed precision",
            f"With `--precision mixed`, products run up to {gain:g}x as fast and flows carry half "
            f"the words. Those are {percent((products + flows) / busiest['cycles'])} of the work "
            f"of {plan.brief_name(at[1])!r}.",
            at,
        )


def _on_fabric(report: Report) -> Iterator[Advice]:
    used = report["active_pes"] / report["usable_pes"]
    if used > _SPARE_FABRIC:
        if report["bottleneck"]["kind"] == "compute":
            yield Advice(
                "Take a larger fabric, if there is one",
                f"{percent(used)} of the PEs are in use, and arithmetic is the limit. "
                "`waferc sweep --target` compares sizes.",
            )
        return
    whole = report["mode"] == "streaming" or report["host_ops"] or report["replicas"] > 1
    splits = not whole and report["batch"] % 2 == 0
    replicas = ", and `--replicas auto` shares the batch among copies" if splits else ""
    yield Advice(
        "Fill the fabric, or take a smaller one",
        f"{percent(used)} of the PEs are in use. A larger batch gives kernels more to split"
        f"{replicas}. `waferc sweep` finds the smallest fabric that fits.",
    )


def _on_memory(plan: FloorPlan, at: tuple[int, int]) -> Iterator[Advice]:
    kernel = plan.kernels[at[1]]
    if (share := kernel["bytes_per_pe"] / plan.loaded.target.sram_bytes) >= _FULL_MEMORY:
        part, size = max(kernel["bytes_by_part"].items(), key=lambda entry: entry[1])
        yield Advice(
            "Watch the memory",
            f"{plan.brief_name(at[1])!r} fills {percent(share)} of each PE, {size:,} bytes of it "
            f"with {part.replace('_', ' ')}. {_MEMORY_REMEDIES[part]}.",
            at,
        )


def advise(report: Report, plans: Sequence[FloorPlan]) -> list[Advice]:
    kernels = {(n, k): entry for n, plan in enumerate(plans) for k, entry in plan.kernels.items()}
    if not kernels or not report["cycles_per_step"]:
        return []
    busiest = max(kernels, key=lambda at: kernels[at]["cycles"])
    fullest = max(kernels, key=lambda at: _needed(kernels[at]))
    return [
        *_on_bottleneck(report, plans, busiest),
        *_on_precision(report, plans[busiest[0]], busiest),
        *_on_fabric(report),
        *_on_memory(plans[fullest[0]], fullest),
    ]


def _needed(kernel: dict[str, Any]) -> int:
    """Skip buffers take only what is spare, so they are no sign of a shortage."""
    return kernel["bytes_per_pe"] - kernel["bytes_by_part"]["skip_buffers"]
