"""Lowering: turns tiled nn ops into PE programs, with a transfer wherever tilings differ."""

import dataclasses
from dataclasses import dataclass, field

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects import nn
from dialects.fabric import RectangleOp, TargetOp, target_of
from dialects.kernel import TilingOp, execution_of
from dialects.pe import write_kernels
from passes.analysis.graph import COPY, Edge, Node, read_graph, repeated_for, steps_overlap
from passes.partition.precision import narrowed_view
from wafer_model import isa
from wafer_model.program.kernel import (
    HOST,
    Buffer,
    ChainReduce,
    Compute,
    Instruction,
    Kernel,
    Multicast,
    Recv,
    Send,
)
from wafer_model.program.layout import AXES, Axis, Layout, Split, axes_of, is_partition, layout_for
from wafer_model.runtime.store import CODE

CONSTANT_PREFIX = "constant:"
_MOST_RELAYED_ELEMENTS, _MOST_SERVED = 4096, 3


@dataclass(frozen=True)
class LowerPass(ModulePass):
    """Both ends of a transfer take their place in the one order of the step, so none deadlocks.

    Transfers have no colors yet, and the host is one unplaced kernel: routing settles those.
    """

    name = "lower"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lowering = _Lowering(op)
        block = op.body.block
        for inner in reversed([inner for inner in block.ops if not isinstance(inner, TargetOp)]):
            block.erase_op(inner)
        write_kernels(op, lowering.kernels(), lowering.weights)


@dataclass(eq=False)
class _Program:
    kernel: Kernel
    buffers: list[Buffer] = field(default_factory=list)
    steps: list[Instruction] = field(default_factory=list)
    # The buffers that hold a node's value, each after some views.
    holds: dict[Node, list[tuple[tuple[isa.View, ...], Buffer]]] = field(default_factory=dict)
    # The axes along which only position 0 has a buffer's value.
    rooted: dict[str, set[Axis]] = field(default_factory=dict)

    def buffer(self, stem: str, spec: isa.TensorSpec, layout: Layout = (), **fields: str) -> Buffer:
        name, splits = f"{stem}{len(self.buffers)}", layout if any(layout) else ()
        self.buffers.append(Buffer(name, spec.shape, spec.dtype, splits, **fields))  # pyright: ignore[reportArgumentType]
        return self.buffers[-1]

    def spread_out(self, buffer: Buffer, axes: set[Axis]) -> None:
        for axis in sorted(axes & self.rooted.get(buffer.name, set())):
            self.steps.append(Multicast(buffer.name, axis))
            self.rooted[buffer.name].remove(axis)

    def compute(
        self, operation: isa.Operation, inputs: list[Buffer], loops: list[Split | None], layer: str
    ) -> Buffer:
        specs = [buffer.spec for buffer in inputs]
        rule = operation.rule(specs, result := operation.infer(*specs))
        for buffer in inputs:
            self.spread_out(buffer, axes_of(loops))
        output = self.buffer("t", result, layout_for(rule.result, loops))
        self.steps.append(Compute(operation, tuple(b.name for b in inputs), output.name, layer))
        partial = axes_of([loops[loop] for loop in rule.reduced])
        self.steps += [ChainReduce(output.name, axis, rule.combine) for axis in sorted(partial)]
        self.rooted[output.name] = partial.union(*(self.rooted.get(b.name, ()) for b in inputs))
        return output

    def store(self, value: Buffer, state: Buffer, layer: str) -> None:
        self.spread_out(value, set(AXES))
        self.steps.append(Compute(COPY, (value.name,), state.name, layer))


def _local_loops(
    buffer: Buffer, views: tuple[isa.View, ...], wanted: Layout
) -> list[list[Split | None]] | None:
    """How each view would split, if applying them on each PE gives the wanted layout."""
    spec, layout, found = buffer.spec, buffer.layout, []
    if views and not is_partition(spec.shape, layout):
        return None
    for view in views:
        rule = view.rule([spec], result := view.infer(spec))
        loops: list[Split | None] = [None] * len(rule.loops)
        for index, split in zip(rule.operands[0], layout):
            if index:
                loops[index.loop] = split
            elif split:
                return None
        found.append(loops)
        spec, layout = result, layout_for(rule.result, loops)
    return found if layout == wanted else None


