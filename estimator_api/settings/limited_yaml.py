"""Holds YAML to the limits as it is read, since a few aliases can stand for billions of values."""

from itertools import chain
from typing import Any

import yaml

from wafer_model.limits import MIB, MOST_NESTING, MOST_SETTINGS_BYTES

_TOO_DEEP = f"lists and sections nest past the limit of {MOST_NESTING}"
_TOO_LARGE = (
    f"with its aliases written out, it is past the limit of {MOST_SETTINGS_BYTES // MIB} MiB"
)


class PastALimit(yaml.MarkedYAMLError):
    pass


class Limited:
    """A mixin, to be named before one of PyYAML's loaders."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._open_nodes = 0
        self._size_and_depth: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        loader: Any = super()
        event = loader.peek_event()

        def require(holds: bool, problem: str) -> None:
            if not holds:
                raise PastALimit(problem=problem, problem_mark=event.start_mark)

        require(self._open_nodes <= MOST_NESTING, _TOO_DEEP)
        self._open_nodes += 1
        node = loader.compose_node(parent, index)
        self._open_nodes -= 1
        if isinstance(event, yaml.AliasEvent):
            require(node in self._size_and_depth, "an alias is inside its own anchor")
        else:
            self._size_and_depth[node] = self._measured(node)
        size, depth = self._size_and_depth[node]
        require(self._open_nodes + depth <= MOST_NESTING, _TOO_DEEP)
        require(size <= MOST_SETTINGS_BYTES, _TOO_LARGE)
        return node

    def _measured(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 0
        paired = isinstance(node, yaml.MappingNode)
        parts = [self._size_and_depth[x] for x in (chain(*node.value) if paired else node.value)]
        return 1 + sum(size for size, _ in parts), 1 + max((depth for _, depth in parts), default=0)
