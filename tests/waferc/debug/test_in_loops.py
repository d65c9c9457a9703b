"""The debugging tools and the page, on models whose loops stay loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import waferc
from codegen.report.page.listing import Listing
from dialects import nn
from dialects.nn.loops import Loops
from waferc import debug

RANDOM = np.random.default_rng(0)
XS, WS = RANDOM.random((5, 2, 4), np.float32), RANDOM.random((6, 4, 4), np.float32) / 4
QUICK = {"target": "3x3", "effort": 0, "example_inputs": (XS,)}


def model(xs):
    def layer(h, w):
        with jax.named_scope("root"):
            h = jnp.sqrt(h @ w)
        with jax.named_scope("subtracts"):
            return 2 - jnp.tanh(h), None

    def step(h, x):
        return (h := jax.lax.scan(layer, h * x, WS)[0]), h

    return jnp.sin(jax.lax.scan(step, xs[0], xs)[1])


@pytest.mark.parametrize("settings", [{}, {"mode": "streaming", "precision": "mixed"}])
def test_no_stage_changes_a_loop(settings):
    found = debug.bisect(model, {"xs": XS}, expected={"output": model(XS)}, **QUICK, **settings)
    assert not found.finding and found.stages[-1][0] == "tiles engine"


def test_a_fault_in_a_loop_is_named_and_shrunk(plant):
    plant("lower")
    sizes = []
    small = debug.reduce(model, {"xs": XS}, show=sizes.append, **QUICK)
    assert sizes[0].finding.stage == "lower" and "subtracts" in sizes[0].finding.layer
    assert sizes[0].ops > 10 and small.ops <= 2


def test_nested_loops_shrink_to_the_one_that_the_test_needs():
    def roots_in_a_loop(case):
        case.module.verify()
        nn.interpret(case.module, case.feeds)
        loops = Loops(case.module.ops)
        return any(op.name == "nn.sqrt" and loops.varies[op] for op in loops.ops)

    small = debug.reduce(model, {"xs": XS}, fails=roots_in_a_loop, **QUICK)
    assert small.ops == 2 and len(Loops(small.module.ops).scans) == 1


def test_a_nan_of_a_late_turn_is_trapped_and_the_listing_counts_every_turn(tmp_path):
    program = waferc.compile(model, mode="streaming", **QUICK)
    program.trap_nan({"xs": XS})
    with pytest.raises(debug.NanError, match=r"sqrt of layer .*root"):
        program.trap_nan({"xs": XS * np.float32([1, 1, 1, -1, 1])[:, None, None]})
    rows = Listing(program.phases[0], program.report["cycles_per_step"]).of_kernel(0)["program"]
    assert [row["repeats"] for row in rows if row["text"].startswith("repeat")] == [0, 1]
    assert sum(row["words"] for row in rows if row["repeats"] == 2) >= 5 * WS.size
    assert sum(row["cycles"] for row in rows) == program.report["kernels"][0]["cycles"]
    assert waferc.save_report(program, html=tmp_path / "page.html")
