import dataclasses

import numpy as np
import pytest
from onnx import TensorProto, helper

import waferc
from benchmarks.random_graphs import random_case
from dialects import nn
from dialects.fabric import RoutesOp
from dialects.nn import isa
from passes.partition import precision
from passes.partition import replicas as replicate
from passes.partition.streaming.store import StoreSplit
from passes.placement import place
from passes.routing import RoutePass
from wafer_model.isa import xla
from waferc import debug
from waferc.debug.arithmetic import Arithmetic, Work
from waferc.debug.comparison import Noisy

QUICK = {"target": "6x6", "effort": 0}
FAULTS = [("nn-fold-scales", "divides"), ("lower", "subtracts"), ("route", "reverses")]


@pytest.mark.parametrize(("name", "layer"), FAULTS)
def test_a_planted_fault_is_named_and_200_ops_shrink_to_a_few(stack, plant, name, layer):
    model, sizes = stack(50), []
    plant(name)
    small = debug.reduce(model, target="12x12", effort=0, show=sizes.append)
    for case in (sizes[0], small):
        assert (case.finding.stage, case.finding.kind) == (name, "changes the result")
    assert sizes[0].finding.layer == layer and layer in {op.layer for op in small.module.ops}
    assert sizes[0].ops == 200 and small.ops <= 5


def test_the_commands_find_and_shrink_a_fault_that_a_saved_model_still_has(
    shell, small_model, plant
):
    code, said = shell("waferc bisect model")
    assert code == 0 and "tiles engine" in said and "None of 21 stages" in said
    assert "nothing to keep" in shell("waferc reduce model")[1]
    plant("lower")
    code, said = shell("waferc bisect model")
    assert code == 1 and "lower changes the result at sub of layer 'subtracts'" in said
    assert "Wrote reduced: 1 op(s)" in shell("waferc reduce model")[1]
    assert "lower changes the result at sub" in shell("waferc bisect reduced")[1]
    assert "the model itself" in shell("waferc reduce reduced")[1]
    assert "mixed-precision" in shell("waferc bisect reduced --precision mixed")[1]


def test_a_crash_is_named_and_shrunk(stack, plant):
    plant("crash")
    small = debug.reduce(stack(4), **QUICK)
    assert (small.finding.stage, small.finding.kind, small.ops) == ("lower", "crashes", 1)
    assert small.finding.layer == "subtracts" and "KeyError: 'sub'" in small.finding.detail


def test_overlapping_buffers_are_illegal(stack, plant):
    plant("allocate")
    found = debug.bisect(stack(4), **QUICK).finding
    assert (found.stage, found.kind) == ("allocate", "leaves illegal IR")
    assert "share memory" in found.detail
    with pytest.raises(debug.IllegalIR, match=r"^allocate left illegal IR"):
        waferc.compile(stack(4), **QUICK, instruments=[debug.VerifyEach()])


def test_rectangles_that_overlap_are_found_in_place(stack, monkeypatch):
    right = place.Rectangle
    monkeypatch.setattr(
        place, "Rectangle", lambda name, kind, x, y, *size: right(name, kind, 0, 0, *size)
    )
    found = debug.bisect(stack(4), **QUICK).finding
    assert (found.stage, found.kind) == ("place", "leaves illegal IR") and "overlap" in found.detail


def test_a_lost_route_is_found_in_route_and_not_when_emitting(stack, monkeypatch):
    right = RoutePass.apply

    def loses_one(self, ctx, module):
        right(self, ctx, module)
        module.body.block.erase_op(next(op for op in module.ops if isinstance(op, RoutesOp)))

    monkeypatch.setattr(RoutePass, "apply", loses_one)
    found = debug.bisect(stack(4), **QUICK).finding
    assert (found.stage, found.kind) == ("route", "leaves illegal IR")


def test_mixed_precision_may_round_to_its_own_format_only(stack, monkeypatch):
    right = precision.MixedPrecisionPass.apply
    coarser = precision.MixedPrecisionPass("bfloat16")
    monkeypatch.setattr(type(coarser), "apply", lambda _, *rest: right(coarser, *rest))
    assert debug.bisect(stack(4), precision="mixed", **QUICK).finding.stage == "mixed-precision"


def test_a_fault_in_one_replica_is_found(adam_step, monkeypatch):
    right = replicate._Replicas._combined

    def keeps_own_share(self, parts, combine):
        own = parts[1]
        return [right(self, parts, combine)[0], own]

    monkeypatch.setattr(replicate._Replicas, "_combined", keeps_own_share)
    found = debug.bisect(adam_step, replicas=2, **QUICK).finding
    assert (found.stage, found.layer) == ("replicate", "fc")


