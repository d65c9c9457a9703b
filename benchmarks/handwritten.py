"""Small kernels written straight in the pe dialect's records, for timing the machine itself."""

from collections.abc import Mapping, Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

import waferc
from dialects.fabric import Routes, RoutesOp, TargetOp
from dialects.nn import Weight
from dialects.pe import write_kernels
from passes.routing.geometry import Area, collective_routes
from wafer_model import isa
from wafer_model.loader.network import Route
from wafer_model.program.kernel import Buffer, ChainReduce, Compute, Kernel, Multicast
from wafer_model.program.layout import Axis, Split
from wafer_model.target import Target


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


def _routes(kind: str, target: Target, axis: Axis, color: int) -> list[Route]:
    rows = collective_routes(kind, Area(0, target.width - 1, 0, target.height - 1), axis)
    return [row._replace(color=color + row.color) for row in rows]


def gemv(rows: int, columns: int, target: Target) -> waferc.Program:
    """y = A x on one PE."""
    buffers = (
        Buffer("A", (rows, columns), kind="constant", source="A"),
        Buffer("x", (columns,), kind="constant", source="x"),
        Buffer("y", (rows,)),
    )
    program = (Compute(isa.Contract("mn,n->m"), ("A", "x"), "y"),)
    return assemble(target, [Kernel("gemv", "fc", 0, 0, 1, 1, 1, buffers, program)], [])


def all_reduce(target: Target, words: int, broadcast: bool = True) -> waferc.Program:
    """Sums a vector from every PE of the fabric, along rows and then columns, and hands it back."""
    width, height = target.width, target.height
    splits = (Split("y", height, 1), Split("x", width, 1), None)
    shape = (height, width, words)
    buffers = (
        Buffer("one", (), kind="constant", source="one"),
        Buffer("parts", shape, splits=splits),
        Buffer("sum", (1, 1, words)),
    )
    program = [
        Compute(isa.Broadcast(shape), ("one",), "parts"),
        Compute(isa.Reduce("add", (0, 1)), ("parts",), "sum"),
    ]
    axes: list[tuple[Axis, int]] = [("x", 0), ("y", 4)][: 1 + (height > 1)]
    routes = []
    for axis, color in axes:
        program.append(ChainReduce("sum", axis, "add", color, color + 1))
        routes += _routes("reduce", target, axis, color)
    for axis, color in axes if broadcast else []:
        program.append(Multicast("sum", axis, color + 3))
        routes += _routes("broadcast", target, axis, color + 2)
    kernel = Kernel("sum", "generic", 0, 0, width, height, 1, buffers, tuple(program))
    return assemble(target, [kernel], routes, {"one": np.ones((), np.float32)})


def chain_cycles(pes: int, words: int) -> int:
    """The simulated time of a chain reduce with no software overhead."""
    program = all_reduce(Target(width=pes, height=1, issue_cycles=0), words, broadcast=False)
    # The local sum comes first; the chain has the same name.
    span = [span for span in program.simulate({}, steps=1).timeline if span.name == "reduce"][1]
    return span.end - span.start
