"""Where an op's result lies once its partial results have been reduced."""

from typing import NamedTuple

import numpy as np

from passes.analysis.graph import Node
from passes.sizing.sharding import INNER, NONE, OUTER, Sharding, Shunned
from passes.sizing.turns import Moving, blocking_cycles
from wafer_model import isa
from wafer_model.costs import Kind
from wafer_model.isa.operation import Count, ceil_div, volume
from wafer_model.program.kernel import word_aligned
from wafer_model.program.wire import word_count
from wafer_model.target import Target

_KINDS: tuple[Kind, ...] = ("reduce_scatter", "all_reduce")
_LEAST_TREE = 12
# Where the ops that follow take under so many cycles an element, rows count more than balance.
_SHORTEST_ROW, _LIGHT = 8, 6


class Result(NamedTuple):
    """The `first` reduction may run in a loop. `cycles` and `bytes` are the second's."""

    sharding: Sharding
    elements: Count
    lengths: Count = 1
    first: tuple[Moving, ...] = ()
    cycles: Count = 0
    bytes: Count = 0
    later: Count = 0


def reduced(
    target: Target,
    node: Node,
    sharding: Sharding,
    extents: list[Count],
    lengths: np.ndarray,
    hint: Sharding | None,
    trees: Count,
    follows: Count,
    shunned: Shunned = ((), ()),
) -> Result:
    """Along x and then y. A result is scattered unless it is a statistic, or so small that the
    ops that follow, at so many cycles an element, would save less than gathering it again takes."""
    sides = sharding.parts[INNER] * sharding.parts[OUTER]
    spec, found = node.spec, Result(sharding, 1, lengths)
    for axis in (axis for axis in (0, 1) if (lengths[axis] > 1).any()):
        length, before = lengths[axis], volume(extents)
        scatters = (before > 1) & np.bool_(
            hint is not None or not isinstance(node.operation, isa.Reduce)
        )
        if hint is None:
            scatters = scatters & (before * (follows + 1) > 2 * length)
        if np.any(scatters):
            others = [d for d, i in enumerate(node.rule.result) if i and i.loop in shunned[axis]]
            row = 0 if any(shunned) else _SHORTEST_ROW * (follows < _LIGHT)
            dim = sharding.evenest(extents, length, row, others)
            if hint:
                dim = np.where(
                    (hint.parts[axis] == length) | (hint.dim[axis] == NONE), hint.dim[axis], dim
                )
            parts = np.where(scatters := scatters & (dim != NONE), length, 1)
            sharding = sharding.cut_again(axis, dim, parts)
            extents = [np.where(dim == d, ceil_div(n, parts), n) for d, n in enumerate(extents)]
        tree = (length == sides[axis]) & (length >= _LEAST_TREE) & trees
        second, piece = (lengths[0] > 1) & bool(axis), word_count(volume(extents), spec.dtype)
        for kind, where in zip(_KINDS, (scatters, ~scatters)):
            moving = Moving(
                node.rule.result, spec, kind, np.where(where & ~second, length, 1), piece, tree
            )
            if (moving.length > 1).any():
                found = found._replace(first=(*found.first, moving))
            if (
                (moving := moving._replace(length=np.where(where & second, length, 1))).length > 1
            ).any():
                cycles = blocking_cycles(target, moving, word_count(before, spec.dtype))
                size = word_aligned(before, spec.dtype) * (moving.length > 1)
                found = found._replace(cycles=found.cycles + cycles, bytes=found.bytes + size)
    return found._replace(sharding=sharding, elements=volume(extents), first=_merged(found.first))


def _merged(reductions: tuple[Moving, ...]) -> tuple[Moving, ...]:
    """One for each kind: a candidate has its first reduction along x or along y, never both."""
    found: dict[str, Moving] = {}
    for new in reductions:
        old, active = found.get(new.kind, new), new.length > 1
        found[new.kind] = Moving(
            *new[:3], *(np.where(active, a, b) for a, b in zip(new[3:], old[3:]))
        )
    return tuple(found.values())
