"""How an operand reaches the PEs that need it: it is there, is all-gathered, or comes by a flow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from passes.analysis.graph import Edge
from passes.sizing.sharding import NONE, Sharding
from wafer_model import isa
from wafer_model.isa.operation import Access, Count, Extents, Rule, ceil_div, volume

# Widening costs what narrowing does, in every 16-bit format.
RECODE = isa.Narrow("fp16")


class Held(NamedTuple):
    """A buffer with a value after some views, on the rectangles where it is `present`."""

    views: tuple[isa.View, ...]
    spec: isa.TensorSpec
    sharding: Sharding
    present: Count
    until: float


class Supply(NamedTuple):
    """The operand is fetched as `held`, in a new buffer where it is `fresh`, and then all-gathered
    over `lengths` on each axis. `cycles` and `bytes` are the fetch's; `later` is what it costs the
    ops that have to follow this layout."""

    held: Sharding
    fresh: Count = False
    lengths: Count = 1
    elements: Count = 1
    cycles: Count = 0
    bytes: Count = 0
    later: Count = 0
    lanes: Count = 0


def wanted(
    loops: Sharding, cuts: np.ndarray, access: Access, shape: isa.Shape, rule: Rule
) -> Sharding:
    """The layout in which an op with these loops reads an operand."""
    dim_of = {index.loop: dim for dim, index in enumerate(access) if index}
    found = loops.renamed([dim_of.get(loop) for loop in range(len(rule.loops))])
    for dim, index in enumerate(access):
        if index and not (index.plain and shape[dim] == rule.loops[index.loop]):
            blocks = index[1:] == (index.scale, index.scale - 1, 0)
            even = blocks and shape[dim] == rule.loops[index.loop] * index.scale
            overlaps = (rule.loops[index.loop] % cuts[index.loop] > 0) | (not even)
            found = found._replace(
                parts=np.where((found.dim == dim) & overlaps, -found.parts, found.parts)
            )
    return found


def seen_through(held: Held, edge: Edge) -> tuple[Sharding, Count] | None:
    """The layout that an edge's further views give a buffer, and where each PE can apply them."""
    if edge.views[: len(held.views)] != held.views:
        return None
    if len(edge.views) == len(held.views):
        return held.sharding, held.present
    names = kept_dims(held.spec, edge.views[len(held.views) :])
    lost = held.sharding.among([dim for dim, name in enumerate(names) if name is None])
    return held.sharding.renamed(names), held.present & ~lost.any(0)


def kept_dims(spec: isa.TensorSpec, views: Sequence[isa.View]) -> list[int | None]:
    """Where each dimension ends up, if the views leave its elements in place."""
    names: list[int | None] = list(range(spec.rank))
    for view in views:
        touched = view.touched(spec)
        moved = {old: new for new, old in enumerate(view.sources(spec)) if new not in touched}
        names, spec = (
            [None if name is None else moved.get(name) for name in names],
            view.infer(spec),
        )
    return names


def dealt_out(
    sharding: Sharding, extents: Extents, lengths: np.ndarray, where: Count
) -> tuple[Sharding, np.ndarray, list[Count]]:
    """Lets the longest stretch of copies share a tile out. Gives the layout, the lengths of the
    all-gather that undoes it, and the smaller tile."""
    axis = (lengths[1] > lengths[0]).astype(np.int8)
    length = np.where(where & (volume(extents) > 1), lengths.max(0), 1)
    if not extents or not (length > 1).any():
        return sharding, np.ones_like(lengths), list(extents)
    dim = sharding.evenest(extents, length)
    smaller = [np.where(dim == d, ceil_div(n, length), n) for d, n in enumerate(extents)]
    gathers = np.where(axis == np.arange(2).reshape(2, 1, 1), length, 1)
    return sharding.cut_again(axis, dim, length), gathers, smaller


def copy_lengths(sharding: Sharding) -> np.ndarray:
    return sharding.lengths(sharding.dim == NONE)
