"""Whether a sized model fits in the fabric's memory, and what to tell a user if it does not."""

import math
from typing import NamedTuple

import numpy as np

from dialects.diagnostics import Problem
from passes.analysis.graph import Node
from passes.analysis.usable import has_room, reachable
from passes.sizing.tables import Sized, share

# Below these shares, fragmented memory and imperfect packing cannot make a compile fail.
_SAFE_MEMORY, _SAFE_AREA = 0.6, 0.25
_SAFE_SIDE = 4
# If colors run out, the layers end up in one kernel, which never needs more than these.
_SAFE_COLORS = 14
_REMEDY = (
    "Use a larger --target (`waferc sweep` finds the smallest), a smaller batch, or smaller layers"
)


class Verdict(NamedTuple):
    """`certain` is false where only placing the model can tell."""

    problems: list[Problem]
    certain: bool
    weight_bytes: int


def _weight_bytes(members: list[Node]) -> int:
    weights = {edge.root for node in members for edge in node.edges if edge.root.is_constant}
    return sum(node.spec.nbytes for node in weights | {n for n in members if n.is_state})


def crowding(sized: Sized) -> Problem:
    """Each layer fits alone, but they do not fit together."""
    target = sized.target
    whole = share(sized.tables, sized.budget, "lean")
    widths, heights = sized.tables[0].widths, sized.tables[0].heights
    cell = int((widths * heights * has_room(target, widths, heights)).argmax())
    each = [
        int(table.prices.kept[choice[cell]]) for table, choice in zip(sized.tables, whole.choices)
    ]
    largest = int(np.argmax(each))
    needed = max(int(whole.bytes[cell]) + target.runtime_bytes, 0)
    cause = (
        f"the layers do not fit together on {widths[cell]}x{heights[cell]} PEs. Sharing them all, "
        f"they need {needed:,} bytes on each, this one {each[largest]:,} of those, and "
        f"{target.sram_bytes:,} bytes are available"
    )
    if needed <= target.sram_bytes:
        cause += ", which leaves too little room to lay their buffers out"
    return Problem(f"layer {sized.groups[largest].name!r}", cause, _REMEDY)


def judge(sized: Sized) -> Verdict:
    target, budget = sized.target, sized.budget
    pes = int(np.count_nonzero(reachable(target)))
    problems, safe_area = [], 0.0
    for group, table in zip(sized.groups, sized.tables):
        if (needed := int(table.prices.peak.min()) + target.runtime_bytes) > target.sram_bytes:
            cause = (
                f"needs {needed:,} bytes on each PE even with all {target.width}x{target.height} "
                f"to itself, and {target.sram_bytes:,} bytes are available"
            )
            problems.append(Problem(f"layer {group.name!r}", cause, _REMEDY))
        alone = share([table], budget * _SAFE_MEMORY, "lean").bytes <= budget * _SAFE_MEMORY
        alone &= (table.widths * _SAFE_SIDE <= target.width) & (
            table.heights * _SAFE_SIDE <= target.height
        )
        safe_area += (table.widths * table.heights)[alone].min() if alone.any() else math.inf
    weights = sum(map(_weight_bytes, sized.members))
    if not problems and weights > pes * budget:
        problems.append(crowding(sized))
    together = 0
    if sized.tables:
        room = has_room(target, sized.tables[0].widths, sized.tables[0].heights)
        together = share(sized.tables, budget * _SAFE_MEMORY, "lean").bytes[room].min()
    # Damage may leave much area and no room for a given rectangle.
    packs = safe_area <= _SAFE_AREA * pes and not (target.unusable or sized.execution.streaming)
    certain = together <= budget * _SAFE_MEMORY or packs
    return Verdict(problems, bool(certain) and target.colors >= _SAFE_COLORS, weights)
