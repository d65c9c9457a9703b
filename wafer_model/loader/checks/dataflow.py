"""A kernel's tiles and chunks add up to whole tensors. This is what lets the fast engine fuse."""

import math
from dataclasses import replace
from typing import NamedTuple

from wafer_model import isa
from wafer_model.errors import Error, Fault
from wafer_model.isa.operation import Rule
from wafer_model.program.collectives import group_size
from wafer_model.program.instructions import (
    AllGather,
    AllReduce,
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
from wafer_model.program.layout import (
    AXES,
    TIME,
    Layout,
    Split,
    all_levels,
    axes_of,
    extent,
    fits_grid,
    is_partition,
    layout_for,
    levels,
    nested,
    refines,
    spatial,
    without,
)


class _Contents(NamedTuple):
    """The (axis, stretch, combine) along which a buffer holds partial results, and the axes where
    only position 0 is right. An `unfinished` one is whole only once the present loop has ended."""

    partial: frozenset[tuple[str, int, str]] = frozenset()
    rooted: frozenset[str] = frozenset()
    unfinished: bool = False


def _check_buffer(kernel: Kernel, buffer: Buffer) -> None:
    if buffer.dtype not in isa.DTYPES:
        raise Fault(f"PEs hold no {buffer.dtype!r} values")
    if len(buffer.layout) != len(buffer.shape) or not fits_grid(buffer.layout, kernel.grid):
        raise Fault(f"its splits do not suit {kernel.width}x{kernel.height} PEs")
    if (buffer.kind == "host") != kernel.on_host:
        raise Fault("host buffers, and no others, belong to host ports")
    if buffer.stacked and buffer.kind != "host":
        raise Fault("only a host buffer is stacked")
    if buffer.ahead and not any(buffer.stacked[-1:]):
        raise Fault("only what changes with a repeat's turn is sent ahead")
    if buffer.turns and buffer.kind not in ("temporary", "window"):
        raise Fault("only a temporary or a window is cut into chunks")
    if buffer.slots > 1 and buffer.kind == "state":
        raise Fault("a state has one slot")
    if buffer.kind == "window":
        whole = kernel.by_name.get(buffer.source)
        if whole is None or whole.kind == "window" or whole.turns or whole.spec != buffer.spec:
            raise Fault("a window needs a source of its own type that is no window and no chunk")
        if not refines(buffer.layout, whole.layout):
            raise Fault(f"its tiles do not lie within those of {whole.name!r}")


def check_dataflow(kernel: Kernel) -> None:
    if len(kernel.by_name) < len(kernel.buffers):
        raise Fault(f"kernel {kernel.name!r}: two buffers have the same name")
    for buffer in kernel.buffers:
        try:
            _check_buffer(kernel, buffer)
        except Fault as error:
            raise Fault(f"kernel {kernel.name!r}, buffer {buffer.name!r}: {error}") from None
    walk = _Walk(kernel)
    for index, instruction in enumerate(kernel.program):
        try:
            walk.step(instruction)
        except Error as error:
            raise Fault(f"{kernel.place_of(index)}: {error}") from None
    if walk.turns or walk.repeats:
        raise Fault(f"kernel {kernel.name!r}: a loop has no end")


def _loop_splits(rule: Rule, buffers: list[Buffer]) -> list[Split | None]:
    """How the loops split, going by the result and then by the operands."""
    uses = [
        (index, split)
        for access, buffer in zip([rule.result, *rule.operands], buffers)
        for index, split in zip(access, buffer.layout)
        if index
    ]
    loops: list[Split | None] = [None] * len(rule.loops)
    for index, split in sorted(uses, key=lambda use: not use[0].plain)[::-1]:
        scaled = (replace(s, step=s.step // index.scale, halo=0, offset=0) for s in levels(split))
        loops[index.loop] = split if index.plain else nested(list(scaled))
    return loops


class _Walk:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.turns = kernel, 0
        self.contents = {
            b.name: _Contents() for b in kernel.buffers if b.resident or kernel.on_host
        }
        # What the present loop reads, and so must find the same in every turn.
        self.read: set[str] = set()
        # What this step has written so far, or for a chunk this turn.
        self.written: set[str] = set()
        # For each repeat that is open: its counter, and what buffers held when it began.
        self.repeats: list[tuple[str, dict[str, _Contents]]] = []

    def step(self, step: Instruction) -> None:
        kernel, names = self.kernel, step.reads + step.writes
        for name in names:
            if name not in kernel.by_name:
                raise Fault(f"there is no buffer {name!r}")
            if kernel.by_name[name].kind == "window" and not isinstance(step, Compute):
                raise Fault(f"only computing takes a window, such as {name!r}")
        for name in map(kernel.storage, step.reads):
            if name not in self.contents:
                raise Fault(f"reads {name!r} before anything has written it")
            if self.contents[name].unfinished:
                raise Fault(f"reads {name!r} before its loop has finished it")
            self.read.add(name)
        if kernel.on_host and not isinstance(step, Send | Recv):
            raise Fault("a host port only sends and receives")
        if any(counter in step.writes for counter, _ in self.repeats):
            raise Fault("writes the counter of a repeat")
        if isinstance(step, Loop | End):
            self._mark(step)
        elif isinstance(step, Repeat | Next):
            self._repeat(step)
        elif not isinstance(step, Wait):
            self._check_turns(step, [kernel.by_name[name] for name in names])
        # What is fetched ahead is there first, whatever the order of the instructions.
        early = getattr(step, "lead", 0) or getattr(step, "prefetch", 0)
        if early and step.writes[0] in self.written:
            raise Fault(f"fetches ahead into {step.writes[0]!r}, which is written before its use")
        self.written.update(map(kernel.storage, step.writes))
        if isinstance(step, Compute):
            self._compute(step)
        elif isinstance(step, Send):
            self._send(step)
        elif isinstance(step, Recv):
            self._recv(step)
        elif isinstance(step, ChainReduce | Multicast):
            self._rooted_collective(step)
        elif isinstance(step, Exchange):
            self._exchange(step)

    def _mark(self, step: Loop | End) -> None:
        if isinstance(step, Loop) == bool(self.turns):
            raise Fault("loops do not nest, and each has one end")
        self.turns, self.read = step.turns if isinstance(step, Loop) else 0, set()
        self.written = {name for name in self.written if not self.kernel.by_name[name].turns}
        self.contents = {
            name: contents._replace(unfinished=False)
            for name, contents in self.contents.items()
            if not self.kernel.by_name[name].turns
        }

    def _repeat(self, step: Repeat | Next) -> None:
        if self.turns or not (self.repeats or isinstance(step, Repeat)):
            raise Fault("a repeat begins and ends outside loops, and has one end")
        if isinstance(step, Repeat):
            counter = self.kernel.by_name[step.counter]
            if (counter.spec, counter.kind) != (isa.TensorSpec((), "int32"), "temporary"):
                raise Fault("a repeat counts in a temporary int32 scalar")
            self._write(counter, _Contents())
            self.repeats.append((step.counter, dict(self.contents)))
            return
        for name, contents in self.repeats.pop()[1].items():
            if self.contents.get(name) != contents:
                raise Fault(f"the next turn would find {name!r} used up or partial")

    def _check_turns(self, step: Instruction, buffers: list[Buffer]) -> None:
        chunked = [buffer for buffer in buffers if buffer.turns]
        if self.turns and not (chunked and isinstance(step, Compute | Exchange)):
            raise Fault("a loop holds only computing and collectives, each on a chunk")
        for buffer in chunked:
            if buffer.turns != self.turns:
                here = f"its loop has {self.turns} turn(s)" if self.turns else "it is in no loop"
                raise Fault(f"{buffer.name!r} has {buffer.turns} chunk(s), but {here}")

    def _whole(self, name: str) -> _Contents:
        contents = self.contents[self.kernel.storage(name)]
        if contents.partial:
            axis = min(contents.partial)[0]
            raise Fault(f"{name!r} holds partial results that need a reduce along {axis}")
        return contents

    def _write(self, buffer: Buffer, contents: _Contents) -> None:
        if buffer.kind == "window":
            whole = self.kernel.by_name[buffer.source]
            if spatial(buffer.layout) != whole.layout:
                raise Fault(f"writes only a part of each tile of {whole.name!r}")
            buffer = whole
        if buffer.kind == "constant":
            raise Fault(f"writes the constant {buffer.name!r}")
        if buffer.kind == "state" and contents != _Contents():
            raise Fault(f"leaves the copies of the state {buffer.name!r} unequal")
        if self.turns and not buffer.turns:
            if buffer.name in self.read:
                raise Fault(f"changes {buffer.name!r}, which its loop also reads or writes")
            self.read.add(buffer.name)
            contents = contents._replace(unfinished=True)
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
            raise Fault(
                f"a prefetch depth of {recv.lead} needs a temporary with {recv.lead + 1} slots"
            )
        if recv.lead and self.kernel.repeats:
            raise Fault("a program with repeats fetches nothing for later steps")
        if recv.sparse and (recv.spread or recv.own or self.kernel.on_host):
            raise Fault("a sparse stream goes straight from the host to the PEs that need it")
        if recv.spread and self.kernel.by_name[recv.spread.buffer].kind != "temporary":
            raise Fault("a receive keeps its shares in a temporary")
        if len(set(recv.reads + recv.writes)) < len(recv.reads + recv.writes):
            raise Fault("a receive, its own send and its shares each need their own buffer")
        if recv.spread:
            self.contents.pop(recv.spread.buffer, None)
        self._write(buffer, _Contents())

    def _rooted_collective(self, step: ChainReduce | Multicast) -> None:
        buffer, axis = self.kernel.by_name[step.buffer], step.axis
        (partial, rooted, _), length = self.contents[step.buffer], self.kernel.grid.length(axis)
        if axis in axes_of(buffer.layout) or length < 2:
            raise Fault(f"needs two or more PEs along {axis} that hold one tile of {buffer.name!r}")
        if isinstance(step, Multicast):
            self._whole(step.buffer)
            self._write(buffer, _Contents(partial, rooted - {axis}))
        elif (sums := (axis, length, step.combine)) in partial:
            self._write(buffer, _Contents(partial - {sums}, rooted | {axis}))
        else:
            raise Fault(f"{buffer.name!r} holds no partial {step.combine} results along {axis}")

    def _joined(self, buffer: Buffer, step: Exchange) -> Layout:
        """The layout of what each stretch holds between its PEs, each element just once."""

        def inside(level: Split) -> bool:
            return level.axis == step.axis and level.stride < step.length

        parts = math.prod(level.parts for level in all_levels(buffer.layout) if inside(level))
        joined = without(buffer.layout, inside)
        rest = tuple(nested(levels(a)[len(levels(b)) :]) for a, b in zip(buffer.layout, joined))
        room = tuple(map(extent, buffer.shape, joined))
        if (
            parts != step.length
            or not refines(buffer.layout, joined)
            or not is_partition(room, rest)
        ):
            raise Fault(f"each stretch of {step.length} must share out one tile of {buffer.name!r}")
        return joined

    def _exchange(self, step: Exchange) -> None:
        source, buffer = (self.kernel.by_name[name] for name in (step.source, step.buffer))
        size, contents = self.kernel.grid.length(step.axis), self.contents[step.source]
        if size % step.length or source.spec != buffer.spec or contents.rooted:
            raise Fault(f"needs whole stretches of {step.length}, and buffers of one type")
        if step.algorithm == "tree":
            group = int(group_size(step.length))
            uneven = step.length < size and step.length % group
            if isinstance(step, AllGather) or uneven or group >= step.length:
                raise Fault("a tree needs a reduction over several whole groups")
        if isinstance(step, ReducingCollective):
            if (sums := (step.axis, step.length, step.combine)) not in contents.partial:
                where = f"along {step.axis} on stretches of {step.length}"
                raise Fault(f"{source.name!r} holds no partial {step.combine} results {where}")
            whole = buffer.layout if isinstance(step, AllReduce) else self._joined(buffer, step)
            fits = whole in (spatial(source.layout), source.layout)
            # Partial sums on the way overwrite it.
            del self.contents[source.name]
            contents = _Contents(contents.partial - {sums})
        else:
            assert isinstance(step, AllGather)
            self._whole(source.name)
            fits = not source.turns and spatial(buffer.layout) == self._joined(source, step)
            fits = fits and (self.turns or not step.prefetch)
        if not fits:
            raise Fault(f"the tiles of {source.name!r} do not make those of {buffer.name!r}")
        self._write(buffer, contents)

    def _compute(self, step: Compute) -> None:
        inputs = [self.kernel.by_name[name] for name in step.inputs]
        output = self.kernel.by_name[step.output]
        specs = [buffer.spec for buffer in inputs]
        if (result := step.operation.infer(*specs)) != output.spec:
            raise Fault(f"gives {result}, but {output.name!r} is {output.spec}")
        recodes = isinstance(step.operation, isa.Widen | isa.Narrow)
        if recodes and inputs[0].layout == output.layout and output.kind != "window":
            # It comes between a receive and its user, so its tiles may have halos.
            self._write(output, self._whole(inputs[0].name))
            return
        rule = step.operation.rule(specs, result)
        loops = _loop_splits(rule, [output, *inputs])
        covers = is_partition(rule.loops, tuple(loops)) and fits_grid(loops, self.kernel.grid)
        if not covers or axes_of([loops[loop] for loop in rule.ordered]):
            raise Fault("its tiles do not cover its loops exactly once")
        for access, buffer in zip([rule.result, *rule.operands], [output, *inputs]):
            if layout_for(access, loops) != buffer.layout:
                raise Fault(f"{buffer.name!r} is not tiled to match the other operands")
        reduced, partial = all_levels(loops[loop] for loop in rule.reduced), set()
        for axis in AXES:
            found = [level for level in reduced if level.axis == axis and level.parts > 1]
            if (length := math.prod(level.parts for level in found)) > 1:
                if max(level.stride * level.parts for level in found) != length:
                    raise Fault(f"partial results must lie on neighbours along {axis}")
                partial.add((axis, length, rule.combine))
        rooted = frozenset().union(*(self._whole(name).rooted for name in step.inputs))
        if lacking := rooted & axes_of(loops):
            raise Fault(f"an operand needs a broadcast along {min(lacking)} first")
        if self.turns and TIME not in {level.axis for level in all_levels(loops)}:
            raise Fault("none of its loops goes into time")
        self._write(output, _Contents(frozenset(partial), rooted))
