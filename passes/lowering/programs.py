"""A kernel's program as it grows: each op with its all-gathers, its loop and its reductions."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from dialects.kernel import Tiling
from wafer_model import isa
from wafer_model.errors import Error
from wafer_model.isa.operation import Combine
from wafer_model.program.instructions import (
    AllGather,
    AllReduce,
    Compute,
    End,
    Exchange,
    Instruction,
    Loop,
    Next,
    ReduceScatter,
    Repeat,
    Wait,
)
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import (
    AXES,
    TIME,
    Axis,
    Layout,
    Split,
    all_levels,
    layout_for,
    levels,
    nested,
    refines,
    spatial,
)


def _beyond(fine: Layout, coarse: Layout) -> list[Split]:
    return [level for a, b in zip(fine, coarse) for level in levels(a)[len(levels(b)) :]]


def _length(found: Sequence[Split], axis: Axis) -> int:
    return math.prod(level.parts for level in found if level.axis == axis)


@dataclass(eq=False)
class Program:
    kernel: Kernel
    buffers: list[Buffer] = field(default_factory=list)
    steps: list[Instruction] = field(default_factory=list)
    # For each buffer, what the latest all-gather has made of it.
    gathered: dict[str, Buffer] = field(default_factory=dict)

    # For each repeat that is being written, the steps that come before it.
    outer: list[list[Instruction]] = field(default_factory=list)

    def begin_repeat(self, turns: int) -> Buffer:
        counter = self.buffer("turn", isa.TensorSpec((), "int32"))
        self.outer.append(self.steps)
        self.steps = [Repeat(turns, counter.name)]
        return counter

    def end_repeat(self) -> None:
        self.steps = [*self.outer.pop(), *self.steps, Next()]

    @contextmanager
    def at_depth(self, depth: int) -> Iterator[None]:
        """What is added meanwhile is in only so many of the open repeats, before the others."""
        steps, outer = self.steps, self.outer
        self.steps, self.outer = [*outer, steps][depth], outer[:depth]
        try:
            yield
        finally:
            self.steps, self.outer = steps, outer

    def buffer(self, stem: str, spec: isa.TensorSpec, layout: Layout = (), **fields: Any) -> Buffer:
        name, splits = f"{stem}{len(self.buffers)}", layout if any(layout) else ()
        self.buffers.append(Buffer(name, spec.shape, spec.dtype, splits, **fields))
        return self.buffers[-1]

    def window(self, whole: Buffer, layout: Layout) -> Buffer:
        if layout == whole.layout:
            return whole
        return self.buffer("w", whole.spec, layout, kind="window", source=whole.name)

    def _staging(self, stem: str, spec: isa.TensorSpec, layout: Layout, overlaps: bool) -> Buffer:
        """A chunk that moves while another is worked on needs a second slot."""
        return self.buffer(
            stem, spec, layout, slots=2 if overlaps and layout != spatial(layout) else 1
        )

    def _operand(
        self, held: Buffer, read: Layout, overlaps: bool
    ) -> tuple[Buffer, Exchange | None]:
        if refines(read, held.layout):
            return self.window(held, read), None
        cuts = _beyond(held.layout, spatial(read))
        if not refines(held.layout, spatial(read)) or len({level.axis for level in cuts}) > 1:
            raise Error(
                "one all-gather cannot turn the layout that is held into the one that is read"
            )
        gathered, axis = (
            self._staging("g", held.spec, read, overlaps),
            "x" if cuts[0].axis == "x" else "y",
        )
        self.gathered[held.name] = gathered
        return gathered, AllGather(gathered.name, axis, held.name, _length(cuts, axis))

    def _reductions(
        self, partial: Buffer, lengths: dict[Axis, int], result: Layout, combine: Combine
    ) -> tuple[Buffer, list[Exchange]]:
        """Each leaves the cuts that the result has along its axis, and copies if there are none."""
        steps: list[Exchange] = []
        for axis, length in lengths.items():
            start = spatial(partial.layout)
            layout = tuple(
                nested(levels(old) + [x for x in levels(new)[len(levels(old)) :] if x.axis == axis])
                for old, new in zip(start, result)
            )
            reduced, kind = (
                self.buffer("t", partial.spec, layout),
                AllReduce if layout == start else ReduceScatter,
            )
            steps.append(kind(reduced.name, axis, partial.name, length, combine=combine))
            partial = reduced
        return partial, steps

    def store(self, held: Buffer, into: Buffer, layer: str) -> None:
        """A scalar fills the buffer."""
        if held.shape != into.shape:
            self.steps.append(Compute(isa.Broadcast(into.shape), (held.name,), into.name, layer))
        elif held is not into:
            value, gather = self._operand(held, into.layout, False)
            self.steps += [gather] if gather else []
            self.steps.append(Compute(isa.Map("copy"), (value.name,), into.name, layer))

    def compute(
        self,
        operation: isa.Operation,
        held: Sequence[Buffer],
        tiling: Tiling,
        layer: str,
        in_place: bool = False,
    ) -> Buffer:
        """`in_place` allows the result to overwrite the first operand."""
        specs = [buffer.spec for buffer in held]
        rule = operation.rule(specs, spec := operation.infer(*specs))
        loops = tiling.loops or (None,) * len(rule.loops)
        operands = [
            self._operand(b, layout_for(a, loops), tiling.overlaps)
            for b, a in zip(held, rule.operands)
        ]
        written, summed = layout_for(rule.result, loops), all_levels(loops[n] for n in rule.reduced)
        lengths: dict[Axis, int] = {axis: n for axis in AXES if (n := _length(summed, axis)) > 1}
        if lengths:
            output = self._staging("p", spec, written, tiling.overlaps)
            result, reductions = self._reductions(
                output, lengths, tiling.result or spatial(written), rule.combine
            )
        elif in_place and written == held[0].layout and not any(b.turns for b, _ in operands):
            result, output, reductions = held[0], held[0], []
        else:
            result, reductions = self.buffer("t", spec, spatial(written)), []
            output = self.window(result, written)
        work = Compute(operation, tuple(buffer.name for buffer, _ in operands), output.name, layer)
        self.steps += [step for buffer, step in operands if step and not buffer.turns]
        inside = reductions[: bool(output.turns)]
        if turns := next((x.parts for x in all_levels(loops) if x.axis == TIME), 0):
            gathers = [step for buffer, step in operands if step and buffer.turns]
            body = (
                _overlapped(gathers, work, inside)
                if tiling.overlaps
                else [*gathers, work, *inside, End()]
            )
            self.steps += [Loop(turns), *body]
        else:
            self.steps.append(work)
        self.steps += reductions[len(inside) :]
        return result


def _overlapped(
    gathers: list[Exchange], work: Compute, reductions: list[Exchange]
) -> list[Instruction]:
    """While a chunk is worked on, the next is gathered and the last is reduced."""
    body: list[Instruction] = [Wait(step.buffer) for step in gathers]
    body += [replace(step, token=step.buffer, prefetch=1) for step in gathers]
    waits = [Wait(step.source) for step in reductions]
    return [*body, work, *waits, *(replace(s, token=s.source) for s in reductions), End(), *waits]
