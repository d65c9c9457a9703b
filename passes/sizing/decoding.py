"""Tiles a stage of a decoding step.

With few words to move, what counts is how many collectives and flows follow from a choice, which
the greedy tiler cannot see. Here every dimension keeps one place, so no layout ever changes, and
the only choice left is which results are scattered for the ops that follow.
"""

from collections.abc import Hashable

import numpy as np

from passes.analysis.graph import Node
from passes.sizing.dimensions import Dimensions, Places
from passes.sizing.policy import MEMORY_PLANS, Policy
from passes.sizing.rectangles import Rectangles
from passes.sizing.sharding import Sharding
from passes.sizing.stage import Stage, is_pointwise, most_kept_bytes
from passes.sizing.tiler import Tiler
from wafer_model import isa
from wafer_model.isa.operation import Count

# Work on each element of a result, for which it is never scattered, and for which it always is.
_NEVER, _ALWAYS = -1, 1e6
# With its collectives and flows, and the small buffers that stay beside it.
_INSTRUCTIONS_AN_OP = 2.5


def _kind(node: Node) -> Hashable:
    return node.operation, node.rule.loops


class _DecodingTiler(Tiler):
    """`scattered` says for each kind of product on which rectangles its result is."""

    def __init__(
        self,
        stage: Stage,
        rectangles: Rectangles,
        policy: Policy,
        places: Places,
        scattered: dict[Hashable, np.ndarray],
    ) -> None:
        self._places, self._scattered = places, scattered
        super().__init__(stage, rectangles, policy, MEMORY_PLANS[0])

    @property
    def _least_dealt_bytes(self) -> int:
        return most_kept_bytes(self.target)

    def _visit(self, node: Node) -> None:
        self._settle(node)

    def _candidates(self, node: Node) -> Sharding:
        """A light op stays with the operand that a product made, which may be scattered."""
        if node.is_update or node.overwrites:
            return super()._candidates(node)
        if is_pointwise(node) or isinstance(node.operation, isa.Reduce):
            whole = (e for e in node.edges if e.spec.shape == node.rule.loops)
            for edge in sorted(whole, key=lambda e: (not e.root.activation, -e.root.position)):
                for sharding, present, _ in self._usage.layouts(node, edge)[:1]:
                    if edge.root.activation and np.all(present):
                        return sharding
        return self._places.loops(node, self.sides)

    def _work_after(self, node: Node) -> Count:
        return np.where(self._scattered.get(_kind(node), False), _ALWAYS, _NEVER)

    def _hint(self, node: Node) -> Sharding | None:
        return None


def decoding_tiler(stage: Stage, rectangles: Rectangles, policy: Policy) -> Tiler | None:
    """Scatters each kind of result on trial, on copies of the rectangles, and keeps what gains."""
    code = int(_INSTRUCTIONS_AN_OP * len(stage.nodes) * stage.target.instruction_bytes)
    if not (
        places := Dimensions(stage).best(rectangles, not policy.saves_colors, policy.budget - code)
    ):
        return None
    products = (n for n in stage.nodes if isinstance(n.operation, isa.Product) and n.rule.reduced)
    kinds = list(dict.fromkeys(map(_kind, products)))
    trials = 1 + len(kinds)
    copies = Rectangles(tuple(size for size in rectangles.sizes for _ in range(trials)))
    tried = {kind: np.arange(len(copies)) % trials == n for n, kind in enumerate(kinds, 1)}
    trial = _DecodingTiler(stage, copies, policy, places.repeated(trials), tried)
    cycles = np.reshape(trial.cycles[False], (-1, trials))
    scattered = {kind: cycles[:, n] < cycles[:, 0] for n, kind in enumerate(kinds, 1)}
    return _DecodingTiler(stage, rectangles, policy, places, scattered)