def test_a_store_that_drops_an_update_is_found(adam_step, monkeypatch):
    right = StoreSplit.store

    def drops_one(self, returned):
        plan, *rest = right(self, returned)
        return dataclasses.replace(plan, updates=plan.updates[1:]), *rest

    monkeypatch.setattr(StoreSplit, "store", drops_one)
    found = debug.bisect(adam_step, mode="streaming", **QUICK).finding
    assert found.stage == "plan" and "state 'w/moment' differs" in found.detail


@pytest.mark.slow
def test_a_wrong_jax_form_is_put_down_to_the_fast_engine(stack, monkeypatch):
    monkeypatch.setitem(xla.LOWERINGS, isa.Reverse, lambda op, x: x)
    found = debug.bisect(stack(4), **QUICK).finding
    assert (found.stage, found.layer) == ("fast engine", "reverses")


def test_a_wrong_rule_is_put_down_to_the_tiles_engine(monkeypatch):
    right = isa.Reduce.rule
    monkeypatch.setattr(isa.Reduce, "rule", lambda *given: right(*given)._replace(combine="max"))
    b = nn.Builder()
    x = b.map("exp", b.input("x", nn.TensorSpec((2, 30000), "float32")))
    b.layer = "total"
    b.output("y", b.reduce("add", x, [1]))
    found = debug.bisect(b.module, engines=["tiles"], **QUICK).finding
    assert (found.stage, found.layer) == ("tiles engine", "total")


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"replicas": 2}, marks=pytest.mark.slow),
        {"mode": "streaming", "precision": "mixed", "half": "bfloat16"},
    ],
)
def test_rounding_that_training_amplifies_is_no_alarm(adam_step, settings):
    found = debug.bisect(adam_step, engines=["tiles"], **QUICK, **settings)
    assert found.finding is None
    # The bias's gradient is all rounding, so a fixed tolerance would have raised one.
    assert any("rounding (" in verdict and "e-0" not in verdict for _, verdict in found.stages)


def test_short_sums_can_be_shaken():
    x = isa.halves.encode(np.full((3, 9), 0.3, np.float32), "fp16")
    product = isa.Contract("ik,jk->ij", half="fp16", run=4)
    work = Work("nn.contract", operation=product)
    np.testing.assert_allclose(Noisy(Arithmetic(), 0, 1).compute(work, [x, x]), 0.81, 1e-2)


def test_host_ops_and_their_phases_are_followed(tmp_path):
    nodes = [
        helper.make_node("Tanh", ["x"], ["a"]),
        helper.make_node("Det", ["a"], ["b"]),
        helper.make_node("Exp", ["b"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in (("x", [5, 3, 3]), ("y", [5]))
    )
    model = helper.make_model(helper.make_graph(nodes, "hosted", [x], [y]))
    feeds = {"x": np.random.default_rng(0).standard_normal((5, 3, 3), np.float32)}
    right, options = np.exp(np.linalg.det(np.tanh(feeds["x"]))), {"allow_host": True, **QUICK}
    found = debug.bisect(model, feeds, expected={"y": right}, engines=["tiles"], **options)
    assert found.finding is None and "lower#2 (phase 1)" in dict(found.stages)
    assert (
        debug.bisect(model, feeds, expected={"y": right + 1}, **options).finding.stage == "import"
    )


def test_a_test_of_the_users_own_keeps_two_distant_ops_joined(stack):
    def divides_then_subtracts(case):
        reached = set()
        for op in case.module.ops:
            if op.name == "nn.div" or reached.intersection(op.operands):
                reached.update(op.results)
        return any(op.name == "nn.sub" and op.result in reached for op in case.module.ops)

    small = debug.reduce(stack(12), fails=divides_then_subtracts)
    assert small.ops == 2
    assert list(nn.interpret(small.module, small.feeds).outputs) != []


def test_a_command_can_be_the_test(shell, small_model, tmp_path):
    (tmp_path / "has_div.sh").write_text('grep -q nn.div "$1/ir.mlir"\n')
    assert (
        "Wrote out.zip: 1 op(s)"
        in shell("waferc reduce model -o out.zip --test 'sh has_div.sh'")[1]
    )
    assert "nn.div" in shell("waferc-opt out.zip")[1]
    assert "does not fail" in shell("waferc reduce model --test false")[1]
    assert "cannot be run" in shell("waferc reduce model --test ./missing")[1]


def test_wrong_inputs_are_the_users_mistake_and_not_a_finding(shell, small_model):
    np.savez("in.npz", z=np.zeros(3))
    code, said = shell("waferc bisect model --input in.npz")
    assert code == 1 and said.startswith("waferc: input 'x' is missing")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    "settings",
    [{}, {"precision": "mixed"}, {"mode": "streaming"}, {"replicas": 2, "precision": "mixed"}],
)
def test_healthy_networks_raise_no_alarm(seed, settings):
    case = random_case(seed, copies=2)
    assert debug.bisect(case.module, case.feeds, target="8x8", **settings).finding is None
