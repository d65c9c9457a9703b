"""Lowering: turns tiled nn ops into PE programs, with a transfer wherever tilings differ."""

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects import nn
from dialects.fabric import RectangleOp, TargetOp, target_of
from dialects.kernel import Tiling, execution_of, group_ops
from dialects.nn.regions import origin
from dialects.pe import write_kernels
from passes.analysis.graph import Edge, Node, Span, read_graph, repeated_for, steps_overlap
from passes.lowering.algorithms import with_algorithms
from passes.lowering.overlays import add_overlays
from passes.lowering.programs import Program
from passes.lowering.rotation import rotate_first_weights
from passes.partition.precision import narrowed_view
from passes.sizing.landing import banded_dimension, landing_layout, takes_wide_bus
from passes.sizing.stage import REUSE_DISTANCE, most_kept_bytes
from wafer_model import isa
from wafer_model.errors import Error
from wafer_model.program.descriptors import with_tables
from wafer_model.program.instructions import (
    Compute,
    Instruction,
    Recv,
    Send,
)
from wafer_model.program.kernel import HOST, Buffer, Kernel
from wafer_model.program.layout import Layout, Split, is_partition, layout_for, spatial

CONSTANT_PREFIX = "constant:"
_MOST_RELAYED_ELEMENTS, _MOST_SERVED = 4096, 3


@dataclass(frozen=True)
class LowerPass(ModulePass):
    """Both ends of a transfer take their place in the one order of the step, so none deadlocks.

    Transfers have no colors yet, and the host is one unplaced kernel: routing settles those.
    """

    name = "lower"
    # Keeps every collective a chain, to save colors.
    saves_colors: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lowering = _Lowering(op)
        block = op.body.block
        for inner in reversed([inner for inner in block.ops if not isinstance(inner, TargetOp)]):
            block.erase_op(inner)
        write_kernels(op, lowering.kernels(self.saves_colors), lowering.weights)


def checked_tiling(node: Node) -> Tiling:
    """A repeated node is whole on every PE."""
    tiling, loops = node.site.tiling if node.site else Tiling(), len(node.rule.loops)
    if tiling is None:
        raise Error("has no tiling. Run `place` first")
    if len(tiling.loops) not in (0, loops) or len(tiling.held) not in (0, len(node.edges)):
        raise Error(f"has {loops} loop(s) and {len(node.edges)} operand(s), and its tiling others")
    return dataclasses.replace(
        tiling, loops=tiling.loops or (None,) * loops, held=tiling.held or (None,) * len(node.edges)
    )


