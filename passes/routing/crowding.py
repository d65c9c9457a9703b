"""Which kernels to join when the router runs out of colors."""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from dialects.kernel import group_ops

# One retry joins at most one kernel in this many to its neighbour.
_KERNELS_FOR_A_JOIN = 6


def first_groups(placed: ModuleOp) -> dict[str, int]:
    """The kernels of a placed module in order, each with the number of its first group."""
    firsts: dict[str, int] = {}
    for number, group in enumerate(group_ops(placed).values()):
        firsts.setdefault(group.kernel or "", number)
    return firsts


def best_joins(kernels: Sequence[str], crowded: Sequence[tuple[str, str]]) -> list[str]:
    """The kernels that, joined to the one before, do away with most of the `crowded` buses.

    A bus goes if it ran between the two, or if both had one to or from the same third kernel.
    """
    sinks: dict[str, set[str]] = defaultdict(set)
    sources: dict[str, set[str]] = defaultdict(set)
    for source, sink in crowded:
        sinks[source].add(sink)
        sources[sink].add(source)

    def saved(position: int) -> int:
        one, other = kernels[position - 1], kernels[position]
        twins = (sinks[one] & sinks[other], sources[one] & sources[other])
        between = (other in sinks[one]) + (one in sinks[other])
        return between + sum(len(thirds - {one, other}) for thirds in twins)

    chosen: list[int] = []
    for position in sorted(range(1, len(kernels)), key=lambda position: -saved(position)):
        if saved(position) and all(abs(position - other) > 1 for other in chosen):
            chosen.append(position)
    return [kernels[position] for position in chosen[: len(kernels) // _KERNELS_FOR_A_JOIN + 1]]
