"""Whole graphs: shape arithmetic, functions, control flow, wide types and layouts."""

import warnings

import numpy as np
import onnx
import pytest

from dialects import nn
from dialects.diagnostics import Error
from frontends.onnx import import_onnx, inputs_to_bind


def computations(module):
    return [op.record.name for op in module.ops if isinstance(op, nn.ComputeOp)]


def test_shape_arithmetic_leaves_no_ops(models, floats):
    model = models.parse(
        """g (float[batch, length, 6] x) => (float[batch, ?] y) {
            shape = Shape(x)
            batch = Gather(shape, zero)
            rest = Slice(shape, one, end)
            size = ReduceProd(rest)
            first = Unsqueeze(batch, zeros)
            target = Concat<axis = 0>(first, size)
            y = Reshape(x, target)
        }""",
        zero=0, zeros=[0], one=[1], end=[2**63 - 1],
    )  # fmt: skip
    for pins in ({"dims": {"batch": 2, "length": 5}}, {"shapes": {"x": (2, 5, 6)}}):
        models.match(model, {"x": floats(2, 5, 6)}, **pins)
        assert computations(models.simplified(model, **pins)) == ["reshape"]


def test_constants_are_folded_at_full_width(models, floats):
    model = models.parse(
        """g (float[5] x, int64[3] i) => (float[?] y, int64 small, float large, int64[3] clipped) {
            ends = Unsqueeze(most, zeros)
            y = Slice(x, one, ends)
            square = Mul(million, million)
            small = Div(square, million)
            large = Cast<to = 1>(square)
            clipped = Clip(i, million, most)
        }""",
        most=2**63 - 1, zeros=[0], one=[1], million=10**6,
    )  # fmt: skip
    models.match(model, {"x": floats(5), "i": np.array([3, 2**31 - 1, -8])})


