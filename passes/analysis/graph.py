"""An nn module as the backend sees it: nodes that compute, joined by edges that carry views."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.fabric import target_of
from dialects.kernel import Execution, Group, Site, execution_of, group_ops, site_of
from dialects.nn.loops import Loops
from dialects.nn.regions import flat_ops, origin
from wafer_model import isa
from wafer_model.isa.operation import Rule, all_but
from wafer_model.target import Target

# Values this small, made only from their like, are computed again by each kernel that needs them.
MOST_REPEATED_ELEMENTS = 8
# Statistics and losses are small, and can be too large for 16 bits.
_MOST_WIDE_ELEMENTS = 64
# The share of the fabric's memory in which a loop may keep streamed weights.
_KEPT_SHARE = 0.05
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
class Span:
    """A loop, and the positions of its first and last node. Unless it `keeps_weights`, streamed
    ones come again for each use, since together they are too large."""

    scan: nn.ScanOp
    first: int
    last: int = 0
    keeps_weights: bool = True

    @property
    def count(self) -> int:
        return self.scan.record.count


@dataclass(eq=False)
class Node:
    """Any op but a view. A state, a carry, an update and a last follow the rule of a copy."""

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
    # An update's state, and a state's update. Likewise a last and its carry.
    partner: "Node | None" = None
    site: Site | None = None
    # The loops that it is in, the outermost first.
    nest: tuple[Span, ...] = ()
    # The state or carry whose memory takes its result.
    overwrites: "Node | None" = None

    @property
    def times(self) -> int:
        return math.prod(span.count for span in self.nest)

    def depth_for(self, user: "Node") -> int:
        """In how many of a user's loops this value is fetched. Outside the rest, it is kept."""
        mine = self.nest[: len(self.nest) - isinstance(self.op, nn.LastOp)]
        # A carry takes its first value before its loop.
        theirs = user.nest[: len(user.nest) - user.is_carry]
        fetched = (
            number
            for number, span in enumerate(theirs, 1)
            if span in mine or (self.is_streamed and not span.keeps_weights)
        )
        return max(fetched, default=0)

    def needed_by(self, user: "Node") -> tuple[int, int]:
        """The first and last position at which a user needs this value."""
        if len(user.nest) == (depth := self.depth_for(user)):
            return user.position, user.position
        span, starts = user.nest[depth], user.is_carry and len(user.nest) == depth + 1
        return span.first, user.position if starts else span.last

    @property
    def is_carry(self) -> bool:
        return isinstance(self.op, nn.CarryOp)

    @property
    def is_last(self) -> bool:
        return isinstance(self.op, nn.LastOp)

    @property
    def is_stack_access(self) -> bool:
        """Whether it reads or writes the item of a stack that a loop's turn picks."""
        looks_up = isinstance(self.operation, isa.Gather | isa.Scatter) and not self.operation.batch
        return bool(looks_up and self.nest and not self.edges[1].spec.shape)

    @property
    def is_kept(self) -> bool:
        """Whether this is a weight that comes once in its loop's turn, and stays for every use."""
        return self.is_streamed and bool(self.nest) and self.nest[-1].keeps_weights

    @property
    def is_streamed(self) -> bool:
        return self.is_input and self.op.record.name in self.execution.streamed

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
        apart = apart and not (self.overwrites or user.is_last)
        large = self.spec.dtype == "float32" and self.spec.size > _MOST_WIDE_ELEMENTS
        plain = self.operation and self.op.replica == user.op.replica
        return (
            self.execution.half
            if apart and large and plain and self.activation and user.activation
            else None
        )

    def streams_to(self, user: "Node") -> bool:
        """Whether this is a streamed weight of a product, whose zeros need not be sent."""
        return (
            self.is_streamed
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
    execution, loops = execution_of(module), Loops(flat_ops(module))
    spans: dict[nn.ScanOp, Span] = {}
    for op in loops.ops:
        if not isinstance(op, nn.NnOp):
            continue
        inputs = [edges[origin(operand)] for operand in op.operands]
        spec = nn.spec_of(op.result) if op.results else inputs[-1].spec
        if isinstance(op.record, isa.View):
            edges[op.result] = Edge(inputs[0].root, (*inputs[0].views, op.record), spec)
            continue
        state = inputs.pop(0).root if isinstance(op, nn.UpdateOp | nn.LastOp) else None
        # Their turns only say which loops these are in.
        inputs = [] if isinstance(op, nn.InputOp) else inputs[isinstance(op, nn.CarryOp) :]
        if isinstance(op, nn.ComputeOp):
            rule = op.record.rule([edge.spec for edge in inputs], spec)
        else:
            rule = Rule(spec.shape, tuple(all_but(x.spec.rank) for x in inputs), all_but(spec.rank))
        node = Node(op, len(nodes), spec, inputs, rule, execution, partner=state, site=site_of(op))
        node.nest = tuple(spans.setdefault(x, Span(x, node.position)) for x in loops.nest(op))
        for span in node.nest:
            span.last = node.position
        if state:
            state.partner = node
        for edge in inputs:
            edge.root.users.append(node)
        nodes.append(node)
        if op.results:
            edges[op.result] = Edge(node, (), spec)
    _mark_repeated(nodes, pinned)
    _mark_activations(nodes)
    _mark_overwrites(nodes)
    if spans and execution.streaming:
        _mark_kept_weights(nodes, target_of(module))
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
        fixed = node.is_input or node.is_output or node.site or node.nest or node.op in pinned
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
        if (node.is_input and not node.is_streamed) or any(edge.root in fed for edge in node.edges):
            fed.add(node)
    for node in reversed(nodes):
        leads = node.is_output or isinstance(node.operation, isa.Product)
        node.activation = node in fed and (leads or any(user.activation for user in node.users))


def _mark_overwrites(nodes: list[Node]) -> None:
    """A cache or a stack is updated in place, and so is a sum over a loop's turns."""
    for old in nodes:
        if (old.is_state or old.is_carry) and old.partner and not old.repeated:
            new, views, _ = old.partner.edges[0]
            scatters = isinstance(new.operation, isa.Scatter)
            if views or not (scatters or (old.is_carry and isinstance(new.operation, isa.Map))):
                continue
            reads = [edge for edge in new.edges if edge.root is old]
            plain = reads == new.edges[:1] and not reads[0].views and new.spec == old.spec
            if plain and old.users == [new] and new.nest == old.nest:
                new.overwrites = old


def _mark_kept_weights(nodes: list[Node], target: Target) -> None:
    weights: dict[Span, set[Node]] = defaultdict(set)
    for node in nodes:
        for root in (edge.root for edge in node.edges if edge.root.is_streamed):
            for span in node.nest[max(len(root.nest) - 1, 0) :]:
                weights[span].add(root)
    room = target.usable_pes * target.sram_bytes * _KEPT_SHARE
    for span, kept in weights.items():
        # Around other loops a turn is long, so what it shares with the next may well come again.
        is_long = any(span in node.nest[:-1] for node in nodes) and not any(x.nest for x in kept)
        span.keeps_weights = sum(x.spec.nbytes for x in kept) <= room / (10 if is_long else 1)


def repeated_for(nodes: list[Node]) -> list[Node]:
    """The repeated nodes that these need, with the updates of the states among them."""
    found: set[Node] = set()
    waiting = [edge.root for node in nodes for edge in node.edges]
    while waiting:
        if (node := waiting.pop()).repeated and node not in found:
            found.add(node)
            waiting += [edge.root for edge in node.edges] + ([node.partner] if node.partner else [])
    return sorted(found, key=lambda node: node.position)


def decodes(nodes: list[Node]) -> bool:
    """Whether a resident step writes rows of a cache, and trains no weight."""
    products = (node for node in nodes if isinstance(node.operation, isa.Product))
    return (
        any(node.overwrites and getattr(node.operation, "combine", "") == "set" for node in nodes)
        and not any(node.execution.streaming or node.nest or node.op.replica for node in nodes)
        and not any(edge.root.weight.is_state for node in products for edge in node.edges)
    )


def steps_overlap(nodes: list[Node]) -> bool:
    """Whether a step may begin before the last has ended: not with updates, streaming or loops."""
    return not any(
        n.execution.streaming or n.nest or (n.is_update and not n.repeated) for n in nodes
    )
