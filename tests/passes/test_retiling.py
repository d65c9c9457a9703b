"""A tensor moves between chosen tilings, through views, and every engine agrees with NumPy."""

import itertools

import numpy as np
import pytest

import waferc
from dialects import nn
from dialects.fabric import Rectangle, RectangleOp, TargetOp
from dialects.kernel import Group, Site, Tiling, TilingAttr, group_ops, write_groups
from passes.lowering.allocate import AllocatePass
from passes.lowering.lower import LowerPass
from passes.pipeline import run_passes
from passes.routing import RoutePass
from wafer_model.program.instructions import Recv
from wafer_model.program.layout import even_split
from wafer_model.target import Target

X = np.random.default_rng(0).standard_normal((7, 11, 12)).astype(np.float32)
VIEWS = {
    "none": (lambda b, x: x, lambda x: x),
    "flatten": (lambda b, x: b.reshape(x, (7, 132)), lambda x: x.reshape(7, 132)),
    "heads": (
        lambda b, x: b.transpose(b.reshape(x, (7, 11, 3, 4)), (0, 2, 1, 3)),
        lambda x: x.reshape(7, 11, 3, 4).transpose(0, 2, 1, 3),
    ),
    "pad and slice": (
        lambda b, x: b.pad(x, (1, -2, 0), (2, 0, 1), value=5),
        lambda x: np.pad(x[:, 2:], ((1, 2), (0, 0), (0, 1)), constant_values=5),
    ),
}


def retiled(view, before, after, corners):
    """Negates on 3x5 PEs, then doubles on 4x2; `before` and `after` are their (x, y) dims."""
    builder = nn.Builder()
    first = -builder.input("x", nn.TensorSpec(X.shape, "float32"))
    moved = view(builder, first)
    second = moved + moved
    builder.output("y", second)
    ops = [TargetOp(Target(width=20, height=18))]
    sizes, sites = [(3, 5), (4, 2)], {}
    for name, value, dims, corner, size in zip(
        "ab", (first, second), (before, after), corners, sizes
    ):
        sites[value.ssa.owner] = Site(name)
        splits = {d: even_split(axis, n, value.shape[d]) for d, axis, n in zip(dims, "xy", size)}
        TilingAttr.set_on(value.ssa.owner, Tiling(tuple(map(splits.get, range(value.rank)))))
        ops.append(RectangleOp(Rectangle(name, "generic", *corner, *size)))
    write_groups(builder.module, [Group(name, "generic") for name in "ab"], sites)
    for name, group in group_ops(builder.module).items():
        group.place_on(name)
    builder.module.body.block.add_ops(ops)
    run_passes([LowerPass(), RoutePass(), AllocatePass()], builder.module)
    return waferc.assemble(builder.module)


@pytest.mark.parametrize("view", VIEWS)
def test_from_3x5_to_4x2(view):
    rng, kinds = np.random.default_rng(0), set()
    spots = list(itertools.product((0, 5, 15), (0, 6, 12)))
    for before, after in itertools.product(itertools.permutations(range(3), 2), [(0, 1), (1, 0)]):
        corners = [spots[i] for i in rng.permutation(len(spots))[:2]]
        program = retiled(VIEWS[view][0], before, after, corners)
        for engine in ("fast", "tiles"):
            np.testing.assert_array_equal(
                program.run({"x": X}, engine)["y"], 2 * VIEWS[view][1](-X)
            )
        recv = next(s for s in program.phases[0].kernels[1].program if isinstance(s, Recv))
        kinds.add(bool(recv.spread))
    assert True in kinds


def test_every_wavelet_of_a_head_transpose():
    program = retiled(VIEWS["heads"][0], (2, 1), (1, 0), [(5, 0), (0, 6)])
    np.testing.assert_array_equal(program.run({"x": X}, "cycle")["y"], 2 * VIEWS["heads"][1](-X))
