"""Single ops against onnxruntime, and against the specification where importers have gone wrong."""

import itertools

import numpy as np
import pytest

INT64_MAX = np.iinfo(np.int64).max


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
def test_softmax_has_the_meaning_of_its_opset(models, floats, op_type, opset):
    for axis in ({}, {"axis": 0}, {"axis": 2}):
        models.check(op_type, [floats(2, 3, 5, 2)], opset, **axis)


def test_old_softmax_spans_all_later_axes(models):
    (y,) = models.run(*models.one_node("Softmax", [np.zeros((1, 2, 2), np.float32)], 11))
    assert (y == 0.25).all()


def test_log_softmax_keeps_a_small_result(models):
    (y,) = models.run(*models.one_node("LogSoftmax", [np.float32([0, -20, -np.inf])]))
    np.testing.assert_allclose(y, [-np.exp(-20), -20, -np.inf], rtol=1e-6)


def test_attributes_that_later_became_inputs(models, floats):
    x = floats(3, 1, 6)
    models.check("Squeeze", [x], 11, axes=[-2])
    models.check("Unsqueeze", [x], 11, axes=[-1, 0])
    models.check("Split", [x], 11, outputs=2, axis=2, split=[1, 5])
    models.check("Slice", [x], 9, starts=[1, -4], ends=[9, -1], axes=[0, 2])
    models.check("Pad", [x], 10, pads=[1, 0, 2, 0, 1, -1], value=1.5)
    models.check("Clip", [x], 10, min=-0.25)
    models.check("TopK", [x], 9, outputs=2, k=2)
    models.check("ReduceSum", [x], 11, axes=[0], keepdims=0)
    models.check("Dropout", [x], 10, ratio=0.5)


@pytest.mark.parametrize("fed", [0, 1])
def test_special_sizes_in_a_reshape(models, floats, fed):
    def shape_of(x, shape, **attributes):
        return models.run(*models.one_node("Reshape", [x, shape], fed=fed, **attributes))[0].shape

    assert shape_of(floats(2, 3), [0, 3]) == (2, 3)
    assert shape_of(floats(2, 3, 4), [0, -1]) == (2, 12)
    assert shape_of(floats(2, 0), [0, 2], allowzero=1) == (0, 2)


def test_slice_bounds(models):
    x, bounds = np.arange(5, dtype=np.float32), [-INT64_MAX, -6, -2, 0, 3, 5]
    for start, end, step in itertools.product(bounds, bounds, [1, 2, -1, -3]):
        models.check("Slice", [x, [start], [end], [0], [step]])
    (y,) = models.run(*models.one_node("Slice", [x, [-1], [INT64_MAX], [0], [-1]]))
    assert y.shape == (0,)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(models, floats, mode):
    x = floats(4, 5)
    models.check("Pad", [x, [2, 3, 0, 1]], mode=mode)
    models.check("Pad", [x, [-1, 2, 1, -1]], mode=mode)
    (y,) = models.run(*models.one_node("Pad", [x, [9, 0, 1, 11]], mode=mode))
    np.testing.assert_array_equal(y, np.pad(x, [(9, 1), (0, 11)], mode))


@pytest.mark.parametrize("fed", [0, 1, 2])
def test_negative_indices(models, rng, floats, fed):
    x = floats(4, 5, 3)
    for indices in (-1, [0, -1], [[-5, 4], [2, 2]], [1, 3], [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]):
        models.check("Gather", [x, indices], fed=fed, axis=1)
    indices = np.argsort(rng.random((3, 5, 2)), 1)[:, :3] - 5 * rng.integers(0, 2, (3, 3, 2))
    models.check("GatherElements", [x, indices], fed=fed, axis=-2)
    models.check("GatherND", [x, rng.integers(-3, 3, (4, 6, 2))], fed=fed, batch_dims=1)
    for reduction in ("none", "add", "mul", "max"):
        found = {"fed": fed, "reduction": reduction}
        models.check("ScatterElements", [x, indices, floats(3, 3, 2)], axis=1, **found)
        models.check("ScatterND", [x, [[0, -1], [-1, 2]], floats(2, 3)], **found)


def test_an_index_out_of_range_never_reads_another_row(models, floats):
    (y,) = models.run(*models.one_node("GatherND", [floats(3, 3), [[0, 4], [2, -5]]], fed=2))
    assert y.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((2, 1, 3, 5), (4, 5, 1)),
        ((1, 3, 1), (2, 1, 4)),
    ],
)
def test_matmul_broadcasts(models, floats, left, right):
    models.check("MatMul", [floats(*left), floats(*right)], fed=2)


def test_gemm(models, floats):
    for flip_a, flip_b, bias in itertools.product([0, 1], [0, 1], [(), (7,), (3, 1)]):
        inputs = [
            floats(*(3, 5)[:: 1 - 2 * flip_a]),
            floats(*(5, 7)[:: 1 - 2 * flip_b]),
            floats(*bias),
        ]
        models.check("Gemm", inputs, transA=flip_a, transB=flip_b, alpha=0.5, beta=-2.0)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iij,jA", [(3, 3, 2), (2, 4)]),
        ("ab,cd->da", [(2, 3), (4, 5)]),
        ("ij,ij,ij->j", [(2, 3), (1, 3), (2, 1)]),
    ],
)
def test_einsum(models, floats, equation, shapes):
    inputs = [floats(*shape) for shape in shapes]
    (y,) = models.run(*models.one_node("Einsum", inputs, fed=3, equation=equation))
    np.testing.assert_allclose(y, np.einsum(equation, *inputs), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "kind", ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"]
)
def test_reductions(models, floats, kind):
    x = np.abs(floats(3, 4, 5)) + 0.5
    models.check(f"Reduce{kind}", [x, [-1, 0]], keepdims=0)
    models.check(f"Reduce{kind}", [x], 12)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("length", [9, 5003])
