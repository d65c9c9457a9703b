"""Negotiated congestion: routes may clash at first, at a price that rises until none does."""

from collections.abc import Iterable, Sequence

import numpy as np

from passes.routing.demands import Demand, partner_counts
from passes.routing.geometry import Area, Ends
from passes.routing.quotas import Pair
from passes.routing.router import Net, OutOfColors, Router, Routing
from passes.sizing.remedies import can_grow
from wafer_model.program.kernel import Kernel
from wafer_model.program.layout import AXES
from wafer_model.target import Target

# The price of a clash and its growth in a round. Where steps overlap, one slow transfer holds up
# all, so a large tensor is readier to take a color by force.
_FIRST_PRICE, _FIRST_PRICE_OVERLAPPING, _GROWTH = 3.0, 0.3, 1.4
_NEVER = 1e6
_MOST_ROUNDS, _LINK_ROUNDS = 30, 3
# Once in this many rounds, every route at a crowded router is laid again.
_PATIENCE = 4
# If this many clashes, and this share of the first, outlast these rounds, placing again is quicker.
_MANY_CLASHES, _STUCK, _TRIAL_ROUNDS = 100, 0.8, 2
# Settling and polishing may each take this much work, or this many times the first round's.
_LEAST_WORK, _WORK_FACTOR = 30_000_000, 6


class _Negotiation:
    def __init__(self, router: Router) -> None:
        self.router, self.budget, self._first_round = router, 0, 0
        self.clashes: list[Net] = []

    def _extend_budget(self) -> None:
        self.budget = self.router.work + max(_LEAST_WORK, _WORK_FACTOR * self._first_round)

    def _largest_first(self, demands: Iterable[int]) -> list[int]:
        """Streams come before all else, since the host's buses have no stand-ins."""

        def rank(index: int) -> tuple[bool, int, int]:
            demand = self.router.demands[index]
            return (
                not (demand.with_host and (demand.streams or demand.in_turn)),
                -demand.sent.spec.size * demand.times,
                index,
            )

        return sorted(demands, key=rank)

    def _lay(self, demands: Iterable[int]) -> None:
        for index in self._largest_first(demands):
            self.router.route(index)

    def _again(self, nets: Iterable[Net]) -> None:
        users = sorted({user for net in nets for user in self.router.movable(net)})
        for index in users:
            self.router.rip_up(index)
        self._lay(users)

    def _is_legal(self) -> bool:
        self.clashes = [net for net in self.router.all_nets() if self.router.clashes(net)]
        return not self.clashes

    def _crowded(self) -> np.ndarray:
        """True at the routers where routes clash."""
        marked = np.zeros(self.router.colors.history.shape, bool)
        for net in self.clashes:
            self.router.colors.mark_clashes(net.footprint, net.color, marked)
        return marked

    def _passing(self, crowded: np.ndarray) -> list[Net]:
        return [net for net in self.router.all_nets() if net.footprint.touches(crowded)]

    def _ration(self) -> None:
        """Kernels at the ends of clashing buses give up a color, and share out the rest anew."""
        router = self.router
        names = [name for net in self.clashes for name in net.pair if name in router.quotas.spare]
        for name in dict.fromkeys(names):
            router.quotas.spare[name] = min(router.quotas.spare[name], 0) - 1
        self._again(net for name in names for net in router.nets_at(name))

    def settle(self, first_price: float) -> bool:
        """Whether every router ends with enough colors."""
        router = self.router
        router.present_cost = first_price
        self._lay(range(len(router.demands)))
        self._first_round = router.work
        self._extend_budget()
        counts = []
        for number in range(_MOST_ROUNDS):
            if self._is_legal() or router.work > self.budget:
                return not self.clashes
            counts.append(len(self.clashes))
            if number >= _TRIAL_ROUNDS and counts[-1] > max(_MANY_CLASHES, _STUCK * counts[0]):
                return False
            router.present_cost *= _GROWTH
            crowded = self._crowded()
            router.colors.history += crowded
            for net in self.clashes:
                router.tried[net.key, net.path][net.color] += 1
            if number % _PATIENCE == _PATIENCE - 1:
                if number > _PATIENCE:
                    self._ration()
                # A route that does not clash itself may still hold the color that others lack.
                for net in self._passing(crowded):
                    self._again([net])
                continue
            for net in self.clashes:
                if router.movable(net) and router.clashes(net):
                    self._again([net])
        return self._is_legal()

    def settle_in_turn(self) -> bool:
        """With no color taken by force. A lone kernel has colors for about four buses: a wide
        and a plain one in, one out, and one to itself for what its lines cannot carry."""
        router = self.router
        router.present_cost, router.only_across = _NEVER, min(AXES, key=router.shared_cycles)
        router.quotas.spare = dict.fromkeys(router.quotas.spare, router.target.colors)
        self._lay(range(len(router.demands)))
        self._first_round = router.work
        return self._is_legal()

    def polished(self) -> Routing:
        """Transfers choose again, now that all traffic is known and spare colors need no keeping.

        Further rounds move those on full links. A round that ends in a clash is dropped.
        """
        router, best = self.router, self.router.result()
        router.present_cost = _NEVER
        router.end_negotiation()
        self._extend_budget()
        demands = [i for i in range(len(router.demands)) if router.links or router.is_slowed(i)]
        for _ in range(_LINK_ROUNDS if demands else 0):
            for index in self._largest_first(demands):
                if router.work <= self.budget:
                    router.rip_up(index)
                    router.route(index)
            if not self._is_legal():
                break
            best = router.result()
            if not (demands := self._on_full_links()):
                break
        return best

    def _on_full_links(self) -> set[int]:
        if (links := self.router.links) is None:
            return set()
        full = {net: links.overloaded(net.footprint) for net in self.router.all_nets()}
        links.remember(np.concatenate(list(full.values())))
        return {user for net in full if len(full[net]) for user in self.router.movable(net)}

    def failure(self) -> OutOfColors:
        """Names one clash for the user, and the kernels whose buses meet at any for the placer."""
        target, crowded, net = self.router.target, self._crowded(), self.clashes[0]
        first = np.zeros_like(crowded)
        self.router.colors.mark_clashes(net.footprint, net.color, first)
        (y, x), (source, sink) = np.argwhere(first)[0], net.pair
        place = f"kernel {sink!r}" if source == sink else f"the flow from {source!r} to {sink!r}"
        pairs = [net.pair for net in self._passing(crowded) if isinstance(net.key, Ends)]
        return _out_of_colors(place, x - 1, y - 1, target, pairs)


