"""Traces random buses, to see that each lane joins its own bands and no others."""

import itertools

import numpy as np

from passes.routing.drawings import Drawings
from passes.routing.geometry import Area, Ends
from wafer_model.loader.network import Network
from wafer_model.target import Region, Target

TARGET = Target(width=24, height=24)


def random_bands(rng, axis, lanes):
    start = rng.integers(0, 12)
    cuts = start + np.sort(rng.permutation(13)[: lanes + 1])
    low = int(rng.integers(0, 20))
    high = low + int(rng.integers(0, 4))
    bands = [Area(low, high, int(a), int(b) - 1) for a, b in itertools.pairwise(cuts)]
    return tuple(band.flipped if axis == "x" else band for band in bands)


def random_ends(rng, count):
    for first, second in list(itertools.product("xy", repeat=2)) * count:
        lanes = int(rng.integers(1, 7))
        yield Ends(random_bands(rng, first, lanes), first, random_bands(rng, second, lanes), second)


def members(*bands):
    return {(x, y) for b in bands for x in range(b.x0, b.x1 + 1) for y in range(b.y0, b.y1 + 1)}


def check(footprint, ends, target):
    network, found = Network(np.array(footprint.routes(0)), target), {}
    for side, table in enumerate((network.senders, network.receivers)):
        for x, y, lane in zip(table.x, table.y, network.lane[table.node]):
            found.setdefault(lane, (set(), set()))[side].add((x, y))
    assert len(found) == len(ends.sources)
    assert all((members(a), members(b)) in found.values() for a, b in zip(ends.sources, ends.sinks))
    traced, claimed = np.zeros((2, 2, 26, 26), bool)
    for color in (network.color, network.out_color):
        traced[color, network.y + 1, network.x + 1] = True
    for half, index, _ in footprint.parts:
        claimed[half][index] = True
    np.testing.assert_array_equal(claimed, traced)


def test_lanes_stay_apart_on_every_path():
    traced = 0
    for ends in random_ends(np.random.default_rng(0), 15):
        for _, footprint in Drawings(TARGET).of(ends):
            check(footprint, ends, TARGET)
            traced += 1
    assert traced > 200


def test_lanes_stay_apart_on_detours():
    rng, lanes_led_around = np.random.default_rng(1), []
    for ends in random_ends(rng, 80):
        kept = members(*ends.sources, *ends.sinks)
        if members(*ends.sources) & members(*ends.sinks):
            continue
        spots = [(x, y) for x, y in rng.integers(1, 22, (14, 2)).tolist()]
        spots = [(x, y) for x, y in spots if not kept & members(Area(x, x + 1, y, y + 1))]
        unusable = tuple(Region(x=x, y=y, width=2, height=2) for x, y in spots)
        target = Target(width=24, height=24, unusable=unusable)
        for path, footprint in Drawings(target).of(ends):
            if path is None:
                check(footprint, ends, target)
                lanes_led_around.append(len(ends.sources))
    assert len(lanes_led_around) > 80
    assert max(lanes_led_around) == 6