def test_ranking_and_running_totals_with_ties(models, rng, dtype, length):
    x = rng.integers(-400, 400, (2, length, 2)).astype(dtype) // (100 if length < 10 else 1)
    for flag in (0, 1):
        models.check("TopK", [x, [7]], outputs=2, axis=1, largest=flag)
        models.check("ArgMax", [x], axis=1, select_last_index=flag)
        models.check("CumSum", [x, 1], exclusive=flag, reverse=1 - flag)


def test_integer_division_and_remainders(models):
    x, y = np.array(list(itertools.product([-7, -6, 0, 6, 7], [-3, 3]))).T
    for op_type, attributes in [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})]:
        models.check(op_type, [x, y], fed=2, **attributes)


@pytest.mark.parametrize(
    "op_type",
    [
        "Celu",
        "Elu",
        "Gelu",
        "HardSigmoid",
        "HardSwish",
        "LeakyRelu",
        "Mish",
        "Selu",
        "Softplus",
        "Softsign",
    ],
)
def test_activations(models, floats, op_type):
    models.check(op_type, [floats(50) * 3])
    models.check(op_type, [np.float32([-200, 200])])


def test_normalisations(models, floats):
    x, channels = floats(2, 6, 3, 5) + 3, [floats(6), floats(6)]
    models.check("BatchNormalization", [x, *channels, floats(6), floats(6) ** 2], 9, epsilon=0.1)
    per_pixel = [floats(6, 3, 5) ** 2 for _ in range(4)]
    models.check("BatchNormalization", [x, *per_pixel], 7, spatial=0)
    models.check("InstanceNormalization", [x, *channels])
    models.check("GroupNormalization", [x, *channels], num_groups=2)
    models.check("LayerNormalization", [x, floats(3, 5), floats(3, 5)], outputs=3, axis=2)
    models.check("LpNormalization", [x], axis=1, p=1)
    models.check("LRN", [x], size=3, alpha=0.3, beta=0.6, bias=2.0)


def test_quantisation(models, rng, floats):
    scales, zeros = np.float32([0.5, 0.02, 0.25]), np.int8([-3, 0, 90])
    x = np.round(floats(2, 3, 9) * 8) / 4
    models.check("QuantizeLinear", [x, scales, zeros])
    models.check("DequantizeLinear", [rng.integers(-128, 128, (4, 3), np.int8), scales, zeros])
    models.check("DynamicQuantizeLinear", [floats(3, 7)], outputs=3)
    image, w = (
        rng.integers(0, 256, (1, 2, 5, 6), np.uint8),
        rng.integers(0, 256, (3, 2, 3, 2), np.uint8),
    )
    zero, scale = np.uint8(121), np.float32(0.031)
    models.check("ConvInteger", [image, w, zero, zero], pads=[1, 1, 1, 0])
    inputs = [
        image,
        scale,
        zero,
        w,
        scales / 50,
        np.uint8([121] * 3),
        scale * 3,
        zero,
        np.int32([5, -900, 7]),
    ]
    models.check("QLinearConv", inputs, pads=[1, 1, 1, 0])
    models.check("MatMulInteger", [image, w.reshape(6, 6), zero, zero])


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op_type", "gates", "attributes"),
    [
        ("RNN", 1, {}),
        ("GRU", 3, {"clip": 0.9}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1, "clip": 0.7}),
    ],
)
def test_recurrent_layers(models, floats, op_type, gates, attributes, direction):
    sides = 2 if direction == "bidirectional" else 1
    inputs = [floats(6, 3, 2), floats(sides, gates * 5, 2), floats(sides, gates * 5, 5) / 2]
    inputs += [floats(sides, gates * 10), np.int32([6, 1, 3]), floats(sides, 3, 5)]
    inputs += [floats(sides, 3, 5), floats(sides, 15)] * (gates == 4)
    found = {"outputs": 3 if gates == 4 else 2, "hidden_size": 5, "direction": direction}
    models.check(op_type, inputs, fed=8, **found, **attributes)
    models.check(op_type, [inputs[0][:3], *inputs[1:3]], **found, **attributes)


def test_recurrent_activations_take_their_parameters_in_order(models, floats):
    inputs = [floats(3, 2, 2), floats(1, 12, 2), floats(1, 12, 3)]
    found = {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4], "hidden_size": 3}
    models.check("LSTM", inputs, activations=["HardSigmoid", "Tanh", "LeakyRelu"], **found)


def test_fourier_transforms(models, floats):
    x = floats(2, 7, 2)
    (y,) = models.run(*models.one_node("DFT", [x, 9], inverse=1))
    np.testing.assert_allclose(y @ [1, 1j], np.fft.ifft(x @ [1, 1j], 9), atol=1e-6)
    models.check("DFT", [floats(2, 8, 3, 1)], 17, onesided=1)
    models.check("STFT", [floats(2, 40, 1), 5, floats(16)])


def test_float16_steps_round_once(models, floats):
    x = (floats(3, 300) * 200).astype(np.float16)
    (y,) = models.run(*models.one_node("ReduceL2", [x, [1]], keepdims=0))
    np.testing.assert_array_equal(
        y, np.linalg.norm(x.astype(float), axis=1).astype(np.float16), strict=True
    )