@dataclass
class _Copy:
    """A buffer with a value after some views. It serves users up to the position `until`."""

    views: tuple[isa.View, ...]
    buffer: Buffer
    until: float = float("inf")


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
        self.programs = {r.name: Program(Kernel(**dataclasses.asdict(r))) for r in rectangles}
        self.kernel_of = {name: group.kernel for name, group in group_ops(module).items()}
        if unplaced := [name for name, at in self.kernel_of.items() if at not in self.programs]:
            raise Error(f"lower: group {unplaced[0]!r} is on no rectangle. Run `place` first.")
        self.copies: dict[tuple[Program, Node], list[_Copy]] = defaultdict(list)
        self.host = Program(Kernel(HOST, HOST, -1, 0, 1, 1))
        self.overlap = steps_overlap(nodes)
        self.weights: dict[str, nn.Weight] = {}
        self.flows, self.target, self.execution = 0, target_of(module), execution_of(module)
        # For each value: the kernels that have it, and those that each has sent it to.
        self.served: dict[Node, dict[Program, set[Program]]] = {}
        self.order = {program: index for index, program in enumerate(self.programs.values())}
        self.pairs: set[tuple[Program, Program]] = set()
        self.narrowed: dict[Node, Node] = {}
        # The loops that are being lowered, the outermost first.
        self.open: list[tuple[Span, Program]] = []
        members: dict[Program, list[Node]] = {program: [] for program in self.programs.values()}
        for node in nodes:
            if node.site:
                members[self._home(node)].append(node)
        repeated = {program: repeated_for(sited) for program, sited in members.items()}
        for program, needed in repeated.items():
            for node in needed:
                if not (node.is_update or node.is_constant):
                    self._define(node, program)
        for node in nodes:
            if node.is_output:
                edge = node.edges[0]
                stacked, name = tuple(span.count for span in node.nest), node.op.record.name
                buffer = self.host.buffer(
                    "out", edge.spec, kind="host", source=name, stacked=stacked
                )
                self._transfer(edge, self.host, buffer)
            elif node.site:
                self._define(node, self._home(node))
            while self.open and self.open[-1][0].last == node.position:
                self.open.pop()[1].end_repeat()
        for program, needed in repeated.items():
            for node in needed:
                if node.is_update:
                    self._define(node, program)

    def _home(self, node: Node) -> Program:
        assert node.site is not None
        return self.programs[self.kernel_of[node.site.group] or ""]

    def _define(self, node: Node, program: Program) -> None:
        try:
            self._emit(node, program, checked_tiling(node))
        except Error as error:
            raise Error(f"lower: {node.op.name} from {node.op.layer!r}: {error}.") from None

    def _emit(self, node: Node, program: Program, tiling: Tiling) -> None:
        op, layer = node.op, node.op.layer
        if any(program is not other for _, other in self.open):
            raise Error("is in a loop that lies on another rectangle")
        stores = node.partner if node.is_update or node.is_last else None
        old = stores and self.copies[program, stores][0].buffer
        if old:
            tiling = dataclasses.replace(tiling, loops=old.layout)
        held = [
            self._fetch(edge, program, layout or spatial(layout_for(access, tiling.loops)), node)
            for edge, access, layout in zip(node.edges, node.rule.operands, tiling.held)
        ]
        if old:
            program.store(held[0], buffer := old, layer)
        elif node.operation:
            in_place = bool(node.overwrites)
            buffer = program.compute(node.operation, held, tiling, layer, in_place)
            for edge, source in zip(node.edges, held):
                self._keep_gathered(node, edge, program, program.gathered.pop(source.name, None))
        elif isinstance(op, nn.ScanOp):
            buffer = program.begin_repeat(op.record.count)
            self.open.append((node.nest[-1], program))
        elif node.is_carry:
            buffer = program.buffer("carry", node.spec, tiling.loops)
            with program.at_depth(len(node.nest) - 1):
                program.store(held[0], buffer, layer)
        else:
            assert isinstance(op, nn.StateOp)
            name = op.record.name
            buffer = program.buffer("state", node.spec, tiling.loops, kind="state", source=name)
            self.weights[name] = op.weight
        self.copies[program, node] = [_Copy((), buffer)]

    def _keep_gathered(
        self, user: Node, edge: Edge, program: Program, whole: Buffer | None
    ) -> None:
        small = whole and not whole.turns and whole.bytes_per_pe <= most_kept_bytes(self.target)
        if whole and small and not (self.execution.streaming or edge.root.narrowed_for(user)):
            self.copies[program, edge.root].append(_Copy(edge.views, whole))

    def _fetch(self, edge: Edge, program: Program, layout: Layout, user: Node) -> Buffer:
        """A buffer of this kernel that holds the edge's value in this layout."""
        half = edge.root.narrowed_for(user)
        with program.at_depth(edge.root.depth_for(user)):
            found = self._found(self._narrowed(edge, half) if half else edge, program, layout, user)
        if not half:
            return found
        wide = program.buffer("t", edge.spec, layout)
        with program.at_depth(len(user.nest) - user.is_carry):
            program.steps.append(Compute(isa.Widen(half), (found.name,), wide.name, user.op.layer))
        return wide

    def _found(self, edge: Edge, program: Program, layout: Layout, user: Node) -> Buffer:
        root, views = edge.root, edge.views
        whole: Layout = (None,) * root.spec.rank
        if root.is_constant:
            # Folding leaves hardly any views of constants; those start from the whole tensor.
            self._load_constant(root, program, whole if views else layout)
        if root.repeated or root.is_constant:
            layout = (None,) * edge.spec.rank if views or not root.is_constant else layout
        copies, until = self.copies[program, root], user.position + REUSE_DISTANCE
        for copy in sorted(copies, key=lambda copy: -len(copy.views)):
            rest, buffer = views[len(copy.views) :], copy.buffer
            if copy.until < user.position or views[: len(copy.views)] != copy.views:
                continue
            if (found := _local_loops(buffer, rest, layout)) is not None:
                copy.until = max(copy.until, until)
                for view, loops in zip(rest, found):
                    buffer = program.compute(view, [buffer], Tiling(tuple(loops)), user.op.layer)
                return buffer
        sparse = root.streams_to(user) and not self._kept_copy(edge, program)
        if self._needs_landing(edge, program, layout):
            landed = program.buffer(
                "in", root.spec, landing_layout(root.spec.shape, program.kernel.grid)
            )
            self._transfer(Edge(root, (), root.spec), program, landed, sparse)
            copies.append(_Copy((), landed))
            buffer = self._found(edge, program, layout, user)
            self.copies[program, root] = copies * root.is_kept
            return buffer
        buffer = program.buffer("in", edge.spec, layout)
        self._transfer(edge, program, buffer, sparse)
        # Groups that take turns leave nothing behind but their results.
        if root.is_kept or not self.execution.streaming:
            at_home = root.site and self._home(root) is program
            copies.append(_Copy(views, buffer, until) if at_home else _Copy(views, buffer))
        return buffer

    def _narrowed(self, edge: Edge, half: isa.Half) -> Edge:
        """The same edge from a 16-bit copy of its root, made where the root is."""
        root, home = edge.root, self._home(edge.root)
        if root not in self.narrowed:
            wide = self.copies[home, root][0].buffer
            narrow = home.compute(isa.Narrow(half), [wide], Tiling(wide.layout), root.op.layer)
            self.narrowed[root] = dataclasses.replace(root, spec=narrow.spec)
            self.copies[home, self.narrowed[root]] = [_Copy((), narrow)]
        views = tuple(narrowed_view(view, half) for view in edge.views)
        return Edge(self.narrowed[root], views, isa.TensorSpec(edge.spec.shape, "uint16"))

    def _load_constant(self, node: Node, program: Program, layout: Layout) -> None:
        assert isinstance(node.op, nn.ConstantOp)
        copies = self.copies[program, node]
        if not any(not copy.views and copy.buffer.layout == layout for copy in copies):
            source = f"{CONSTANT_PREFIX}{node.op.record.name or node.position}"
            self.weights[source] = node.op.weight
            copies.append(
                _Copy(
                    (), program.buffer("const", node.spec, layout, kind="constant", source=source)
                )
            )

    def _needs_landing(self, edge: Edge, program: Program, layout: Layout) -> bool:
        grid = program.kernel.grid
        if (
            self._kept_copy(edge, program)
            or grid.width < 2
            or not takes_wide_bus(edge.root, self.target)
        ):
            return False
        return bool(edge.views) or banded_dimension(edge.spec.shape, layout, grid) is None

    def _kept_copy(self, edge: Edge, program: Program) -> _Copy | None:
        """A streamed weight that is on the wafer already need not take the channels again."""
        for copy in self.copies[program, edge.root] if edge.root.is_streamed else ():
            done, buffer = copy.views, copy.buffer
            if edge.views[: len(done)] == done and is_partition(buffer.shape, buffer.layout):
                return copy
        return None

    def _sender(self, edge: Edge, sink: Program) -> tuple[Program, Buffer, tuple[isa.View, ...]]:
        """Who sends a value, from which buffer, and the views that remain to be applied.

        One kernel has too few colors to serve many, so those that have a small value pass it on.
        """
        root = edge.root
        if kept := self._kept_copy(edge, sink):
            return sink, kept.buffer, edge.views[len(kept.views) :]
        if root.is_input:
            turns, name = set(map(origin, root.op.operands)), root.op.record.name
            around = [span for span, _ in self.open][: len(sink.outer)]
            stacked = tuple(span.count * (span.scan.result in turns) for span in around)
            sent = self.host.buffer("in", root.spec, kind="host", source=name, stacked=stacked)
            return self.host, sent, edge.views
        home = self._home(root) if root.site else sink
        served = self.served.setdefault(root, {home: set()})
        small = root.spec.size <= _MOST_RELAYED_ELEMENTS and not root.is_state and sink is not home

        def distance(holder: Program) -> tuple[int, int]:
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
            for done, buffer in ((copy.views, copy.buffer) for copy in self.copies[holder, root]):
                if edge.views[: len(done)] == done and is_partition(buffer.shape, buffer.layout):
                    served[holder].add(sink)
                    served |= {} if sink in served or sink is self.host else {sink: set()}
                    return holder, buffer, edge.views[len(done) :]
        raise AssertionError("a value's home holds it whole")

    def _transfer(self, edge: Edge, sink: Program, buffer: Buffer, sparse: bool = False) -> None:
        flow, (source, sent, views) = f"flow{self.flows}", self._sender(edge, sink)
        self.flows += 1
        send = Send(sent.name, sparse=sparse, flow=flow)
        if source is not sink:
            source.steps.append(send)
        own = send if source is sink else None
        sink.steps.append(Recv(buffer.name, views=views, own=own, sparse=sparse, flow=flow))
        self.pairs.add((source, sink))

    def kernels(self, saves_colors: bool) -> list[Kernel]:
        def stage(step: Instruction) -> int:
            return (
                2 if isinstance(step, Send) else int(not isinstance(step, Recv) or bool(step.own))
            )

        def order(step: Instruction) -> tuple[int, int]:
            return stage(step), ends.get(getattr(step, "flow", ""), (0, 0))[stage(step) // 2]

        for program in self.programs.values():
            rotate_first_weights(program, self.host, self.target)
            add_overlays(program, self.host, self.execution, self.target, len(self.programs) == 1)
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
        kernels = with_tables([p.kernel.with_contents(p.buffers, p.steps) for p in programs])
        partners = Counter(program for pair in self.pairs for program in pair)
        if saves_colors:
            return kernels
        return [
            with_algorithms(k, self.target, partners[p], len(self.programs) == 1)
            for k, p in zip(kernels, programs)
        ]
