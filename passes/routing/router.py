"""Chooses a bus and colors for every transfer and collective. No IR appears here."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from passes.allocate import spare_bytes
from passes.routing.colors import Colors
from passes.routing.geometry import bus_routes, collective_routes
from passes.routing.options import Demand, Option, area_of, options_for
from wafer_model.errors import Error
from wafer_model.layout import Axis
from wafer_model.network import Route
from wafer_model.program import Collective, Kernel, word_aligned
from wafer_model.target import Target

# Colors are scarce: a new bus has to save this many cycles, and this share, over one in place.
_NEW_BUS_CYCLES, _NEW_BUS_SHARE = 16, 0.1


class OutOfColors(Error):
    """Some router would need more colors than it has."""


class Bus(NamedTuple):
    """Senders use `color`, and receivers color ^ 1."""

    name: str
    color: int


class Choice(NamedTuple):
    option: Option
    bus: Bus


class Router:
    def __init__(self, kernels: Sequence[Kernel], target: Target, most_buses: int | None) -> None:
        """Two kernels get a plain bus each way, and up to `most_buses` fitted to tensors."""
        self.target, self.most_buses = target, most_buses
        self.routes: dict[str, list[Route]] = {}
        self.collectives: dict[tuple[str, str, Axis], int] = {}
        self._colors = Colors(target)
        self._buses: dict[tuple, Bus] = {}
        self._fitted: Counter[tuple[str, str]] = Counter()
        self._spare = {k.name: spare_bytes(k, target) for k in kernels if not k.on_host}
        for kernel in kernels:
            for step in kernel.program:
                if isinstance(step, Collective) and not self._collective(
                    kernel, step.mnemonic, step.axis
                ):
                    raise self._failure(f"kernel {kernel.name!r}")

    def _failure(self, place: str) -> OutOfColors:
        return OutOfColors(
            f"{place} cannot be routed: routers on its way have used all {self.target.colors} "
            "colors. Use a target with more colors or more PEs."
        )

    def _collective(self, kernel: Kernel, kind: str, axis: Axis) -> bool:
        key = (kernel.name, kind, axis)
        if key not in self.collectives:
            claimed = self._colors.claim(collective_routes(kind, area_of(kernel), axis))
            if claimed is None:
                return False
            self.collectives[key], self.routes[f"{kernel.name}: {kind} {axis}"] = claimed
        return True

    def _key(self, demand: Demand, option: Option) -> tuple:
        return (
            demand.source.name,
            demand.sink.name,
            option.sources,
            option.sinks,
            option.plan.source_axis,
        )

    def _open(self, demand: Demand, option: Option) -> Bus | None:
        plan, key = option.plan, self._key(demand, option)
        if plan.shares and not self._collective(demand.sink, "spread", plan.sink_axis):
            return None
        if key not in self._buses:
            rows = bus_routes(
                option.sources, plan.source_axis, option.sinks, plan.sink_axis, self.target
            )
            if rows is None or (claimed := self._colors.claim(rows)) is None:
                return None
            self._buses[key] = Bus(f"bus{len(self._buses)}", claimed[0])
            self.routes[self._buses[key].name] = claimed[1]
            self._fitted[key[:2]] += 1
        return self._buses[key]

    def route(self, demand: Demand) -> Choice:
        def exists(option: Option) -> bool:
            return self._key(demand, option) in self._buses

        def price(option: Option) -> float:
            cycles = option.cycles
            return cycles if exists(option) else cycles * (1 + _NEW_BUS_SHARE) + _NEW_BUS_CYCLES

        used = self._fitted[demand.source.name, demand.sink.name]
        may_open = self.most_buses is None or used < self.most_buses
        room = self._spare.get(demand.sink.name, 0)
        fitted = [
            option
            for option in options_for(demand, self.target, plain=False)
            if (may_open or exists(option))
            and (
                not option.plan.shares
                or word_aligned(option.plan.shares, demand.sent.dtype) <= room
            )
        ]
        plain = options_for(demand, self.target, plain=True)
        ready = [option for option in plain if exists(option)]
        for option in sorted(fitted + ready, key=price) + plain:
            if bus := self._open(demand, option):
                return Choice(option, bus)
        raise self._failure(f"the flow from {demand.source.name!r} to {demand.sink.name!r}")


def route_all(
    kernels: Sequence[Kernel], demands: Sequence[Demand], target: Target
) -> tuple[Router, list[Choice]]:
    """The largest tensors choose first. If colors run out, kernels make do with fewer buses."""
    order = sorted(range(len(demands)), key=lambda index: -demands[index].sent.spec.size)

    def attempt(most_buses: int | None) -> tuple[Router, list[Choice]]:
        router = Router(kernels, target, most_buses)
        choices = {index: router.route(demands[index]) for index in order}
        return router, [choices[index] for index in range(len(demands))]

    for most_buses in (None, 1):
        try:
            return attempt(most_buses)
        except OutOfColors:
            continue
    return attempt(0)
