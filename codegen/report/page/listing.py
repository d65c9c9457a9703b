"""What one kernel holds and does, as rows for people to read."""

import itertools
import json
from collections import Counter
from typing import Any

from codegen.estimate import instruction_cycles
from codegen.report.breakdown import transfers_kept
from codegen.report.page.routes import words_of
from wafer_model import isa
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.instructions import (
    AllGather,
    ChainReduce,
    Compute,
    End,
    Exchange,
    Instruction,
    Loop,
    Multicast,
    Next,
    Recv,
    ReducingCollective,
    Repeat,
    Send,
    Wait,
)
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import TIME, Split, levels

_LINES = {"x": "row", "y": "column"}


def shape_text(shape: isa.Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def peer_name(kernel: Kernel) -> str:
    return "the host" if kernel.on_host else kernel.name


def _split_text(dimension: int, split: Split) -> str:
    halo = f", halo {split.halo}" if split.halo > 0 else ""
    where = "turns" if split.axis == TIME else f"along {split.axis}"
    return f"dim {dimension} in {split.parts} {where}{halo}"


def _buffer(buffer: Buffer) -> dict[str, Any]:
    cuts = [
        _split_text(d, s)
        for d, split in enumerate(buffer.layout)
        for s in levels(split)
        if s.parts > 1
    ]
    return {
        "name": buffer.name,
        "holds": {"state": buffer.source, "window": f"window on {buffer.source}"}.get(
            buffer.kind, buffer.kind
        ),
        "dtype": buffer.dtype,
        "shape": shape_text(buffer.shape),
        "tile": shape_text(buffer.tile),
        "splits": "; ".join(cuts) or "whole on each PE",
        "slots": buffer.slots,
        "address": buffer.address,
        "bytes": buffer.bytes_per_pe,
    }


def _operation_text(operation: isa.Operation, operands: tuple[str, ...] = ()) -> str:
    settings = (f"{key}={json.dumps(value)}" for key, value in operation.attributes.items())
    return f"{operation.name}({', '.join((*operands, *settings))})"


def _exchange_text(step: Exchange) -> str:
    combine = f", {step.combine}" if isinstance(step, ReducingCollective) else ""
    ahead = (
        f", {step.prefetch} turn(s) ahead" if isinstance(step, AllGather) and step.prefetch else ""
    )
    return (
        f"{step.buffer} = {step.mnemonic}({step.source}{combine}) as a {step.algorithm} of "
        f"{step.length} along each {_LINES[step.axis]}{ahead}"
    )


def _compute_text(kernel: Kernel, step: Compute) -> str:
    """A result that lacks the loop's dimension is built up over the turns."""
    chunks = any(kernel.by_name[name].turns for name in step.inputs)
    joined = ", joined over the turns" * (chunks and not kernel.by_name[step.output].turns)
    return f"{step.output} = {_operation_text(step.operation, step.inputs)}{joined}"


def _instruction_text(kernel: Kernel, step: Instruction, peer: str) -> str:
    if isinstance(step, Loop | End):
        return f"loop {step.turns} times" if isinstance(step, Loop) else "end of the loop"
    if isinstance(step, Repeat):
        return f"repeat {step.turns} times, counting in {step.counter}"
    if isinstance(step, Next):
        return "end of the repeat"
    if isinstance(step, Wait):
        return f"wait for {step.token}"
    if isinstance(step, Exchange):
        return _exchange_text(step)
    if isinstance(step, Compute):
        return _compute_text(kernel, step)
    if isinstance(step, Send):
        return f"send {step.buffer} to {peer} on color {step.color}"
    if isinstance(step, ChainReduce):
        return f"reduce {step.buffer} ({step.combine}) along each {_LINES[step.axis]}"
    if isinstance(step, Multicast):
        return f"broadcast {step.buffer} along each {_LINES[step.axis]}"
    assert isinstance(step, Recv)
    source = f"its own {step.own.buffer}" if step.own else peer
    notes = [f"as {_operation_text(view)}" for view in step.views]
    notes += [f"then all-gathered along each {_LINES[step.spread.axis]}"] if step.spread else []
    notes += [f"{step.lead} step(s) ahead"] * bool(step.lead) + ["sparse"] * step.sparse
    what = "the next instructions" if step.code else step.buffer
    return ", ".join([f"recv {what} from {source} on color {step.color}", *notes])


def _within(kernel: Kernel, cycles: list[float], step_cycles: int) -> list[float]:
    computes = [isinstance(step, Compute | End | Next) for step in kernel.program]
    compute = sum(itertools.compress(cycles, computes))
    kept = transfers_kept(compute, sum(cycles) - compute, step_cycles)
    return [x if whole else x * kept for x, whole in zip(cycles, computes)]


class Listing:
    """Cycles are those that the estimate charges, so a kernel's rows add up to its total."""

    def __init__(self, loaded: LoadedPhase, step_cycles: int | None) -> None:
        self._loaded = loaded
        self._cycles = [
            _within(kernel, cycles, step_cycles) if step_cycles else cycles
            for kernel, cycles in zip(loaded.kernels, instruction_cycles(loaded))
        ]
        self._words: Counter[tuple[int, int]] = Counter()
        self._peers: dict[tuple[int, int], str] = {}
        for transfer in (t for t in loaded.transfers if t.sender[0] != t.receiver[0]):
            for end, other in itertools.permutations((transfer.sender, transfer.receiver)):
                self._peers[end] = peer_name(loaded.kernels[other[0]])
                self._words[end] += words_of(loaded, transfer)

    def _program(self, k: int) -> list[dict[str, Any]]:
        kernel, rows, in_loop = self._loaded.kernels[k], [], False
        # Rounding the running total keeps the sum.
        totals = [0, *map(round, itertools.accumulate(self._cycles[k]))]
        for index, step in enumerate(kernel.program):
            text = _instruction_text(kernel, step, self._peers.get((k, index), "its own PEs"))
            token = "" if isinstance(step, Wait) else getattr(step, "token", "")
            rows.append(
                {
                    "text": f"start {token}: {text}" if token else text,
                    "layer": step.layer if isinstance(step, Compute) else "",
                    "words": self._words[k, index],
                    "cycles": totals[index + 1] - totals[index],
                    "in_loop": in_loop and not isinstance(step, End),
                    "repeats": len(kernel.nests[index]) - isinstance(step, Repeat | Next),
                }
            )
            in_loop = isinstance(step, Loop) if isinstance(step, Loop | End) else in_loop
        return rows

    def of_kernel(self, k: int) -> dict[str, Any]:
        kernel, program = self._loaded.kernels[k], self._program(k)
        layers: Counter[str] = Counter()
        for row in program:
            layers[row["layer"]] += row["cycles"]
        return {
            "layers": [{"name": name, "cycles": n} for name, n in layers.items() if name],
            "buffers": [_buffer(buffer) for buffer in kernel.buffers],
            "program": program,
        }
