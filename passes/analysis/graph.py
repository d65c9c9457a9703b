"""An nn module as the backend sees it: nodes that compute, joined by edges that carry views."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.kernel import Execution, Group, Site, execution_of, group_ops, site_of
from dialects.nn.regions import flat_ops, origin
from wafer_model import isa
from wafer_model.isa.operation import Rule, all_but

# Values this small, made only from their like, are computed again by each kernel that needs them.
MOST_REPEATED_ELEMENTS = 8
# Statistics and losses are small, and can be too large for 16 bits.
_MOST_WIDE_ELEMENTS = 64
COPY = isa.Map("copy")


class Edge(NamedTuple):
    root: "Node"
    views: tuple[isa.View, ...]
    spec: isa.TensorSpec

    def dims(self) -> list[tuple[int | None, bool]]:
        """For each dimension: the root's that it derives from, and whether elements keep place."""
        spec = self.root.spec
        dims: list[tuple[int | None, bool]] = [(axis, True) for axis in range(spec.rank)]
        for view in self.views:
            touched = view.touched(spec)
            dims = [
                (None, False)
                if old is None
                else (dims[old][0], dims[old][1] and new not in touched)
                for new, old in enumerate(view.sources(spec))
            ]
            spec = view.infer(spec)
        return dims


@dataclass(eq=False)
class Node:
    """Any op but a view. A state and its update follow the rule of a copy."""

    op: nn.NnOp[Any]
    position: int
    spec: isa.TensorSpec
    edges: list[Edge]
    rule: Rule
    execution: Execution
    users: list["Node"] = field(default_factory=list)
    repeated: bool = False
    # Whether it follows from an input, and leads to a product or an output: not an optimizer's.
    activation: bool = False
    # An update's state, and a state's update.
    partner: "Node | None" = None
    site: Site | None = None

    @property
    def operation(self) -> isa.Operation | None:
        return self.op.record if isinstance(self.op, nn.ComputeOp) else None

    @property
    def is_state(self) -> bool:
        return isinstance(self.op, nn.StateOp)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.op, nn.ConstantOp)

    @property
    def is_input(self) -> bool:
        return isinstance(self.op, nn.InputOp)

    @property
    def is_output(self) -> bool:
        return isinstance(self.op, nn.OutputOp)

    @property
    def is_update(self) -> bool:
        return isinstance(self.op, nn.UpdateOp)

    @property
    def weight(self) -> "Node":
        """This node, or the one that it is the 16-bit form of."""
        return self.edges[0].root if isinstance(self.operation, isa.Narrow) else self

    def narrowed_for(self, user: "Node") -> isa.Half | None:
        """The 16-bit format, if any, in which this value goes to another group."""
        apart = self.site and user.site and self.site.group != user.site.group
        large = self.spec.dtype == "float32" and self.spec.size > _MOST_WIDE_ELEMENTS
        plain = self.operation and self.op.replica == user.op.replica
        return (
            self.execution.half
            if apart and large and plain and self.activation and user.activation
            else None
        )

    def streams_to(self, user: "Node") -> bool:
        """Whether this is a streamed weight of a product, whose zeros need not be sent."""
        streamed = self.is_input and self.op.record.name in self.execution.streamed
        return (
            streamed
            and isinstance(user.operation, isa.Product)
            and self.spec.dtype == ("uint16" if user.operation.half else "float32")
        )

    @property
    def needs_site(self) -> bool:
        return not (self.repeated or self.is_constant or self.is_input or self.is_output)


def read_graph(module: ModuleOp, pinned: Collection[Operation] = ()) -> list[Node]:
    """The nodes in the order of the step. Those of a group, or `pinned`, are never `repeated`."""
    nodes: list[Node] = []
    edges: dict[SSAValue, Edge] = {}
    execution = execution_of(module)
    for op in flat_ops(module):
        if not isinstance(op, nn.NnOp):
            continue
        inputs = [edges[origin(operand)] for operand in op.operands]
        spec = nn.spec_of(op.result) if op.results else inputs[-1].spec
        if isinstance(op.record, isa.View):
            edges[op.result] = Edge(inputs[0].root, (*inputs[0].views, op.record), spec)
            continue
        state = inputs.pop(0).root if isinstance(op, nn.UpdateOp) else None
        if isinstance(op, nn.ComputeOp):
            rule = op.record.rule([edge.spec for edge in inputs], spec)
        else:
            rule = Rule(spec.shape, (all_but(spec.rank),) * len(inputs), all_but(spec.rank))
        node = Node(op, len(nodes), spec, inputs, rule, execution, partner=state, site=site_of(op))
        if state:
            state.partner = node
        for edge in inputs:
            edge.root.users.append(node)
        nodes.append(node)
        if op.results:
            edges[op.result] = Edge(node, (), spec)
    _mark_repeated(nodes, pinned)
    _mark_activations(nodes)
    return nodes


def read_groups(module: ModuleOp, nodes: list[Node]) -> dict[Group, list[Node]]:
    """The groups in order, each with its nodes in the order of the step."""
    groups = {name: op.record for name, op in group_ops(module).items()}
    members: dict[Group, list[Node]] = {group: [] for group in groups.values()}
    for node in nodes:
        if node.site:
            members[groups[node.site.group]].append(node)
    return members


def _mark_repeated(nodes: list[Node], pinned: Collection[Operation]) -> None:
    """Step counts, random keys and their like need no flows if each kernel has its own."""
    for node in nodes:
        small = node.spec.size <= MOST_REPEATED_ELEMENTS
        fixed = node.is_input or node.is_output or node.site or node.op in pinned
        node.repeated = small and not fixed
    spoiled = [node for node in nodes if not node.repeated]
    while spoiled:
        node = spoiled.pop()
        for other in (*node.users, node.partner):
            if other and other.repeated:
                other.repeated = False
                spoiled.append(other)


def _mark_activations(nodes: list[Node]) -> None:
    fed: set[Node] = set()
    for node in nodes:
        weight = node.is_input and node.op.record.name in node.execution.streamed
        if (node.is_input and not weight) or any(edge.root in fed for edge in node.edges):
            fed.add(node)
    for node in reversed(nodes):
        leads = node.is_output or isinstance(node.operation, isa.Product)
        node.activation = node in fed and (leads or any(user.activation for user in node.users))


def repeated_for(nodes: list[Node]) -> list[Node]:
    """The repeated nodes that these need, with the updates of the states among them."""
    found: set[Node] = set()
    waiting = [edge.root for node in nodes for edge in node.edges]
    while waiting:
        if (node := waiting.pop()).repeated and node not in found:
            found.add(node)
            waiting += [edge.root for edge in node.edges] + ([node.partner] if node.partner else [])
    return sorted(found, key=lambda node: node.position)


def steps_overlap(nodes: list[Node]) -> bool:
    """Whether a step may begin before the last has ended, which updates and streaming forbid."""
    return not any(n.execution.streaming or (n.is_update and not n.repeated) for n in nodes)
