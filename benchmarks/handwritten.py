"""Small kernels written straight in the pe dialect's records, for timing the machine itself."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
from xdsl.dialects.builtin import ModuleOp

import waferc
from dialects.fabric import Routes, RoutesOp, TargetOp
from dialects.nn import Weight
from dialects.pe import write_kernels
from passes.routing.geometry import Area, pattern_routes
from wafer_model import isa
from wafer_model.loader.network import EAST, RAMP, WEST, Route
from wafer_model.program.collectives import patterns
from wafer_model.program.instructions import (
    Algorithm,
    AllGather,
    AllReduce,
    ChainReduce,
    Compute,
    End,
    Exchange,
    Instruction,
    Loop,
)
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.layout import AXES, Split, even_split
from wafer_model.target import Target

E = TypeVar("E", bound=Exchange)


def assemble(
    target: Target,
    kernels: Sequence[Kernel],
    routes: Sequence[Sequence[int]],
    values: Mapping[str, np.ndarray] | None = None,
) -> waferc.Program:
    """A resident buffer with no values here holds zeros."""
    module = ModuleOp([TargetOp(target), RoutesOp(Routes("all", tuple(Route(*r) for r in routes)))])
    weights = {
        b.source: Weight(b.spec, (values or {}).get(b.source, np.zeros(b.shape, b.dtype)))
        for kernel in kernels
        for b in kernel.buffers
        if b.resident
    }
    write_kernels(module, kernels, weights)
    return waferc.assemble(module)


def routed(step: E, target: Target, pairs: Iterator[int]) -> tuple[E, list[Route]]:
    """A collective on the whole fabric, with the next of these even colors, and its routes."""
    area, taken = Area(0, target.width - 1, 0, target.height - 1), dict(zip(patterns(step), pairs))
    routes = [
        row._replace(color=color ^ row.color)
        for pattern, color in taken.items()
        for row in pattern_routes(pattern, area, step.axis)
    ]
    colors = tuple(color ^ pattern.second_color_only for pattern, color in taken.items())
    return replace(step, colors=colors), routes


def gemv(rows: int, columns: int, target: Target) -> waferc.Program:
    """y = A x on one PE."""
    buffers = (
        Buffer("A", (rows, columns), kind="constant", source="A"),
        Buffer("x", (columns,), kind="constant", source="x"),
        Buffer("y", (rows,)),
    )
    program = (Compute(isa.Contract("mn,n->m"), ("A", "x"), "y"),)
    return assemble(target, [Kernel("gemv", "fc", 0, 0, 1, 1, 1, buffers, program)], [])


def all_reduce(target: Target, words: int, algorithm: Algorithm = "chain") -> waferc.Program:
    """Sums a vector from every PE of the fabric, along rows and then columns, and hands it back."""
    width, height = target.width, target.height
    shape, splits = (height, width, words), (Split("y", height, 1), Split("x", width, 1), None)
    buffers = [
        Buffer("one", (), kind="constant", source="one"),
        Buffer("parts", shape, splits=splits),
    ]
    buffers.append(Buffer("sum", (1, 1, words)))
    program: list[Instruction] = [
        Compute(isa.Broadcast(shape), ("one",), "parts"),
        Compute(isa.Reduce("add", (0, 1)), ("parts",), "sum"),
    ]
    routes, colors = [], iter(range(0, target.colors, 2))
    for axis, length in zip(AXES, (width, height)[: 1 + (height > 1)]):
        buffers.append(Buffer(f"sum.{axis}", (1, 1, words)))
        step = AllReduce(buffers[-1].name, axis, buffers[-2].name, length, algorithm)
        step, rows = routed(step, target, colors)
        program.append(step)
        routes += rows
    kernel = Kernel("sum", "generic", 0, 0, width, height, 1, tuple(buffers), tuple(program))
    return assemble(target, [kernel], routes, {"one": np.ones((), np.float32)})


def summa(side: int, tile: int) -> waferc.Program:
    """A product on `side` by `side` PEs with square tiles, in one turn for each PE of a line."""
    target, shape = Target(width=side, height=side), (side * tile,) * 2
    x, y, time = (Split(axis, side, tile) for axis in ("x", "y", "t"))
    buffers = (
        *(Buffer(name, shape, splits=(y, x), kind="constant", source=name) for name in "AB"),
        Buffer("a", shape, splits=(y, time)),
        Buffer("b", shape, splits=(time, x)),
        Buffer("C", shape, splits=(y, x)),
    )
    pairs = iter(range(0, target.colors, 2))
    rows, across = routed(AllGather("a", "x", "A", side), target, pairs)
    columns, down = routed(AllGather("b", "y", "B", side), target, pairs)
    product = Compute(isa.Contract("mk,kn->mn"), ("a", "b"), "C")
    program = (Loop(side), rows, columns, product, End())
    kernel = Kernel("summa", "fc", 0, 0, side, side, 1, buffers, program)
    return assemble(target, [kernel], across + down)


def gemv_row(size: int, side: int, algorithm: Algorithm) -> waferc.Program:
    """One of the equal rows of a 16-bit y = A x on `side` by `side` PEs. All of it gets its y."""
    target, split = Target(width=side, height=1), even_split("x", side, size)
    buffers = (
        Buffer("A", (split.step, size), "uint16", (None, split), "constant", "A"),
        Buffer("x", (size,), "uint16", (split,), "constant", "x"),
        Buffer("partial", (split.step,)),
        Buffer("y", (split.step,)),
    )
    in_halves = isa.Contract("mn,n->m", half="fp16", run=split.step)
    product = Compute(in_halves, ("A", "x"), "partial")
    step = AllReduce("y", "x", "partial", side, algorithm)
    step, routes = routed(step, target, iter(range(0, target.colors, 2)))
    kernel = Kernel("gemv", "fc", 0, 0, side, 1, 1, buffers, (product, step))
    return assemble(target, [kernel], routes)


def all_reduce_cycles(target: Target, words: int, algorithm: Algorithm) -> int:
    """From when the PEs have their vectors until the last has the sum."""
    simulation = all_reduce(target, words, algorithm).simulate({}, steps=1)
    start = next(span.start for span in simulation.timeline if span.name == AllReduce.mnemonic)
    return int(simulation.cycles_per_step) - start


def chain_cycles(pes: int, words: int) -> int:
    """The simulated time of a chain reduce with no software overhead."""
    shape, target = (pes, words), Target(width=pes, height=1, issue_cycles=0)
    buffers = (
        Buffer("parts", shape, splits=(Split("x", pes, 1), None), kind="constant", source="parts"),
        Buffer("sum", (1, words)),
    )
    program = (
        Compute(isa.Reduce("add", (0,)), ("parts",), "sum"),
        ChainReduce("sum", "x", "add", 0, 1),
    )
    routes = [Route(1, 0, pes - 1, 1, 0, RAMP, WEST, 1), Route(0, 0, pes - 1, 1, 1, EAST, RAMP)]
    timed = assemble(target, [Kernel("sum", "generic", 0, 0, pes, 1, 1, buffers, program)], routes)
    # The local sum comes first; the chain has the same name.
    span = [span for span in timed.simulate({}, steps=1).timeline if span.name == "reduce"][1]
    return span.end - span.start