def _out_of_colors(place: str, x: int, y: int, target: Target, pairs: list[Pair]) -> OutOfColors:
    return OutOfColors(
        f"{place} cannot be routed: the router at ({x}, {y}) needs more than its {target.colors} "
        f"colors. Use a target with more colors{' or more PEs' * can_grow(target)}.",
        list(dict.fromkeys(pairs)),
    )


def _check_degrees(router: Router, kernels: Sequence[Kernel]) -> None:
    """A kernel's first PE is on a bus for every partner, whatever the routes."""
    partners = partner_counts(router.demands)
    over = {
        k.name: k
        for k in kernels
        if not k.on_host
        and partners[k.name] + router.colors.in_use(Area(k.x, k.x, k.y, k.y)).bit_count()
        > router.target.colors
    }
    for k in over.values():
        crowded = [demand.pair for demand in router.demands if over.keys() & demand.pair]
        raise _out_of_colors(f"kernel {k.name!r}", k.x, k.y, router.target, crowded)


def route_all(
    kernels: Sequence[Kernel], demands: Sequence[Demand], target: Target, overlap: bool
) -> Routing:
    """Where steps `overlap`, transfers that share a link slow each other."""
    first = _Negotiation(Router(kernels, demands, target, overlap))
    _check_degrees(first.router, kernels)
    alone = sum(not kernel.on_host for kernel in kernels) == 1
    if any(demand.in_turn for demand in demands):
        if first.settle_in_turn():
            return first.polished()
        first = _Negotiation(Router(kernels, demands, target, overlap))
    if first.settle(_FIRST_PRICE_OVERLAPPING if overlap else _FIRST_PRICE):
        return first.polished()
    if alone:
        # With one bus in, one out and one to itself, it takes at most seven pairs of colors.
        last = _Negotiation(Router(kernels, demands, target, overlap))
        last.router.quotas.spare = dict.fromkeys(last.router.quotas.spare, -target.colors)
        if last.settle(_NEVER):
            return last.polished()
    raise first.failure()
