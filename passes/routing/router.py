"""Lays one transfer at a time on its cheapest bus, and takes it up again. No IR appears here."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from passes.lowering.allocate import free_bytes, spare_bytes
from passes.routing.buses import borrowed, options_for
from passes.routing.colors import Colors
from passes.routing.demands import Demand, Option, area_of, partner_counts
from passes.routing.drawings import Drawings
from passes.routing.footprint import Footprint, hull
from passes.routing.geometry import Area, Ends, Path, pattern_routes
from passes.routing.links import Links
from passes.routing.plans import Plan
from passes.routing.quotas import SECOND_LEG_COLORS, Pair, Quotas
from wafer_model import costs
from wafer_model.errors import Error
from wafer_model.loader.network import Route
from wafer_model.program.collectives import Pattern, patterns
from wafer_model.program.instructions import Exchange, Recv
from wafer_model.program.kernel import Kernel, word_aligned
from wafer_model.program.layout import Axis, across
from wafer_model.target import Target

CollectiveKey = tuple[str, Pattern, Axis]

# Colors are scarce: a new bus has to save this many cycles, and this share, over one in place.
_NEW_BUS_CYCLES, _NEW_BUS_SHARE = 16, 0.1
# A path that loses less than this share to other traffic and to its length is good enough.
_GOOD_ENOUGH = 0.03
# A wide bus is slow to draw, and tries fewer paths.
_MOST_LANES_TRIED = 100
# The cycles that a lane is charged for each link beyond its Manhattan bound.
_EXCESS_PRICE = 2
# The share of the price of a clash that a router charges for each round in which it had one.
_HISTORY_SHARE, _MOST_HISTORY = 0.02, 5
# Added to the cycles of a plain bus, so that not even a scalar clashes to save a few hops.
_LEAST_STAKE = 4000
_PRICING_WORK = 10_000
# The share of the free memory that can be expected in one piece.
_UNBROKEN = 0.7
# Of two flows that both hide behind work, the shorter is still worth this much.
_AWAITED_SHARE = 0.1
# The user of a kernel's own collectives, which are never taken up.
_PROGRAM = -1


class OutOfColors(Error):
    """Some router would need more colors than it has, for the buses between `crowded` kernels."""

    def __init__(self, message: str, crowded: Sequence[Pair] = ()) -> None:
        super().__init__(message)
        self.crowded = tuple(crowded)


class Bus(NamedTuple):
    """Senders use `color`, and receivers color ^ 1."""

    name: str
    color: int


class Choice(NamedTuple):
    option: Option
    bus: Bus


class Routing(NamedTuple):
    """A choice for each demand, the color of each collective, and the router tables by name."""

    choices: list[Choice]
    collectives: dict[CollectiveKey, int]
    routes: dict[str, list[Route]]


@dataclass(eq=False)
class Net:
    """A bus or a collective on its colors. `users` holds the cycles that each demand takes."""

    pair: Pair
    key: Ends | CollectiveKey
    path: Path | None
    footprint: Footprint
    color: int
    users: dict[int, int] = field(default_factory=dict)


class _Offer(NamedTuple):
    price: float
    nets: tuple[Net, ...]


_NO_OFFER = _Offer(math.inf, ())


class Router:
    """A clash costs a transfer `present_cost` times what a plain bus would. So at first it takes
    a color by force only if it would lose much without. `tried` counts a net's clashes on each."""

    def __init__(
        self, kernels: Sequence[Kernel], demands: Sequence[Demand], target: Target, overlap: bool
    ) -> None:
        self.target, self.demands, self.present_cost = target, demands, 0.0
        # If set, only buses that many share are laid, and a kernel's own starts from these lines.
        self.only_across: Axis | None = None
        self.tried: dict[tuple[object, ...], Counter[int]] = defaultdict(Counter)
        self.colors, self._drawings = Colors(target), Drawings(target)
        self.nets: dict[Pair, dict[Ends | CollectiveKey, Net]] = defaultdict(dict)
        self._laid: dict[int, tuple[Option, tuple[Net, ...]]] = {}
        self._at: dict[str, dict[Net, None]] = defaultdict(dict)
        self._collectives: dict[CollectiveKey, Footprint] = {}
        self._priced, self._clash_price = 0, 1.0
        placed = [kernel for kernel in kernels if not kernel.on_host]
        self._areas = list(map(area_of, placed))
        streams = any(demand.recv.sparse or demand.recv.code for demand in demands)
        self._local = {} if streams else {k.name: costs.local_cycles(target, k) for k in placed}
        self._room = {
            flow: size for kernel in placed for flow, size in _room_for_shares(kernel, target)
        }
        self._fitted = [self._roomy(d, options_for(d, target, plain=False)) for d in demands]
        self._plain = [options_for(demand, target, plain=True) for demand in demands]
        # Transfers that share a kernel take turns, and so do those of steps that cannot overlap.
        self.links = Links(target, self._period(placed)) if overlap and len(placed) > 1 else None
        for kernel in placed:
            for (pattern, axis), cycles in _collective_loads(kernel, target).items():
                self._join(self._collective(kernel, pattern, axis).nets[0], _PROGRAM, cycles)
        self._keep_second_legs()
        taken = {k.name: self.colors.in_use(area_of(k)).bit_count() for k in placed}
        free = {name: target.colors - colors for name, colors in taken.items()}
        self.quotas = Quotas([demand.pair for demand in demands], free)

    def _keep_second_legs(self) -> None:
        """Those that save most get their colors before any bus can take them."""
        saved: Counter[CollectiveKey] = Counter()
        sinks = {demand.sink.name: demand.sink for demand in self.demands}
        for demand, options in zip(self.demands, self._fitted):
            best = min(options, key=lambda option: option.cycles, default=None)
            if best and best.plan.shares:
                others = (
                    o
                    for o in options
                    if not o.plan.shares or o.plan.sink_axis != best.plan.sink_axis
                )
                gain = min(option.cycles for option in others) - best.cycles
                saved[demand.sink.name, *second_leg(demand.sink, best.plan)] += gain * (
                    gain > best.cycles
                )
        partners = partner_counts(self.demands)
        for (name, pattern, axis), gain in saved.most_common():
            taken = self.colors.in_use(area_of(sinks[name])).bit_count()
            if (
                gain > _LEAST_STAKE
                and taken + partners[name] + 2 * SECOND_LEG_COLORS <= self.target.colors
            ):
                self._join(self._collective(sinks[name], pattern, axis).nets[0], _PROGRAM, 0)

    @property
    def work(self) -> int:
        return self._priced + self._drawings.work

    def all_nets(self) -> list[Net]:
        return [net for nets in self.nets.values() for net in nets.values()]

    def _roomy(self, demand: Demand, options: Sequence[Option | None]) -> list[Option]:
        room = self._room.get(demand.recv.flow, 0)
        return [o for o in options if o and word_aligned(o.plan.shares, demand.sent.dtype) <= room]

    def _period(self, kernels: Sequence[Kernel]) -> float:
        """The busiest kernel's cycles, if every transfer gets its fastest bus to itself."""
        busy = {kernel.name: costs.local_cycles(self.target, kernel) for kernel in kernels}
        for demand, options in zip(self.demands, self._fitted):
            for name in busy.keys() & demand.pair:
                busy[name] += min(option.cycles for option in options)
        return max(*busy.values(), 1)

    def _join(self, net: Net, user: int, cycles: int) -> None:
        if not net.users:
            self.colors.claim(net.footprint, net.color)
            self.nets[net.pair][net.key] = net
            if user != _PROGRAM and not isinstance(net.key, Ends):
                self.quotas.spare[net.pair[1]] -= SECOND_LEG_COLORS
            for name in net.pair:
                self._at[name][net] = None
        net.users[user] = cycles
        if self.links:
            self.links.add(net.footprint, cycles)

    def rip_up(self, index: int) -> None:
        for net in self._laid.pop(index)[1]:
            cycles = net.users.pop(index)
            if self.links:
                self.links.add(net.footprint, -cycles)
            if not net.users:
                self.colors.release(net.footprint, net.color)
                del self.nets[net.pair][net.key]
                for name in set(net.pair):
                    del self._at[name][net]
                if not isinstance(net.key, Ends):
                    self.quotas.spare[net.pair[1]] += SECOND_LEG_COLORS
        self._count(index, -1)

    def _buses(self, pair: Pair) -> dict[Ends, Net]:
        return {key: net for key, net in self.nets[pair].items() if isinstance(key, Ends)}

    def _carries_all(self, index: int, ends: Ends) -> bool:
        """Whether any tensor of the pair could ride on a bus: a plain one, or with a second leg one
        on which every PE can send."""
        demand = self.demands[index]
        everyone = not demand.with_host or (demand.streams and demand.sink.on_host)
        everyone = everyone and hull(ends.sources) == area_of(demand.source)
        return everyone or ends in [option.ends for option in self._plain[index]]

    def _count(self, index: int, laid: int) -> None:
        pair = self.demands[index].pair
        self.quotas.update(
            pair, [self._carries_all(index, ends) for ends in self._buses(pair)], laid
        )

    def nets_at(self, kernel: str) -> list[Net]:
        return list(self._at[kernel])

    def _weigh_own(self, demand: Demand, sign: int) -> None:
        """Takes off the links, or puts back, the traffic that cannot meet this transfer. Receives
        and collectives take turns, but what a kernel sends leaves while it goes on."""
        if self.links:
            kernels = [kernel for kernel in (demand.source, demand.sink) if not kernel.on_host]
            for net in dict.fromkeys(net for k in kernels for net in self._at[k.name]):
                if net.pair[1] == demand.sink.name or not self.movable(net):
                    self.links.add(net.footprint, sign * sum(net.users.values()))
                    self._priced += net.footprint.size

    def _colored(
        self, pair: Pair, key: Ends | CollectiveKey, path: Path | None, footprint: Footprint
    ) -> _Offer:
        """A new net on the first free color, or else on the one with the cheapest clash."""
        self._priced += _PRICING_WORK + footprint.work
        color, clash = self.colors.cheapest(footprint, self.tried.get((key, path), {}))
        return _Offer(self._clash_price * clash, (Net(pair, key, path, footprint, color),))

    def _history_price(self, rounds: int) -> float:
        return self._clash_price * _HISTORY_SHARE * min(rounds, _MOST_HISTORY)

    def _collective(self, kernel: Kernel, pattern: Pattern, axis: Axis) -> _Offer:
        pair, area = (kernel.name, kernel.name), area_of(kernel)
        key: CollectiveKey = (kernel.name, pattern, axis)
        if net := self.nets[pair].get(key):
            return _Offer(0, (net,))
        if key not in self._collectives:
            routes = pattern_routes(pattern, area, axis, self._has_margin(area, axis))
            self._collectives[key] = Footprint([routes], None, self.target)
        price, nets = self._colored(pair, key, None, self._collectives[key])
        return _Offer(price + self._history_price(self.colors.worst_history(area)), nets)

    def _has_margin(self, area: Area, axis: Axis) -> bool:
        x, y = area.x0 - 1, area.y0 - 1
        line = area._replace(x0=x, x1=x) if axis == "x" else area._replace(y0=y, y1=y)
        possible = costs.wants_margins(self.target) and min(line) >= 0
        return possible and all(map(line.gap, self._areas))

    def _travel(self, footprint: Footprint, option: Option) -> float:
        """The cycles lost to a longer way than need be, and to other traffic."""
        cycles = option.plan.cycles - option.plan.second_leg_cycles
        delay = self.links.delay(footprint, cycles) if self.links else 0
        self._priced += footprint.size if self.links else 0
        return _EXCESS_PRICE * footprint.excess + delay

    def _new_bus(self, pair: Pair, option: Option, limit: float) -> _Offer:
        """The cheapest path, if one costs less than `limit`."""
        ends, best = option.ends, _NO_OFFER
        history = max(self.colors.worst_history(hull(side)) for side in (ends.sources, ends.sinks))
        base = self._history_price(history)
        floor = base + (0 if self.colors.ends_are_free(ends) else self._clash_price)
        drawings = self._drawings.of(ends) if floor < limit else ()
        for number, (path, footprint) in enumerate(drawings):
            price, nets = self._colored(pair, ends, path, footprint)
            price += base + self._travel(footprint, option)
            if self.tried:
                price += self._history_price(self.colors.history_on_the_way(footprint))
            if price < best.price:
                best = _Offer(price, nets)
            if number == 0:
                floor += _EXCESS_PRICE * footprint.excess
            enough = floor + _GOOD_ENOUGH * option.cycles
            if min(best.price, limit) <= enough or number * len(ends.sources) > _MOST_LANES_TRIED:
                break
        return best

    def _blocking(self, demand: Demand, option: Option) -> float:
        """An input that takes one leg can be fetched while the step before is worked on."""
        if not (demand.source.on_host and self._local and not option.plan.shares):
            return option.cycles
        moves = option.plan.cycles / self.target.io_cycles_per_word
        return max(
            moves + _AWAITED_SHARE * option.cycles, option.cycles - self._local[demand.sink.name]
        )

    def _sharing(self, index: int, axis: Axis) -> list[Option]:
        with_host = self.demands[index].with_host
        return [
            option
            for option in self._fitted[index]
            if option.on_lines or (option.wide and (with_host or option.plan.source_axis == axis))
        ]

    def shared_cycles(self, axis: Axis) -> int:
        """Of all transfers in a step, if `only_across` is this."""
        return sum(
            demand.times * min(x.cycles for x in (*self._sharing(index, axis), *self._plain[index]))
            for index, demand in enumerate(self.demands)
        )

    def _candidates(self, index: int) -> Iterator[tuple[float, Option]]:
        """Each option that is allowed, with the least that it can cost."""
        demand, plain = self.demands[index], self._plain[index]
        buses, plain_ends = self._buses(demand.pair), [option.ends for option in plain]
        lenders = [self._laid[next(iter(net.users))][0] for net in buses.values()]
        shared = self._roomy(demand, [borrowed(demand, lender, self.target) for lender in lenders])
        fitted = [x for x in self._fitted[index] if x.on_lines or x.ends not in plain_ends]
        if self.only_across:
            fitted, shared = self._sharing(index, self.only_across), []
            plain = plain * (demand.source.on_host or not any(x.wide for x in fitted))
        for option in (*plain, *fitted, *shared):
            sink, cycles = demand.sink.name, self._blocking(demand, option)
            laid = option.on_lines or option.ends in buses
            new_buses = [] if laid else [self._carries_all(index, option.ends)]
            keys = ((sink, *leg) for leg in _legs_on_lines(demand.sink, option))
            new_legs = sum(key not in self.nets[sink, sink] for key in keys)
            if self.quotas.allow(demand.pair, new_buses, new_legs):
                new = new_buses or (option.on_lines and new_legs)
                yield cycles * (1 + _NEW_BUS_SHARE) + _NEW_BUS_CYCLES if new else cycles, option

    def route(self, index: int) -> None:
        demand, best, chosen = self.demands[index], _NO_OFFER, None
        self._clash_price = self.present_cost * (self._plain[index][0].cycles + _LEAST_STAKE)
        self._weigh_own(demand, -1)
        allowed = list(self._candidates(index)) or [(o.cycles, o) for o in self._plain[index]]
        for price, option in sorted(allowed, key=lambda entry: entry[0]):
            if price >= best.price:
                break
            leg = _Offer(0, ())
            if option.plan.shares:
                leg = self._collective(demand.sink, *second_leg(demand.sink, option.plan))
            price += leg.price
            # The first leg has to keep off the colors that a new second one will have.
            unrouted = [net for net in leg.nets if not net.users]
            for net in unrouted:
                self.colors.claim(net.footprint, net.color)
            if option.on_lines:
                bus = self._collective(demand.sink, *_legs_on_lines(demand.sink, option)[0])
            elif net := self.nets[demand.pair].get(option.ends):
                bus = _Offer(self._travel(net.footprint, option), (net,))
            else:
                bus = self._new_bus(demand.pair, option, best.price - price)
            for net in unrouted:
                self.colors.release(net.footprint, net.color)
            if price + bus.price < best.price:
                best, chosen = _Offer(price + bus.price, bus.nets + leg.nets), option
        self._weigh_own(demand, 1)
        if chosen is None:
            raise Error(
                f"the flow from {demand.source.name!r} to {demand.sink.name!r} cannot be routed: "
                "unusable regions cut it off. Place both where an I/O channel can reach them."
            )
        self._laid[index] = chosen, best.nets
        legs = (chosen.plan.cycles - chosen.plan.second_leg_cycles, chosen.plan.second_leg_cycles)
        for net, cycles in zip(best.nets, legs):
            self._join(net, index, cycles)
        self._count(index, 1)

    def end_negotiation(self) -> None:
        self.only_across = None
        self.quotas.spare = dict.fromkeys(self.quotas.spare, self.target.colors)
        if self.tried:
            self.tried.clear()
            self.colors.history[:] = 0

    def is_slowed(self, index: int) -> bool:
        """Whether a bus of its own would be faster by more than it costs."""
        fastest = min(option.cycles for option in self._fitted[index])
        return self._laid[index][0].cycles > fastest * (1 + _NEW_BUS_SHARE) + _NEW_BUS_CYCLES

    def movable(self, net: Net) -> list[int]:
        return [user for user in net.users if user != _PROGRAM]

    def clashes(self, net: Net) -> bool:
        self._priced += net.footprint.work
        return self.colors.clashes(net.footprint, net.color)

    def result(self) -> Routing:
        routing, buses = Routing([], {}, {}), {}
        for net in self.all_nets():
            if not isinstance(net.key, Ends):
                kernel, (kind, span), axis = net.key
                routing.collectives[net.key] = net.color
                routing.routes[f"{kernel}: {kind} {span} {axis}"] = net.footprint.routes(net.color)
        for index in range(len(self.demands)):
            option, (net, *_) = self._laid[index]
            if net not in buses:
                buses[net] = Bus(f"bus{len(buses)}", net.color)
                if not option.on_lines:
                    routing.routes[buses[net].name] = net.footprint.routes(net.color)
            routing.choices.append(Choice(option, buses[net]))
        return routing


