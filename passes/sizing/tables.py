"""For each rectangle, the best tiling of each group that shares it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects.fabric import target_of
from dialects.kernel import Execution, Group, Tiling, execution_of
from passes.analysis.graph import Node, read_graph, read_groups, steps_overlap
from passes.sizing.candidates import Candidates
from passes.sizing.pricing import Pricer, Prices
from wafer_model.target import Target

# Groups that share PEs try ever smaller shares of the memory, until together they fit.
_SHARES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.12, 0.06, 0.03, 0.0)

# Roomy leaves space for what only adds speed. Lean is an upper bound on what is needed. Hopeful is
# a lower bound, which allocation then has to confirm.
Fit = Literal["roomy", "lean", "hopeful"]
FITS: tuple[Fit, ...] = ("roomy", "lean", "hopeful")


class Table:
    """A group's candidates, less those that another on the same rectangle beats in every way."""

    def __init__(self, candidates: Candidates, prices: Prices) -> None:
        order = np.lexsort((prices.peak, prices.cycles, candidates.cell))
        keep = np.zeros(len(order), bool)
        for memory in (prices.peak, prices.peak + prices.extra):
            # Later cells are shifted down, so that one running minimum restarts in each.
            shifted = memory[order] - candidates.cell[order] * (int(memory.max()) + 1)
            keep |= np.append(True, np.diff(np.minimum.accumulate(shifted)) < 0)
        chosen = order[keep]
        self.prices = Prices(*(column[chosen] for column in prices))
        self.cell = candidates.cell[chosen]
        self.starts = np.flatnonzero(np.append(True, np.diff(self.cell) > 0))
        self.widths, self.heights = (
            side[chosen][self.starts] for side in (candidates.width, candidates.height)
        )
        self.factors = {
            axis: {dim: parts[chosen] for dim, parts in found.items()}
            for axis, found in candidates.parts.items()
        }

    def best(self, most_bytes: float, roomy: bool) -> np.ndarray:
        """For each rectangle the fastest candidate within this memory, or else the leanest."""
        memory = self.prices.peak + self.prices.extra * roomy
        limit = np.maximum(np.minimum.reduceat(memory, self.starts), most_bytes)[self.cell]
        positions = np.where(memory <= limit, np.arange(len(memory)), len(memory))
        return np.minimum.reduceat(positions, self.starts)

    def tiling(self, group: str, kernel: str, candidate: int) -> Tiling:
        x, y = (
            tuple(
                (dim, int(p[candidate]))
                for dim, p in self.factors[axis].items()
                if p[candidate] > 1
            )
            for axis in "xy"
        )
        return Tiling(group, kernel, x, y)


class Shared(NamedTuple):
    """Groups on one rectangle: for each rectangle their time, memory and chosen candidates."""

    cycles: np.ndarray
    bytes: np.ndarray
    choices: np.ndarray


def share(tables: Sequence[Table], budget: float, fit: Fit) -> Shared:
    roomy = fit == "roomy"
    found: Any = None
    for fraction in _SHARES if len(tables) > 1 else _SHARES[:1]:
        choices = np.array([table.best(budget * fraction, roomy) for table in tables])
        rows = [[column[best] for column in t.prices] for t, best in zip(tables, choices)]
        cycles, peak, kept, fixed, extra = np.array(rows).transpose(1, 0, 2)
        kept = fixed if fit == "hopeful" else kept
        tried = Shared(cycles.sum(0), kept.sum(0) + (peak - kept + extra * roomy).max(0), choices)
        if found:
            tried = Shared(
                *(np.where(found.bytes <= budget, old, new) for old, new in zip(found, tried))
            )
        found = tried
    return found


@dataclass(frozen=True)
class Sized:
    target: Target
    overlap: bool
    groups: list[Group]
    members: list[list[Node]]
    tables: list[Table]
    execution: Execution

    @property
    def budget(self) -> int:
        """The bytes of a PE that are left for code and buffers."""
        # Streamed code takes room for the stretch that runs, and for the one that arrives.
        code = 2 * self.execution.overlay * self.target.instruction_bytes
        return self.target.sram_bytes - self.target.runtime_bytes - code


def _levels(groups: list[Group], members: list[list[Node]]) -> dict[str, int]:
    levels: dict[str, int] = {}
    for group, nodes in zip(groups, members):
        sites = (edge.root.site for node in nodes for edge in node.edges)
        before = [levels[site.group] for site in sites if site and site.group != group.name]
        levels[group.name] = max(before, default=-1) + 1
    return levels


def _signature(members: list[Node], levels: dict[str, int] | None) -> tuple[Any, ...]:
    """All that a group's prices depend on; repeated layers are priced once."""
    number: dict[Node, int] = {node: index for index, node in enumerate(members)}
    inside = set(members)

    def origin(root: Node, node: Node) -> tuple[Any, ...]:
        gap = (
            levels[node.site.group] - levels[root.site.group]
            if levels and root.site and node.site
            else 0
        )
        return (
            number.setdefault(root, len(number)),
            type(root.op),
            root.spec,
            root.repeated,
            gap,
            root.narrowed_for(node),
            root.streams_to(node),
        )

    return tuple(
        (
            (node.operation or type(node.op), node.spec, node.site and node.site.dims),
            tuple((origin(edge.root, node), edge.views) for edge in node.edges),
            tuple(
                (user.is_output, node.narrowed_for(user))
                for user in node.users
                if user not in inside
            ),
            # In a training step, it matters how long other groups keep a value waiting.
            None if levels is not None or node.execution.streaming else node.position,
        )
        for node in members
    )


def size_groups(module: ModuleOp) -> Sized:
    nodes, target = read_graph(module), target_of(module)
    grouped = read_groups(module, nodes)
    groups, members, overlap = list(grouped), list(grouped.values()), steps_overlap(nodes)
    levels = _levels(groups, members) if overlap else None
    known: dict[tuple[Any, ...], Table] = {}
    tables = []
    for group in members:
        if (key := _signature(group, levels)) not in known:
            candidates = Candidates(group, target)
            known[key] = Table(candidates, Pricer(group, candidates, target, levels).prices())
        tables.append(known[key])
    return Sized(target, overlap, groups, members, tables, execution_of(module))