class _Lowering:
    def __init__(self, module: ModuleOp) -> None:
        nodes = read_graph(module)
        rectangles = [op.record for op in module.ops if isinstance(op, RectangleOp)]
        self.programs = {r.name: _Program(Kernel(**dataclasses.asdict(r))) for r in rectangles}
        self.tilings = {op.record.group: op.record for op in module.ops if isinstance(op, TilingOp)}
        self.host = _Program(Kernel(HOST, HOST, -1, 0, 1, 1))
        self.overlap = steps_overlap(nodes)
        self.weights: dict[str, nn.Weight] = {}
        self.flows, self.target, self.execution = 0, target_of(module), execution_of(module)
        # For each value: the kernels that have it, and those that each has sent it to.
        self.served: dict[Node, dict[_Program, set[_Program]]] = {}
        self.order = {program: index for index, program in enumerate(self.programs.values())}
        self.narrowed: dict[Node, Node] = {}
        members: dict[_Program, list[Node]] = {program: [] for program in self.programs.values()}
        for node in nodes:
            if node.site:
                members[self._home(node)].append(node)
        repeated = {program: repeated_for(sited) for program, sited in members.items()}
        for program, needed in repeated.items():
            for node in needed:
                if not (node.is_update or node.is_constant):
                    self._define(node, program, [None] * len(node.rule.loops))
        for node in nodes:
            if node.is_output:
                edge = node.edges[0]
                buffer = self.host.buffer("out", edge.spec, kind="host", source=node.op.record.name)
                self._transfer(edge, self.host, buffer)
            elif node.site:
                splits = self.tilings[node.site.group].splits(node.site, node.rule.loops)
                self._define(node, self._home(node), splits)
        for program, needed in repeated.items():
            for node in needed:
                if node.is_update:
                    self._define(node, program, [None] * len(node.rule.loops))

    def _home(self, node: Node) -> _Program:
        assert node.site is not None
        return self.programs[self.tilings[node.site.group].kernel]

    def _define(self, node: Node, program: _Program, loops: list[Split | None]) -> None:
        if node.partner and node.is_update:
            state = program.holds[node.partner][0][1]
            program.store(
                self._fetch(node.edges[0], program, state.layout, node), state, node.op.layer
            )
            return
        if node.operation:
            uses = zip(node.edges, node.rule.operands)
            inputs = [
                self._fetch(edge, program, layout_for(access, loops), node) for edge, access in uses
            ]
            buffer = program.compute(node.operation, inputs, loops, node.op.layer)
        else:
            assert isinstance(node.op, nn.StateOp)
            name = node.op.record.name
            buffer = program.buffer("state", node.spec, tuple(loops), kind="state", source=name)
            self.weights[name] = node.op.weight
        program.holds[node] = [((), buffer)]

    def _fetch(self, edge: Edge, program: _Program, layout: Layout, user: Node) -> Buffer:
        """A buffer of this kernel that holds the edge's value in this layout."""
        root, views = edge.root, edge.views
        if half := root.narrowed_for(user):
            narrow = self._fetch(self._narrowed(edge, half), program, layout, user)
            wide = program.buffer("t", edge.spec, layout)
            program.steps.append(Compute(isa.Widen(half), (narrow.name,), wide.name, user.op.layer))
            program.rooted[wide.name] = set(program.rooted.get(narrow.name, ()))
            return wide
        if root.is_constant:
            # Folding leaves hardly any views of constants; those start from the whole tensor.
            self._load_constant(root, program, (None,) * root.spec.rank if views else layout)
        held = program.holds.setdefault(root, [])
        for done, buffer in sorted(held, key=lambda entry: -len(entry[0])):
            rest = views[len(done) :]
            if (
                views[: len(done)] == done
                and (found := _local_loops(buffer, rest, layout)) is not None
            ):
                for view, loops in zip(rest, found):
                    buffer = program.compute(view, [buffer], loops, user.op.layer)
                if rest and not self.execution.streaming:
                    held.append((views, buffer))
                return buffer
        buffer = program.buffer("in", edge.spec, layout)
        self._transfer(edge, program, buffer, sparse=root.streams_to(user))
        # Groups that take turns leave nothing behind but their results.
        if not self.execution.streaming:
            held.append((views, buffer))
        return buffer

    def _narrowed(self, edge: Edge, half: isa.Half) -> Edge:
        """The same edge from a 16-bit copy of its root, made where the root is."""
        root, home = edge.root, self._home(edge.root)
        if root not in self.narrowed:
            wide = home.holds[root][0][1]
            narrow = home.compute(isa.Narrow(half), [wide], list(wide.layout), root.op.layer)
            self.narrowed[root] = dataclasses.replace(root, spec=narrow.spec)
            home.holds[self.narrowed[root]] = [((), narrow)]
        views = tuple(narrowed_view(view, half) for view in edge.views)
        return Edge(self.narrowed[root], views, isa.TensorSpec(edge.spec.shape, "uint16"))

    def _overlay(self, program: _Program) -> None:
        """Has the host bring the code, a stretch at a time, if it is longer than one."""
        length, steps = self.execution.overlay, program.steps
        if 0 < length < len(steps):
            spec, program.steps = (
                isa.TensorSpec((self.execution.code_words(self.target),), "uint32"),
                [],
            )
            for start in range(0, len(steps), length - 1):
                flow, sent = f"code{start}", self.host.buffer("in", spec, kind="host", source=CODE)
                self.host.steps.append(Send(sent.name, flow=flow))
                load = Recv(program.buffer("code", spec).name, code=True, flow=flow)
                program.steps += [load, *steps[start : start + length - 1]]

    def _load_constant(self, node: Node, program: _Program, layout: Layout) -> None:
        assert isinstance(node.op, nn.ConstantOp)
        held = program.holds.setdefault(node, [])
        if not any(not views and buffer.layout == layout for views, buffer in held):
            source = f"{CONSTANT_PREFIX}{node.op.record.name or node.position}"
            self.weights[source] = node.op.weight
            held.insert(
                0, ((), program.buffer("const", node.spec, layout, kind="constant", source=source))
            )

    def _sender(self, edge: Edge, sink: _Program) -> tuple[_Program, Buffer, tuple[isa.View, ...]]:
        """Who sends a value, from which buffer, and the views that remain to be applied.

        One kernel has too few colors to serve many, so those that have a small value pass it on.
        """
        root = edge.root
        if root.is_input:
            sent = self.host.buffer("in", root.spec, kind="host", source=root.op.record.name)
            return self.host, sent, edge.views
        home = self._home(root) if root.site else sink
        served = self.served.setdefault(root, {home: set()})
        small = root.spec.size <= _MOST_RELAYED_ELEMENTS and not root.is_state and sink is not home

        def distance(holder: _Program) -> tuple[int, int]:
            a, b = holder.kernel, sink.kernel
            gap = abs(2 * (a.x - b.x) + a.width - b.width) + abs(
                2 * (a.y - b.y) + a.height - b.height
            )
            return len(served[holder] - {sink}) >= _MOST_SERVED, gap * (
                holder is not home or len(served) > _MOST_SERVED
            )

        earlier = (
            p for p in served if p is home or not self.overlap or self.order[p] < self.order[sink]
        )
        holders = sorted(earlier, key=distance) if small and sink is not self.host else [home]
        for holder in (*(p for p in holders if p is not sink), home):
            for done, buffer in holder.holds[root]:
                if edge.views[: len(done)] == done and is_partition(buffer.shape, buffer.layout):
                    served[holder].add(sink)
                    served |= {} if sink in served or sink is self.host else {sink: set()}
                    return holder, buffer, edge.views[len(done) :]
        raise AssertionError("a value's home holds it whole")

    def _transfer(self, edge: Edge, sink: _Program, buffer: Buffer, sparse: bool = False) -> None:
        flow, (source, sent, views) = f"flow{self.flows}", self._sender(edge, sink)
        self.flows += 1
        send = Send(sent.name, sparse=sparse, flow=flow)
        if source is not sink:
            source.steps.append(send)
        own = send if source is sink else None
        sink.steps.append(Recv(buffer.name, views=views, own=own, sparse=sparse, flow=flow))

    def kernels(self) -> list[Kernel]:
        def stage(step: Instruction) -> int:
            return (
                2 if isinstance(step, Send) else int(not isinstance(step, Recv) or bool(step.own))
            )

        def order(step: Instruction) -> tuple[int, int]:
            return stage(step), ends.get(getattr(step, "flow", ""), (0, 0))[stage(step) // 2]

        for program in self.programs.values():
            self._overlay(program)
        programs = [*self.programs.values(), self.host]
        if self.overlap:
            # A stage receives, works, then sends; all go by (receiver, sender), so none deadlocks.
            senders = {
                s.flow: k for k, p in enumerate(programs) for s in p.steps if isinstance(s, Send)
            }
            ends = {
                step.flow: (senders[step.flow], k)
                for k, program in enumerate(programs)
                for step in program.steps
                if isinstance(step, Recv) and not step.own
            }
            for program in self.programs.values():
                program.steps.sort(key=order)
        return [p.kernel.with_contents(p.buffers, p.steps) for p in programs]
