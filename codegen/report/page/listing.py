"""What one kernel holds and does, as rows for people to read."""

import json
from collections import Counter
from typing import Any

from codegen.estimate.transfers import timing_of
from codegen.report.page.routes import words_of
from wafer_model import isa
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.wiring import Transfer
from wafer_model.program.kernel import (
    Buffer,
    ChainReduce,
    Compute,
    Instruction,
    Kernel,
    Multicast,
    Recv,
    Send,
)
from wafer_model.program.layout import Split

_LINES = {"x": "row", "y": "column"}


def shape_text(shape: isa.Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def peer_name(kernel: Kernel) -> str:
    return "the host" if kernel.on_host else kernel.name


def _split_text(dimension: int, split: Split) -> str:
    halo = f", halo {split.halo}" if split.halo > 0 else ""
    return f"dim {dimension} in {split.parts} along {split.axis}{halo}"


def _buffer(buffer: Buffer) -> dict[str, Any]:
    cuts = [_split_text(d, s) for d, s in enumerate(buffer.layout) if s and s.parts > 1]
    return {
        "name": buffer.name,
        "holds": buffer.source if buffer.kind == "state" else buffer.kind,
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


def _instruction_text(step: Instruction, peer: str) -> str:
    if isinstance(step, Compute):
        return f"{step.output} = {_operation_text(step.operation, step.inputs)}"
    if isinstance(step, Send):
        return f"send {step.buffer} to {peer} on color {step.color}"
    if isinstance(step, ChainReduce):
        return f"reduce {step.buffer} ({step.combine}) along each {_LINES[step.axis]}"
    if isinstance(step, Multicast):
        return f"broadcast {step.buffer} along each {_LINES[step.axis]}"
    assert isinstance(step, Recv)
    source = f"its own {step.own.buffer}" if step.own else peer
    notes = [f"as {_operation_text(view)}" for view in step.views]
    notes += [f"spread along each {_LINES[step.spread.axis]}"] if step.spread else []
    notes += [f"{step.lead} step(s) ahead"] * bool(step.lead) + ["sparse"] * step.sparse
    what = "the next instructions" if step.code else step.buffer
    return ", ".join([f"recv {what} from {source} on color {step.color}", *notes])


class Listing:
    """Cycles are those that the estimate charges, so a kernel's rows add up to its total."""

    def __init__(self, loaded: LoadedPhase) -> None:
        self._loaded = loaded
        self._cycles: Counter[tuple[int, int]] = Counter()
        self._words: Counter[tuple[int, int]] = Counter()
        self._peers: dict[tuple[int, int], str] = {}
        for transfer in loaded.transfers:
            self._charge(transfer)

    def _charge(self, transfer: Transfer) -> None:
        loaded = self._loaded
        sender, receiver = (loaded.step_key(transfer, side) for side in (0, 1))
        cycles = round(timing_of(loaded, transfer).duration) + loaded.target.issue_cycles
        if sender[0] == receiver[0]:
            self._cycles[receiver] += cycles
            return
        for end, other in ((sender, receiver), (receiver, sender)):
            self._peers[end] = peer_name(loaded.kernels[other[0]])
            self._cycles[end] += cycles
            self._words[end] += words_of(loaded, transfer)

    def _program(self, k: int) -> list[dict[str, Any]]:
        return [
            {
                "text": _instruction_text(step, self._peers.get((k, index), "its own PEs")),
                "layer": step.layer if isinstance(step, Compute) else "",
                "words": self._words[k, index],
                "cycles": self._loaded.compute_cycles(k, step)
                if isinstance(step, Compute)
                else self._cycles[k, index],
            }
            for index, step in enumerate(self._loaded.kernels[k].program)
        ]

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
