"""Routing: gives transfers their lanes and colors, and the host its ports."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.fabric import Flow, FlowOp, Routes, RoutesOp, target_of
from dialects.pe import read_kernels, write_kernels
from passes.routing.demands import Demand
from passes.routing.forwarding import with_forwarding
from passes.routing.negotiation import route_all
from passes.routing.router import Choice, Routing, second_leg
from wafer_model.errors import Error
from wafer_model.program.collectives import patterns
from wafer_model.program.instructions import (
    Collective,
    Exchange,
    LineGather,
    Recv,
    Send,
)
from wafer_model.program.kernel import HOST, Buffer, Kernel
from wafer_model.target import Target


@dataclass(frozen=True)
class RoutePass(ModulePass):
    name = "route"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        kernels, weights = read_kernels(op)
        demands = _demands(kernels)
        if not (overlap := _flows_lead_on(kernels, demands)):
            kernels = with_forwarding(kernels, demands, target)
            demands = _demands(kernels)
        routing = route_all(kernels, demands, target, overlap)
        choices = {demand.recv.flow: choice for demand, choice in zip(demands, routing.choices)}
        placed = [_with_colors(k, routing, choices) for k in kernels if not k.on_host]
        write_kernels(op, placed + _ports(placed, demands, choices, target), weights)
        for flow, (option, bus) in choices.items():
            op.body.block.add_op(FlowOp(Flow(flow, bus.name, option.plan.lanes, option.cycles)))
        op.body.block.add_ops(
            [RoutesOp(Routes(n, tuple(rows))) for n, rows in routing.routes.items()]
        )


def _demands(kernels: list[Kernel]) -> list[Demand]:
    sent = {
        send.flow: (kernel, kernel.by_name[send.buffer])
        for kernel in kernels
        for step in kernel.program
        if isinstance(send := step.own if isinstance(step, Recv) else step, Send)
    }
    steps = ((k, step, k.times(i)) for k in kernels for i, step in enumerate(k.program))
    streams = any(getattr(step, "sparse", False) for k in kernels for step in k.program)
    placed = [kernel for kernel in kernels if not kernel.on_host]
    in_turn = len(placed) == 1 and (streams or bool(placed[0].repeats))
    return [
        Demand(*sent[step.flow], kernel, step, streams, times, in_turn)
        for kernel, step, times in steps
        if isinstance(step, Recv)
    ]


def _flows_lead_on(kernels: list[Kernel], demands: list[Demand]) -> bool:
    """Steps can overlap unless a flow leads back to an earlier kernel, as in training."""
    order = {kernel.name: number for number, kernel in enumerate(kernels)}
    return all(order[d.source.name] <= order[d.sink.name] for d in demands if not d.with_host)


def _with_colors(kernel: Kernel, routing: Routing, choices: dict[str, Choice]) -> Kernel:
    def sending(send: Send) -> Send:
        option, bus = choices[send.flow]
        return replace(send, color=bus.color, everyone=option.everyone)

    buffers, program = list(kernel.buffers), []
    for step in kernel.program:
        if isinstance(step, Send):
            step = sending(step)
        elif isinstance(step, Recv):
            (plan, *_), bus = choices[step.flow]
            step = replace(step, color=bus.color ^ 1, own=step.own and sending(step.own))
            if plan.shares:
                color = routing.collectives[kernel.name, *second_leg(kernel, plan)]
                dtype = kernel.by_name[step.buffer].dtype
                buffers.append(Buffer(f"{step.buffer}.shares", (plan.shares,), dtype))
                step = replace(
                    step, spread=LineGather(plan.sink_axis, buffers[-1].name, color, color ^ 1)
                )
        elif isinstance(step, Exchange):
            colors = (
                routing.collectives[kernel.name, pattern, step.axis] ^ pattern.second_color_only
                for pattern in patterns(step)
            )
            step = replace(step, colors=tuple(colors))
        elif isinstance(step, Collective):
            raise Error(
                f"route: kernel {kernel.name!r} has a pe.{step.mnemonic}, which takes "
                "routes written by hand. Use pe.all_reduce."
            )
        program.append(step)
    return kernel.with_contents(buffers, program)


def _ports(
    kernels: list[Kernel], demands: list[Demand], choices: dict[str, Choice], target: Target
) -> list[Kernel]:
    """One host port for each bus, serving its transfers in the order of the kernel at its end."""
    by_flow = {demand.recv.flow: demand for demand in demands}
    ports: dict[str, Kernel] = {}
    for flow in (s.flow for k in kernels for s in k.program if isinstance(s, Send | Recv)):
        demand, (option, bus) = by_flow[flow], choices[flow]
        if demand.source.on_host:
            channels, buffer = option.ends.sources, replace(demand.sent, splits=option.layout)
            step = Send(buffer.name, bus.color, sparse=demand.recv.sparse, flow=flow)
        elif demand.sink.on_host:
            channels, buffer = option.ends.sinks, demand.received
            step = replace(demand.recv, color=bus.color ^ 1)
        else:
            continue
        x, y, span = channels[0].x0, channels[0].y0, channels[-1].x0 - channels[0].x0
        size = (2, len(channels) // 2) if span else (1, len(channels))
        empty = Kernel(
            f"{HOST}:{bus.name}", HOST, x, y, size[0], size[1], target.io_pitch, gap=span or 1
        )
        port = ports.get(bus.name, empty)
        ports[bus.name] = port.with_contents((*port.buffers, buffer), (*port.program, step))
    return list(ports.values())
