"""What is legal after each stage: every op's own rules, and what the next stage relies on."""

import dataclasses
import itertools
from collections.abc import Callable

import networkx as nx
from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from dialects.fabric import RectangleOp, RoutesOp, TargetOp, target_of
from dialects.kernel import GroupOp, group_ops
from dialects.pe import BufferOp, ProgramOp, read_kernels, write_kernels
from dialects.text import verify
from passes.analysis.graph import read_graph
from passes.lowering.lower import checked_tiling
from wafer_model import isa
from wafer_model.errors import Error, Fault
from wafer_model.loader.checks.space import check_rectangles
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.wiring import InstructionKey
from wafer_model.program.instructions import Recv, Send
from wafer_model.program.kernel import Kernel, word_aligned
from wafer_model.target import Target

# `codegen.emit.emit_phase`, which passes may not import.
Emit = Callable[[ModuleOp], LoadedPhase]
MODEL, MATCHED, PLACED, LOWERED, ROUTED, ALLOCATED = range(6)
_REACHED_BY = {
    "match": MATCHED,
    "place": PLACED,
    "lower": LOWERED,
    "route": ROUTED,
    "balance": ROUTED,
    "allocate": ALLOCATED,
}
_SHOWN_BY = {GroupOp: MATCHED, RectangleOp: PLACED, ProgramOp: LOWERED, RoutesOp: ROUTED}


def level_of(module: ModuleOp, stage_name: str = "") -> int:
    """How far the IR has come, or should have come after that stage."""
    levels = [_SHOWN_BY.get(type(op), MODEL) for op in module.ops]
    levels += [ALLOCATED for op in module.walk() if isinstance(op, BufferOp) and op.record.address]
    return max([_REACHED_BY.get(stage_name, MODEL), *levels])


def _check_sites(module: ModuleOp, placed: bool) -> None:
    for node in read_graph(module):
        place = f"{node.op.name} from {node.op.layer!r}"
        if node.needs_site and not node.site:
            raise Fault(f"{place} is in no group")
        if node.site and placed:
            try:
                checked_tiling(node)
            except Error as error:
                raise Fault(f"{place} {error}") from None


def _check_placement(module: ModuleOp) -> None:
    rectangles = [op.record for op in module.ops if isinstance(op, RectangleOp)]
    check_rectangles([Kernel(**dataclasses.asdict(r)) for r in rectangles], target_of(module))
    names = {rectangle.name for rectangle in rectangles}
    for name, group in group_ops(module).items():
        if group.kernel not in names:
            raise Fault(f"group {name!r} is on no rectangle")


def flow_order(
    kernels: list[Kernel],
) -> tuple[list[InstructionKey], dict[InstructionKey, InstructionKey]]:
    """Before routing, flows pair by name. Gives an order to run in, and each receive's send."""
    steps = {(k, i): step for k, each in enumerate(kernels) for i, step in enumerate(each.program)}
    sends = {step.flow: key for key, step in steps.items() if isinstance(step, Send)}
    graph, origins = nx.DiGraph(), {}
    graph.add_nodes_from(steps)
    for (k, index), step in steps.items():
        # The host serves each of its transfers apart from the others.
        if index and not kernels[k].on_host:
            graph.add_edge((k, index - 1), (k, index))
        if isinstance(step, Recv):
            if not step.own and step.flow not in sends:
                raise Fault(f"{kernels[k].place_of(index)}: nobody sends {step.flow!r}")
            if not step.own:
                origins[k, index] = sends.pop(step.flow)
                graph.add_edge(origins[k, index], (k, index))
            origin = origins.get((k, index), (k, index))
            (name,) = steps[origin].reads
            _check_arrival(kernels[k], index, kernels[origin[0]].by_name[name].spec)
    for flow, (k, index) in sends.items():
        raise Fault(f"{kernels[k].place_of(index)}: nobody receives {flow!r}")
    try:
        return list(nx.lexicographical_topological_sort(graph)), origins
    except nx.NetworkXUnfeasible:
        k, index = nx.find_cycle(graph)[0][0]
        raise Fault(f"deadlock: {kernels[k].place_of(index)} waits for itself") from None


def _check_arrival(kernel: Kernel, index: int, sent: isa.TensorSpec) -> None:
    recv = kernel.program[index]
    assert isinstance(recv, Recv)
    for view in recv.views:
        sent = view.infer(sent)
    if sent != (wanted := kernel.by_name[recv.buffer].spec):
        raise Fault(f"{kernel.place_of(index)}: {recv.flow!r} brings {sent}, not {wanted}")


def _load_routed(module: ModuleOp, allocated: bool, emit: Emit) -> LoadedPhase:
    """Loads the IR as a wafer would. Until it has addresses, the wafer has room for anything."""
    module = module.clone()
    if not allocated:
        target, (kernels, weights) = target_of(module), read_kernels(module)
        write_kernels(module, [_spread_out(kernel, target) for kernel in kernels], weights)
        roomy = TargetOp(target.model_copy(update={"sram_bytes": 1 << 60}))
        module.body.block.insert_op_before(roomy, next(iter(module.ops)))
    loaded = emit(module)
    loaded.check_liveness()
    return loaded


def _spread_out(kernel: Kernel, target: Target) -> Kernel:
    sizes = (buffer.bytes_per_pe for buffer in kernel.buffers)
    starts = itertools.accumulate(sizes, initial=word_aligned(kernel.code_bytes(target), "uint8"))
    buffers = (dataclasses.replace(b, address=start) for b, start in zip(kernel.buffers, starts))
    return kernel.with_contents(buffers, kernel.program)


def check_legal(module: ModuleOp, stage_name: str, emit: Emit) -> LoadedPhase | None:
    """Raises an Error that says what is wrong. Routed IR is checked by loading it."""
    verify(module)
    level = level_of(module, stage_name)
    if level in (MATCHED, PLACED):
        _check_sites(module, level == PLACED)
    if level == PLACED:
        _check_placement(module)
    if level >= LOWERED and (left := next((x for x in module.ops if isinstance(x, nn.NnOp)), None)):
        raise Fault(f"{left.name} from {left.layer!r} was not lowered")
    if level == LOWERED:
        flow_order(read_kernels(module)[0])
    return _load_routed(module, level == ALLOCATED, emit) if level >= ROUTED else None
