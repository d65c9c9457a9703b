"""The router on kernels laid out by hand: colors, links, channels, relays and retries."""

import numpy as np
import pytest

import waferc
from benchmarks.random_graphs import random_case, relative_error
from dialects import nn
from dialects.fabric import FlowOp, Rectangle, RectangleOp, TargetOp
from dialects.kernel import Group, Site, Tiling, TilingAttr, group_ops, write_groups
from dialects.pe import read_kernels, write_kernels
from passes.lowering.allocate import AllocatePass
from passes.lowering.lower import LowerPass
from passes.pipeline import run_passes
from passes.routing import RoutePass, negotiation
from passes.routing.crowding import best_joins
from passes.routing.router import OutOfColors
from wafer_model.program.layout import even_split
from wafer_model.target import Target


class Wafer:
    """Builds a model whose every op is pinned to a kernel."""

    def __init__(self, target, **rectangles):
        self.builder, self.feeds, self.sizes = nn.Builder(), {}, rectangles
        self.ops, self.sites = [TargetOp(target)], {}
        self.ops += [
            RectangleOp(Rectangle(name, "generic", *at)) for name, at in rectangles.items()
        ]

    def input(self, *shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.random.default_rng(len(self.feeds)).random(shape, np.float32)
        return self.builder.input(name, nn.TensorSpec(shape, "float32"))

    def on(self, kernel, value, dims=(0, 1)):
        """Splits `dims` along x and y."""
        self.sites[value.ssa.owner] = Site(f"{kernel}.{len(self.sites)}")
        sides = zip(dims, "xy", self.sizes[kernel][2:])
        splits = {d: even_split(axis, n, value.shape[d]) for d, axis, n in sides if n > 1}
        TilingAttr.set_on(value.ssa.owner, Tiling(tuple(map(splits.get, range(value.rank)))))
        return value

    def routed(self, *outputs, edit=lambda kernel: kernel):
        for number, value in enumerate(outputs):
            self.builder.output(f"y{number}", value)
        module = self.builder.module
        names = dict.fromkeys(site.group for site in self.sites.values())
        write_groups(module, [Group(name, "generic") for name in names], self.sites)
        for name, group in group_ops(module).items():
            group.place_on(name.partition(".")[0])
        module.body.block.add_ops(self.ops)
        run_passes([LowerPass(), RoutePass()], module)
        kernels, weights = read_kernels(module)
        write_kernels(module, list(map(edit, kernels)), weights)
        run_passes([AllocatePass()], module)
        self.flows = [op.record for op in module.ops if isinstance(op, FlowOp)]
        return waferc.assemble(module)


def test_independent_inputs_take_different_channels():
    wafer = Wafer(Target(width=40, height=8, io_pitch=2), a=(0, 0, 1, 1), b=(1, 0, 1, 1))
    program = wafer.routed(*(wafer.on(name, -wafer.input(30, 30)) for name in "ab"))
    # Each kernel takes 3,600 cycles to receive and as long to send, unless it waits for the other.
    assert program.report["cycles_per_step"] < 8200
    assert program.simulate(wafer.feeds, steps=4).cycles_per_step < 8200
    senders = {k.y for k in program.phases[0].kernels if k.on_host and "in" in k.buffers[0].name}
    assert len(senders) == 2


def test_flows_that_could_share_a_link_take_different_bends():
    spots = {"a": (0, 1, 1, 1), "b": (1, 1, 1, 1), "c": (6, 3, 1, 1), "d": (7, 4, 1, 1)}
    wafer = Wafer(Target(width=8, height=8, io_pitch=1, io_cycles_per_word=1), **spots)
    firsts = [wafer.on(name, -wafer.input(30, 30)) for name in "ab"]
    program = wafer.routed(*(wafer.on(name, -x) for name, x in zip("cd", firsts)))
    report = program.report
    assert report["routes"]["length"] == report["routes"]["manhattan_bound"]
    links = [
        (x + right, y + down, port)
        for x, y, width, height, _, _, tx, *_ in program.phases[0].phase.routes.tolist()
        for down, right in np.ndindex(height, width)
        for port in (1, 2, 4, 8)
        if tx & port
    ]
    assert len(set(links)) == len(links)


def test_a_tensor_rides_on_the_lanes_of_a_larger_one():
    wafer = Wafer(Target(width=13, height=13, rearm_cycles=0), a=(0, 0, 6, 4), b=(7, 7, 4, 4))
    # The second is too small to be worth a bus, or to fill every lane.
    sent = [wafer.on("a", -wafer.input(*size)) for size in ((41, 37), (8, 3))]
    program = wafer.routed(*(wafer.on("b", x + x) for x in sent))
    for y, x in zip(program.run(wafer.feeds, "cycle").values(), wafer.feeds.values()):
        np.testing.assert_array_equal(y, -2 * x)
    between = [flow for flow in wafer.flows if flow.name in ("flow2", "flow3")]
    assert len({(flow.bus, flow.lanes) for flow in between}) == 1
    assert between[0].lanes == 4


def ring_with_a_hub(colors):
    """Ten kernels in a ring, of which the first also sends a scalar to every other."""
    spots = {f"k{n}": (n % 5, n // 5, 1, 1) for n in range(10)}
    wafer = Wafer(Target(width=5, height=2, colors=colors), **spots)
    x, scale = wafer.input(10, 10), wafer.on("k0", -wafer.input(1, 1))
    for name in (*spots, "k0"):
        x = wafer.on(name, x * scale)
    # As in training, an update keeps the steps from overlapping.
    state = wafer.on("k0", wafer.builder.state("last", np.zeros((10, 10), np.float32)))
    wafer.builder.update(state, x)
    wafer.sites[update := wafer.builder.module.body.block.last_op] = wafer.sites[state.ssa.owner]
    TilingAttr.set_on(update, Tiling())
    return wafer, x


def test_a_scalar_for_more_kernels_than_colors_is_relayed():
    wafer, y = ring_with_a_hub(colors=8)
    program = wafer.routed(y)
    x, scale = wafer.feeds.values()
    for engine in ("fast", "cycle"):
        np.testing.assert_allclose(program.run(wafer.feeds, engine)["y0"], x * (-scale) ** 11, 1e-5)


def test_a_failure_names_the_router_and_the_crowded_kernels():
    wafer, y = ring_with_a_hub(colors=2)
    with pytest.raises(OutOfColors, match=r"kernel 'k0' .* router at \(0, 0\)") as caught:
        wafer.routed(y)
    assert ("k0", "k1") in caught.value.crowded


def test_negotiation_routes_what_one_round_cannot(monkeypatch):
    def crossing_flows():
        rng = np.random.default_rng(1)
        spots = {f"k{n}": (n % 4 * 2, n // 4 * 2, 2, 2) for n in range(16)}
        wafer = Wafer(Target(width=8, height=8, colors=6), **spots)
        x = wafer.input(12, 12)
        for n in rng.permutation(16):
            x = wafer.on(f"k{n}", -x)
        return wafer.routed(x).run(wafer.feeds, "tiles")["y0"], wafer.feeds["x0"]

    np.testing.assert_array_equal(*crossing_flows())
    monkeypatch.setattr(negotiation, "_MOST_ROUNDS", 0)
    with pytest.raises(OutOfColors):
        crossing_flows()


def test_joins_go_where_they_remove_most_buses():
    kernels = list("abcdef")
    assert best_joins(kernels, [("a", "d"), ("a", "e"), ("d", "f"), ("e", "f")]) == ["e"]
    assert best_joins(kernels, [("a", "f")]) == []


def test_a_model_that_runs_out_of_colors_is_placed_again():
    case, target = random_case(1, "attention"), Target(width=4, height=3)
    roomy, tight = (
        waferc.compile(case.module, target.model_copy(update={"colors": n})) for n in (24, 6)
    )
    assert len(tight.report["kernels"]) < len(roomy.report["kernels"])
    assert relative_error(tight.run(case.feeds, "tiles")["y"], case.expected(1)[0]["y"]) < 1e-4


def test_a_large_tensor_takes_the_channels_of_both_edges():
    wafer = Wafer(Target(width=9, height=5, io_pitch=4), a=(1, 1, 7, 3))
    program = wafer.routed(wafer.on("a", -wafer.input(53, 40)))
    assert [(k.x, k.width, k.height) for k in program.phases[0].kernels if k.on_host] == [
        (-1, 2, 2)
    ] * 2
    simulation = program.simulate(wafer.feeds, steps=4)
    np.testing.assert_array_equal(simulation.outputs["y0"], -wafer.feeds["x0"])
    assert program.report["cycles_per_step"] == pytest.approx(simulation.cycles_per_step, rel=0.05)