def test_float64_warns_once_and_is_declared(models):
    model = models.parse(
        "g (double[2] x) => (double[2] y) { t = Mul(x, w)\n y = Add(t, w) }", w=[0.5, 2.0]
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (y,) = models.run(model, {"x": np.array([1.0, 2.0])})
    assert [str(warning.message).count("float64") for warning in caught] == [1]
    np.testing.assert_array_equal(y, np.array([1.0, 6.0]), strict=True)


def test_initializers_listed_as_inputs_are_weights(models, floats):
    model = models.parse(
        "g (float[3] x, float[3] w) => (float[3] y) { y = Mul(x, w) }", w=floats(3)
    )
    models.match(model, {"x": floats(3)})
    (y,) = models.run(model, {"x": np.float32([1, 2, 3])}, bound={"w": np.float32([2, 2, 2])})
    assert y.tolist() == [2, 4, 6]


def test_local_functions_take_attributes_and_name_their_layers(models, floats):
    model = models.parse("""
        g (float[4] x) => (float[4] y) {
            [first] t = local.Block<slope = 0.3>(x)
            [second] y = local.Block(t)
        }
        <domain: "local", opset_import: ["": 21]>
        Block<slope: float = 0.5>(a) => (c) {
            [leak] b = LeakyRelu<alpha: float = @slope>(a)
            [swish] c = HardSwish(b)
        }""")
    models.match(model, {"x": floats(4)})
    layers = {op.layer for op in import_onnx(model).ops if isinstance(op, nn.ComputeOp)}
    assert layers == {"first/leak", "first/swish", "second/leak", "second/swish"}


BRANCH = """g (float[3] x, bool c) => (float[?] y) {
    y = If(c) <then_branch = a () => (float[3] t) { t = Neg(x) },
               else_branch = b () => (float[?] e) { e = %s }>
}"""


@pytest.mark.parametrize("condition", [True, False])
def test_a_branch_on_an_input(models, floats, condition):
    feeds = {"x": floats(3), "c": np.array(condition)}
    models.match(models.parse(BRANCH % "Exp(x)"), feeds)
    uneven = models.parse(BRANCH % "Concat<axis = 0>(x, x)")
    assert "condition must be known at compile time" in models.problems(uneven)[0]
    assert inputs_to_bind(uneven, feeds) == ["c"]
    (y,) = models.run(uneven, {"x": feeds["x"]}, bound={"c": feeds["c"]})
    np.testing.assert_array_equal(y, models.oracle(uneven, feeds)[0])


@pytest.mark.parametrize("start", [0.1, 3.0, 50.0])
def test_a_counted_loop_may_stop_early(models, start):
    model = models.parse(
        """g (float x) => (float y) {
            y = Loop(count, yes, x) <body = b (int64 i, bool c, float v) => (bool go, float w) {
                w = Add(v, v)
                go = Less(w, limit)
            }>
        }""",
        count=5, yes=True, limit=np.float32(10),
    )  # fmt: skip
    models.match(model, {"x": np.float32(start)})
    assert turns_of(models, model) == [5]


def turns_of(models, model):
    return [op.record.count for op in models.simplified(model).ops if isinstance(op, nn.ScanOp)]


def test_a_loop_ends_by_its_own_counter_whose_last_value_is_a_shape(models, floats):
    model = models.parse(
        """g (float[6, 3] x) => (float[3] y, float[?, ?] rows) {
            first = Gather(x, zero)
            n, size, y, all = Loop(most, yes, zero, one, first) <body = b
                    (int64 i, bool c, int64 k, int64[1] s, float[3] v)
                    => (bool go, int64 next, int64[1] t, float[3] w, float[3] row) {
                row = Gather(x, k)
                w = Sub(row, v)
                next = Add(k, step)
                u = Add(s, s)
                t = Min(three, u)
                go = Less(next, six)
            }>
            shape = Concat<axis = 0>(size, rest)
            rows = Reshape(all, shape)
        }""",
        most=2**63 - 1, yes=True, zero=0, step=1, six=6, one=[1], three=[3], rest=[-1],
    )  # fmt: skip
    models.match(model, {"x": floats(6, 3)})
    assert turns_of(models, model) == [6]


def test_a_loop_that_slices_at_its_turn_is_unrolled(models, floats):
    model = models.parse(
        """g (float[6] x, float y0) => (float y) {
            y = Loop(count, "", y0) <body = b (int64 i, bool c, float v) => (bool c, float w) {
                end = Unsqueeze(i, zero)
                head = Slice(x, zero, end)
                sum = ReduceSum<keepdims = 0>(head)
                w = Sub(sum, v)
            }>
        }""",
        count=6, zero=[0],
    )  # fmt: skip
    models.match(model, {"x": floats(6), "y0": floats()})
    assert not turns_of(models, model)


def test_a_check_in_a_loop_counts_in_every_turn_that_runs(models):
    model = models.parse(
        """g (int64 x, int64 limit) => (int64 y) {
            y = Loop(count, yes, x) <body = b (int64 i, bool c, int64 v) => (bool go, int64 w) {
                w = Mul(v, v)
                go = Less(w, limit)
            }>
        }""",
        count=9, yes=True,
    )  # fmt: skip
    models.match(model, {"x": np.int64(2), "limit": np.int64(999)})
    with pytest.raises(Error, match="more than the 32 bits"):
        models.run(model, {"x": np.int64(2), "limit": np.int64(10**6)})


def test_a_loop_that_counts_for_itself_collects_outputs_and_sequences(models, floats):
    model = models.parse(
        """g (float[4, 3] x) => (float[?, 3] rows, float[?] joined) {
            empty = SequenceEmpty()
            full, rows = Loop("", yes, empty) <body = b (int64 i, bool c, seq(float[3]) s)
                    => (bool go, seq(float[3]) longer, float[3] row) {
                row = Gather(x, i)
                longer = SequenceInsert(s, row, zero)
                go = Less(i, two)
            }>
            joined = ConcatFromSequence<axis = 0>(full)
        }""",
        yes=True, two=2, zero=0,
    )  # fmt: skip
    models.match(model, {"x": floats(4, 3)})


def test_scan_with_axes_and_directions(models, floats):
    model = models.parse("""g (float[3] s, float[3, 5] x) => (float[3] last, float[3, 5] all) {
        last, all = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [1],
                scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[3] old, float[3] part) => (float[3] new, float[3] out) {
            new = Sub(part, old)
            out = Tanh(new)
        }>
    }""")
    models.match(model, {"s": floats(3), "x": floats(3, 5)})
    assert turns_of(models, model) == [5]


def test_a_residual_network_stays_channel_last(models, floats):
    model = models.parse(
        """g (float[2, 3, 9, 7] x) => (float[2, 5] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, bias)
            b = BatchNormalization(a, scale, bias, bias, variance)
            c = Relu(b)
            d = Conv<group = 2, pads = [1, 1, 1, 1]>(c, w2)
            e = BatchNormalization(d, scale, bias, bias, variance)
            f = Add(e, c)
            g = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(f)
            h = LRN<size = 3>(g)
            i = Concat<axis = 1>(g, h)
            j = GlobalAveragePool(i)
            k = Flatten(j)
            y = Gemm<transB = 1>(k, w3)
        }""",
        w1=floats(4, 3, 3, 3), w2=floats(4, 2, 3, 3), w3=floats(5, 8),
        bias=floats(4), scale=floats(4), variance=floats(4) ** 2,
    )  # fmt: skip
    models.match(model, {"x": floats(2, 3, 9, 7)})
    names = computations(models.simplified(model))
    assert names.count("transpose") == 1
    assert [names[i + 1] for i, name in enumerate(names) if name == "conv"] == ["add", "add"]
    assert names.count("mul") == 3, "only LRN multiplies; batch norm is in the weights"


def test_external_data_is_read_from_beside_the_model(models, floats, tmp_path):
    text = "g (float[2, 40] x) => (float[2, 7] y) { t = MatMul(x, w)\n y = Add(t, b) }"
    model, feeds = models.parse(text, w=floats(40, 7), b=floats(7)), {"x": floats(2, 40)}
    (wanted,) = models.oracle(model, feeds)
    path = tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    np.testing.assert_allclose(models.run(path, feeds)[0], wanted, atol=1e-5)
    # A download cache holds a folder of links to files that lie elsewhere.
    (links := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (links / name).symlink_to(tmp_path / name)
    np.testing.assert_allclose(models.run(links / "m.onnx", feeds)[0], wanted, atol=1e-5)