def _room_for_shares(kernel: Kernel, target: Target) -> Iterator[tuple[str, float]]:
    spare, free = max(spare_bytes(kernel, target), 0), free_bytes(kernel, target)
    for index, step in enumerate(kernel.program):
        if isinstance(step, Recv):
            yield step.flow, max(spare, _UNBROKEN * free[index])


def second_leg(sink: Kernel, plan: Plan) -> tuple[Pattern, Axis]:
    return Pattern("merge", sink.grid.length(plan.sink_axis)), plan.sink_axis


def _legs_on_lines(sink: Kernel, option: Option) -> list[tuple[Pattern, Axis]]:
    axis = option.plan.sink_axis
    legs: dict[Axis, object] = {across(axis): option.on_lines, axis: option.plan.shares}
    axes = filter(legs.get, legs)
    return [(Pattern("merge", sink.grid.length(axis)), axis) for axis in axes]


def _collective_loads(kernel: Kernel, target: Target) -> Counter[tuple[Pattern, Axis]]:
    """The words that a step puts on each set of routes along a kernel's lines."""
    loads: Counter[tuple[Pattern, Axis]] = Counter()
    for step in kernel.program:
        if isinstance(step, Exchange):
            turns = max(kernel.by_name[name].turns for name in (step.source, step.buffer)) or 1
            words = round(costs.collective_cost(target, kernel, step).words + 1) * turns
            loads.update({(pattern, step.axis): words for pattern in patterns(step)})
    return loads
