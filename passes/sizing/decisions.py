"""What the tiler has chosen for an op on every rectangle, and that as a tiling on one."""

from typing import NamedTuple

import numpy as np

from dialects.kernel import Tiling
from passes.analysis.graph import Node
from passes.sizing.sharding import Sharding
from passes.sizing.turns import Turns
from wafer_model.program.layout import TIME, cut_again, layout_for


class Decision(NamedTuple):
    loops: Sharding
    held: list[Sharding]
    result: Sharding
    turns: Turns

    def tiling(self, node: Node, rectangle: int) -> Tiling:
        rule = node.rule
        loops = list(self.loops.layout(rule.loops, rectangle))
        held = []
        for sharding, edge, access in zip(self.held, node.edges, rule.operands):
            read = layout_for(access, loops)
            overlaps = (sharding.parts[:, 0, rectangle] < 0).any()
            layout = sharding.layout(edge.spec.shape, rectangle, read if overlaps else None)
            held.append(None if layout == read else layout)
        result = self.result.layout(node.spec.shape, rectangle)
        scattered = None if result == layout_for(rule.result, loops) else result
        loop, turns, overlaps = (int(x[0, rectangle] if np.ndim(x) else x) for x in self.turns[:3])
        if turns > 1:
            loops[loop] = cut_again(loops[loop], rule.loops[loop], TIME, turns)
        return Tiling(
            tuple(loops),
            tuple(held) if any(x is not None for x in held) else (),
            scattered,
            bool(overlaps),
        )
