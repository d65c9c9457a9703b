"""What the report calls a group."""

import math

from passes.analysis.graph import Node
from passes.match.grouping import is_heavy, work
from wafer_model import isa

_MOST_CHARACTERS = 60


def _leader(members: list[Node]) -> Node:
    computing = [node for node in members if node.operation] or members
    heavy = (node for node in computing if is_heavy(node))
    return next(heavy, None) or max(computing, key=work)


def kind_of(members: list[Node]) -> str:
    leader = _leader(members)
    names = {node.operation.name for node in members if node.operation}
    weighted = any(
        edge.root.is_constant or edge.root.weight.is_state or edge.root.streams_to(leader)
        for edge in leader.edges
    )
    if isinstance(leader.operation, isa.Conv):
        return "conv"
    if isinstance(leader.operation, isa.Contract):
        return (
            "fc" if weighted else "attention" if math.prod(leader.spec.shape[:-2]) > 1 else "matmul"
        )
    if isinstance(leader.operation, isa.Gather) and leader.edges[0].root.operation is None:
        return "embedding"
    if "pool" in names:
        return "pool"
    if "reduce" in names and names & {"sqrt", "rsqrt"}:
        return "norm"
    return "loss" if {"reduce", "log"} <= names else "generic"


def name_of(members: list[Node], taken: set[str]) -> str:
    """The leading op's layer, or else the scope of its weight."""
    leader = _leader(members)
    states = [x.op.record.name for edge in leader.edges if (x := edge.root.weight).is_state]
    scopes = [name.rpartition("/")[0] or name for name in states]
    names = [*scopes, leader.op.layer, *(node.op.layer for node in members), kind_of(members)]
    base = next(filter(None, names))[-_MOST_CHARACTERS:]
    base += f" (replica {leader.op.replica})" if leader.op.replica else ""
    name, count = base, 1
    while name in taken:
        count += 1
        name = f"{base}#{count}"
    taken.add(name)
    return name
