import numpy as np
import pytest

from wafer_model.errors import Fault
from wafer_model.loader.network import EAST, NORTH, RAMP, SOUTH, WEST, Network, Route
from wafer_model.target import Target


def trace(*rows):
    return Network(np.array([Route(*row) for row in rows]), Target(width=4, height=4))


def test_senders_take_turns_by_port_and_hops_count_from_the_hub():
    network = trace(
        (0, 1, 1, 1, 3, RAMP, EAST),
        (1, 0, 1, 1, 3, RAMP, SOUTH),
        (1, 1, 1, 1, 3, RAMP | NORTH | WEST, EAST, 1),
        (2, 1, 1, 1, 2, WEST, RAMP | EAST),
        (3, 1, 1, 1, 2, WEST, RAMP),
    )
    senders, receivers = network.senders, network.receivers
    turns = np.argsort(network.first[len(network) :][: len(senders)])
    assert list(zip(senders.x[turns], senders.y[turns])) == [(1, 1), (1, 0), (0, 1)]
    assert (network.lane_senders.tolist(), network.lane_receivers.tolist()) == ([3], [2])
    assert (receivers.color.tolist(), network.hops[receivers.node].tolist()) == ([2, 2], [0, 1])


RING = [(0, 0, 1, 1, 0, SOUTH | RAMP, EAST), (1, 0, 1, 1, 0, WEST, SOUTH)]
RING += [(1, 1, 1, 1, 0, NORTH, WEST), (0, 1, 1, 1, 0, EAST, NORTH)]
REJOINED = [(0, 0, 1, 1, 0, RAMP, EAST | SOUTH), (1, 0, 1, 1, 0, WEST, SOUTH)]
REJOINED += [(0, 1, 1, 1, 0, NORTH, EAST), (1, 1, 1, 1, 0, NORTH | WEST, RAMP)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(1, 1, 1, 1, 0, RAMP, EAST)], r"\(1, 1\), color 0: sends east, where nothing"),
        ([(1, 1, 1, 1, 0, WEST, RAMP)], "waits on its west port"),
        ([(0, 1, 1, 1, 0, RAMP, WEST)], "sends west, where nothing"),
        ([(3, 3, 2, 1, 0, RAMP, RAMP)], "not inside the fabric"),
        ([(0, 0, 1, 1, 24, RAMP, RAMP)], "there are 24 colors"),
        ([(0, 0, 1, 1, 0, RAMP, 0)], "mask of 1 to 31"),
        ([(0, 0, 2, 1, 0, RAMP, RAMP), (1, 0, 1, 1, 0, RAMP, RAMP)], "set twice"),
        ([(0, 0, 1, 1, 0, RAMP, RAMP, 1), (0, 0, 1, 1, 1, RAMP, RAMP)], "shares a port"),
        (RING, "loop"),
        (REJOINED, "already forked"),
    ],
)
def test_a_broken_table_is_a_located_fault(rows, message):
    with pytest.raises(Fault, match=message):
        trace(*rows)
