"""Whether a matched model fits in the fabric's memory, and what to tell a user if it does not."""

from typing import NamedTuple

import numpy as np

from dialects.diagnostics import Problem
from passes.analysis.usable import reachable
from passes.sizing.planner import Planner, lone_table
from passes.sizing.rectangles import coarse, largest
from passes.sizing.remedies import LARGER, LESS_INPUT, can_grow, remedy
from passes.sizing.tables import Row, Sizer
from wafer_model.isa.operation import ceil_div

# Below these shares, fragmented memory and imperfect packing cannot make a compile fail.
_SAFE_MEMORY, _SAFE_AREA = 0.6, 0.25
_SAFE_SIDE = 4
# If colors run out, the layers end up in one kernel of chains, which needs at most these.
_SAFE_COLORS = 16


class Verdict(NamedTuple):
    """`certain` is false where only placing the model can tell."""

    problems: list[Problem]
    certain: bool
    weight_bytes: int


def _leanest(sizer: Sizer, run: range) -> Row:
    row = sizer.table(run, largest(sizer.target)).leanest
    assert row is not None
    return row


def _remedy(sizer: Sizer, run: range) -> str:
    target, weights = sizer.target, sizer.stage(run).weight_bytes
    resident = bool(weights) and not sizer.execution.streaming
    replicated = any(node.op.replica for nodes in sizer.members for node in nodes)
    return remedy(
        {
            LARGER: can_grow(target, weights * resident),
            "fewer --replicas": replicated,
            "--mode streaming": resident and not replicated,
            LESS_INPUT: weights * resident <= target.usable_pes * sizer.budget,
        }
    )


def oversized(sizer: Sizer, most: int | None = None) -> list[Problem]:
    """The layers that do not fit even alone, among the `most` that have most weights."""
    target, problems = sizer.target, []
    heaviest = sorted(sizer.everything, key=lambda n: -sizer.stage(range(n, n + 1)).weight_bytes)
    for number in sorted(heaviest[:most]):
        run, group = range(number, number + 1), sizer.groups[number]
        row = _leanest(sizer, run)
        needed = row.bytes + sizer.reserved
        if needed > target.sram_bytes and not sizer.table(run, coarse(target)).rows:
            cause = (
                f"needs {needed:,} bytes on each PE even with all {row.size[0]}x{row.size[1]} "
                f"to itself, and {target.sram_bytes:,} bytes are available"
            )
            problems.append(Problem(f"layer {group.name!r}", cause, _remedy(sizer, run)))
    return problems


def crowding(sizer: Sizer, closest: Row | None = None) -> Problem:
    """Each layer fits alone, but they do not fit together."""
    target, whole = sizer.target, closest or _leanest(sizer, sizer.everything)
    each = [sizer.stage(range(n, n + 1)).weight_bytes for n in sizer.everything]
    heaviest, (width, height) = int(np.argmax(each)), whole.size
    needed = whole.bytes + sizer.reserved
    cause = (
        f"the layers do not fit together on {width}x{height} PEs. Sharing them all, they need "
        f"{needed:,} bytes on each, at least {ceil_div(each[heaviest], width * height):,} of those "
        f"for this one's weights, and {target.sram_bytes:,} bytes are available"
    )
    if needed <= target.sram_bytes:
        cause += ", which leaves too little room to lay their buffers out"
    return Problem(
        f"layer {sizer.groups[heaviest].name!r}", cause, _remedy(sizer, sizer.everything)
    )


def _packs(sizer: Sizer, pes: int) -> bool:
    """Whether a small kernel for each layer would leave most of the fabric free."""
    target, area = sizer.target, 0.0
    if target.unusable or sizer.execution.streaming:
        return False
    for number in sizer.everything:
        areas = (
            row.size[0] * row.size[1]
            for row in sizer.table(range(number, number + 1), coarse(target)).rows
            if row.bytes <= _SAFE_MEMORY * sizer.budget
            and _SAFE_SIDE * row.size[0] <= target.width
            and _SAFE_SIDE * row.size[1] <= target.height
        )
        area += min(areas, default=np.inf)
    return area <= _SAFE_AREA * pes


def _has_a_plan(sizer: Sizer) -> bool:
    """A layer that does not fit alone may fit with its neighbours, which saves flows."""
    if lone_table(sizer).rows:
        return True
    return not sizer.fills_fabric and any(Planner(sizer, not sizer.policy.overlap).plans())


def judge(sizer: Sizer) -> Verdict:
    if not sizer.groups:
        return Verdict([], True, 0)
    pes = int(np.count_nonzero(reachable(sizer.target)))
    weights = sum(sizer.stage(range(n, n + 1)).weight_bytes for n in sizer.everything)
    colors = sizer.target.colors >= _SAFE_COLORS
    may_fit = sizer.stage(sizer.everything).weight_bytes <= pes * sizer.budget
    if may_fit and sizer.code_fits(sizer.everything):
        together = _leanest(sizer, sizer.everything).bytes
        if together <= sizer.budget:
            certain = together <= _SAFE_MEMORY * sizer.budget or _packs(sizer, pes)
            return Verdict([], certain and colors, weights)
    problems = oversized(sizer) or ([] if may_fit else [crowding(sizer)])
    if problems and may_fit and _has_a_plan(sizer):
        return Verdict([], False, weights)
    return Verdict(problems, not problems and colors and _packs(sizer, pes), weights)
