"""A captured step: Core ATen nodes, and the tensors that they read and write."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node


@dataclass(eq=False)
class LiftedTensor:
    """A tensor that outlives the step. `update` is its next value, if the step changes it."""

    tensor: torch.Tensor
    node: Node
    name: str = ""
    update: Node | None = None


@dataclass
class Graph:
    """Each node's `meta` has an example of its value (`val`), its `layer` and its source `line`."""

    title: str
    inputs: dict[str, Node] = field(default_factory=dict)
    outputs: dict[str, Node] = field(default_factory=dict)
    held: list[LiftedTensor] = field(default_factory=list)

    @property
    def results(self) -> list[Node]:
        return [*self.outputs.values(), *(held.update for held in self.held if held.update)]


def example(node: Node) -> Any:
    return node.meta["val"]


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def ancestors(wanted: Iterable[Node], given: Collection[Node] = ()) -> list[Node]:
    """The nodes that lead to these, in order, going no further back than `given`."""
    found: set[Node] = set()
    pending = list(wanted)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in given else node.all_input_nodes
    return sorted(found)
