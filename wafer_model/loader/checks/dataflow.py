"""A kernel's tiles add up to whole tensors. This is what lets the fast engine fuse them."""

import math
from typing import NamedTuple

from wafer_model import isa
from wafer_model.errors import Error, Fault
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
from wafer_model.program.layout import AXES, Split, axes_of, fits_grid, is_partition, layout_for


class _Contents(NamedTuple):
    """Axes along which a buffer holds partial results, and those where only position 0 is right."""

    partial: frozenset[tuple[str, str]] = frozenset()
    rooted: frozenset[str] = frozenset()


def check_dataflow(kernel: Kernel) -> None:
    if len(kernel.by_name) < len(kernel.buffers):
        raise Fault(f"kernel {kernel.name!r}: two buffers have the same name")
    for buffer in kernel.buffers:
        place = f"kernel {kernel.name!r}, buffer {buffer.name!r}"
        if buffer.dtype not in isa.DTYPES:
            raise Fault(f"{place}: PEs hold no {buffer.dtype!r} values")
        if len(buffer.layout) != len(buffer.shape) or not fits_grid(buffer.layout, kernel.grid):
            raise Fault(f"{place}: its splits do not suit {kernel.width}x{kernel.height} PEs")
        if (buffer.kind == "host") != kernel.on_host:
            raise Fault(f"{place}: host buffers, and no others, belong to host ports")
    walk = _Walk(kernel)
    for index, instruction in enumerate(kernel.program):
        try:
            walk.step(instruction)
        except Error as error:
            raise Fault(f"{kernel.place_of(index)}: {error}") from None


class _Walk:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.contents = {b.name: _Contents() for b in kernel.buffers if b.kind != "temporary"}

    def step(self, step: Instruction) -> None:
        for name in step.reads + step.writes:
            if name not in self.kernel.by_name:
                raise Fault(f"there is no buffer {name!r}")
        for name in step.reads:
            if name not in self.contents:
                raise Fault(f"reads {name!r} before anything has written it")
        if self.kernel.on_host and not isinstance(step, Send | Recv):
            raise Fault("a host port only sends and receives")
        if isinstance(step, Compute):
            self._compute(step)
        elif isinstance(step, Send):
            self._send(step)
        elif isinstance(step, Recv):
            self._recv(step)
        elif isinstance(step, ChainReduce | Multicast):
            self._collective(step)

    def _whole(self, name: str) -> _Contents:
        if partial := self.contents[name].partial:
            raise Fault(
                f"{name!r} holds partial results that need a reduce along {min(partial)[0]}"
            )
        return self.contents[name]

    def _write(self, buffer: Buffer, contents: _Contents) -> None:
        if buffer.kind == "constant":
            raise Fault(f"writes the constant {buffer.name!r}")
        if buffer.kind == "state" and contents != _Contents():
            raise Fault(f"leaves the copies of the state {buffer.name!r} unequal")
        self.contents[buffer.name] = contents

    def _send(self, send: Send) -> None:
        buffer = self.kernel.by_name[send.buffer]
        self._whole(buffer.name)
        if send.sparse and not (self.kernel.on_host and buffer.dtype in ("float32", "uint16")):
            raise Fault("only the host leaves zeros out, and only of float32 or 16-bit floats")
        if not is_partition(buffer.shape, buffer.layout):
            raise Fault(f"the tiles of {buffer.name!r} overlap or leave gaps, so it cannot be sent")

    def _recv(self, recv: Recv) -> None:
        buffer = self.kernel.by_name[recv.buffer]
        if recv.own:
            self._send(recv.own)
        if not all(isinstance(view, isa.View) for view in recv.views):
            raise Fault("an index map can only move elements")
        if recv.lead and (recv.own or buffer.slots <= recv.lead or buffer.kind != "temporary"):
            raise Fault(f"a lead of {recv.lead} needs a temporary with {recv.lead + 1} slots")
        if recv.sparse and (recv.spread or recv.own or self.kernel.on_host):
            raise Fault("a sparse stream goes straight from the host to the PEs that need it")
        if recv.spread and self.kernel.by_name[recv.spread.buffer].kind != "temporary":
            raise Fault("a spread keeps its shares in a temporary")
        self._write(buffer, _Contents())

    def _collective(self, step: ChainReduce | Multicast) -> None:
        buffer, axis = self.kernel.by_name[step.buffer], step.axis
        partial, rooted = self.contents[step.buffer]
        if axis in axes_of(buffer.layout) or self.kernel.grid.length(axis) < 2:
            raise Fault(f"needs two or more PEs along {axis} that hold one tile of {buffer.name!r}")
        if isinstance(step, Multicast):
            self._whole(step.buffer)
            self._write(buffer, _Contents(partial, rooted - {axis}))
        elif (axis, step.combine) in partial:
            self._write(buffer, _Contents(partial - {(axis, step.combine)}, rooted | {axis}))
        else:
            raise Fault(f"{buffer.name!r} holds no partial {step.combine} results along {axis}")

    def _compute(self, step: Compute) -> None:
        inputs = [self.kernel.by_name[name] for name in step.inputs]
        output = self.kernel.by_name[step.output]
        specs = [buffer.spec for buffer in inputs]
        if (result := step.operation.infer(*specs)) != output.spec:
            raise Fault(f"gives {result}, but {output.name!r} is {output.spec}")
        if isinstance(step.operation, isa.Widen) and inputs[0].layout == output.layout:
            # It comes between a receive and its user, so its tiles may have halos.
            self._write(output, self._whole(inputs[0].name))
            return
        rule = step.operation.rule(specs, result)
        accesses = list(zip([rule.result, *rule.operands], [output, *inputs]))
        loops: list[Split | None] = [None] * len(rule.loops)
        for access, buffer in reversed(accesses):
            for index, split in zip(access, buffer.layout):
                if index and index.plain:
                    loops[index.loop] = split
        if not is_partition(rule.loops, tuple(loops)) or not fits_grid(loops, self.kernel.grid):
            raise Fault("its tiles do not cover its loops exactly once")
        for access, buffer in accesses:
            if layout_for(access, loops) != buffer.layout:
                raise Fault(f"{buffer.name!r} is not tiled to match the other operands")
        reduced = [split for loop in rule.reduced if (split := loops[loop])]
        for axis in AXES:
            parts = math.prod(split.parts for split in reduced if split.axis == axis)
            if parts not in (1, self.kernel.grid.length(axis)):
                raise Fault(f"partial results must fill the whole {axis} axis")
        rooted = frozenset().union(*(self._whole(name).rooted for name in step.inputs))
        if lacking := rooted & axes_of(loops):
            raise Fault(f"an operand needs a broadcast along {min(lacking)} first")
        partial = frozenset((split.axis, rule.combine) for split in reduced if split.parts > 1)
        self._write(output, _Contents(partial, rooted))
