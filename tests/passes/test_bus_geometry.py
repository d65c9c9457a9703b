"""Traces random buses, to see that each lane joins its own bands and no others."""

import itertools

import numpy as np

from passes.routing.geometry import Area, bus_routes
from wafer_model.network import Network
from wafer_model.target import Target

TARGET = Target(width=24, height=24)


def random_bands(rng, axis, lanes):
    start = rng.integers(0, 12)
    cuts = start + np.sort(rng.permutation(13)[: lanes + 1])
    low = int(rng.integers(0, 20))
    high = low + int(rng.integers(0, 4))
    bands = [Area(low, high, int(a), int(b) - 1) for a, b in itertools.pairwise(cuts)]
    return [band.flipped if axis == "x" else band for band in bands]


def members(band):
    return set(itertools.product(range(band.x0, band.x1 + 1), range(band.y0, band.y1 + 1)))


def test_lanes_stay_apart_wherever_the_ends_lie():
    rng, traced = np.random.default_rng(0), 0
    for axes in list(itertools.product("xy", repeat=2)) * 60:
        lanes = int(rng.integers(1, 7))
        sources, sinks = (random_bands(rng, axis, lanes) for axis in axes)
        if (rows := bus_routes(sources, axes[0], sinks, axes[1], TARGET)) is None:
            continue
        network, found = Network(np.array(rows), TARGET), {}
        for side, ends in enumerate((network.senders, network.receivers)):
            for x, y, lane in zip(ends.x, ends.y, network.lane[ends.node]):
                found.setdefault(lane, (set(), set()))[side].add((x, y))
        assert len(found) == lanes
        assert all((members(a), members(b)) in found.values() for a, b in zip(sources, sinks))
        traced += 1
    assert traced > 200
