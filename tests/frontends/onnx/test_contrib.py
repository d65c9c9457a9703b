"""onnxruntime's own ops, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime import quantization

from frontends.onnx import contrib

RANDOM = np.random.default_rng(0)


def f(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def ints(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)


def u8(*shape):
    return ints(np.uint8, *shape)


def weights(*shape):
    """Within 7 bits, where onnxruntime's 16-bit sums on some CPUs cannot saturate."""
    return ints(np.int8, *shape) // 2


def q(scale, zero, dtype=np.uint8):
    return np.float32(scale), dtype(zero)


i32 = np.int32
X, IMAGE, KERNEL = f(2, 3, 8), f(2, 3, 6, 5), f(4, 3, 3, 2)
MASK, TABLES = i32([[1, 1, 1, 0, 1], [0, 1, 1, 1, 1]]), [f(9, 8), f(9, 8)]
GROUPED = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
CACHE = [f(2, 2, 6, 16), f(2, 2, 6, 16)]
# The op, its inputs and its attributes.
CASES = [
    ("FusedConv", [IMAGE, KERNEL, f(4), f(2, 4, 4, 4)], {"activation": "Relu"}),
    ("FusedConv", [IMAGE, KERNEL], {"activation": "Clip", "activation_params": [-1.0, 0.5]}),
    ("FusedConv", [IMAGE, KERNEL], {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]}),
    ("FusedGemm", [f(3, 5), f(4, 5), f(4)],
     {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1}),
    ("FusedMatMul", [f(5, 2, 3), f(2, 4, 5)],
     {"transA": 1, "transBatchA": 1, "transB": 1, "alpha": 0.3}),
    ("TransposeMatMul", [f(5, 3), f(5, 4)], {"transA": 1}),
    ("Gelu", [X], {}),
    ("BiasGelu", [X, f(8)], {}),
    ("FastGelu", [X, f(8)], {}),
    ("QuickGelu", [X], {"alpha": 1.0}),
    ("SkipLayerNormalization", [X, f(3, 8), f(8), f(8), f(8)], {"epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", [X, f(2, 3, 8), f(8), f(8)], {"epsilon": 0.1}),
    ("SimplifiedLayerNormalization", [X, f(8)], {"epsilon": 0.1}),
    ("LayerNormalization", [X, f(8), f(8)], {"opset": 14}),
    ("EmbedLayerNormalization", [MASK * 4, MASK, f(5, 8), f(7, 8), f(2, 8), f(8), f(8), MASK],
     {"outputs": 3}),
    ("EmbedLayerNormalization", [MASK, None, f(5, 8), f(7, 8), None, f(8), f(8), None, MASK * 6],
     {"outputs": 2}),
    ("Attention", [X, f(8, 22), f(22), i32([2, 3])],
     {"num_heads": 2, "qkv_hidden_sizes": [6, 6, 10]}),
    ("Attention", [X, f(8, 24), f(24), i32([2, 3, 0, 1]), None, f(1, 2, 3, 3)], {"num_heads": 2}),
    ("Attention", [X, f(8, 24), f(24), MASK, f(2, 2, 2, 2, 4)],
     {"num_heads": 2, "unidirectional": 1, "outputs": 2}),
    ("QAttention", [u8(2, 5, 8), weights(8, 24), f(24), np.float32(0.01), f(24) / 99, MASK,
      np.uint8(120)], {"num_heads": 2}),
    ("MultiHeadAttention", [X, f(2, 5, 8), f(2, 5, 6), f(22), MASK],
     {"num_heads": 2, "scale": 0.3}),
    ("MultiHeadAttention", [X, f(2, 2, 5, 4), f(2, 2, 5, 4)], {"num_heads": 2}),
    ("MultiHeadAttention", [X, X * 2, X + 1, None, None, f(2, 1, 3, 5), f(2, 2, 2, 4),
      f(2, 2, 2, 4)], {"num_heads": 2, "unidirectional": 1, "outputs": 3}),
    ("RotaryEmbedding", [f(2, 3, 32), np.int64([4]), *TABLES], {}),
    ("RotaryEmbedding", [f(2, 2, 5, 20), np.int64(MASK * 7), *TABLES],
     {"interleaved": 1, "rotary_embedding_dim": 16, "num_heads": 2}),
    ("GroupQueryAttention", [f(2, 5, 128), None, None, None, None, i32([4, 4]), i32(5), *TABLES],
     GROUPED | {"do_rotary": 1, "local_window_size": 2}),
    ("GroupQueryAttention", [f(2, 1, 64), f(2, 1, 32), f(2, 1, 32), *CACHE, i32([6, 3]), i32(7),
      *TABLES], GROUPED | {"do_rotary": 1, "softcap": 2.0}),
    ("GroupQueryAttention", [f(1, 2, 64), f(1, 2, 32), f(1, 2, 32), CACHE[0][:1], CACHE[1][:1],
      i32([3]), i32(4)], GROUPED),
    ("QuantizeLinear", [X, *q(0.001, 9, np.int16)], {}),
    ("DequantizeLinear", [u8(3, 2), *q(0.1, 9)], {}),
    ("QLinearAdd", [u8(3, 5), *q(0.1, 9), u8(5), *q(0.07, 0), *q(0.21, 30)], {}),
    ("QLinearMul", [u8(3, 5), *q(0.1, 99), u8(3, 1), *q(0.07, 120), *q(1.1, 130)], {}),
    ("QLinearSigmoid", [u8(3, 5), *q(0.03, 99), *q(1 / 256, 0)], {}),
    ("QLinearLeakyRelu", [weights(3, 5), *q(0.1, 9, np.int8), *q(0.07, -5, np.int8)],
     {"alpha": 0.3}),
    ("QLinearSoftmax", [u8(2, 3, 4), *q(0.02, 99), *q(1 / 256, 0)], {"axis": 1, "opset_": 11}),
    ("QLinearAveragePool", [u8(1, 5, 6, 3), *q(0.1, 9), *q(0.09, 3)],
     {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "channels_last": 1}),
    ("QLinearGlobalAveragePool", [u8(2, 3, 5, 4), *q(0.1, 9), *q(0.09, 3)], {}),
    ("QLinearConcat", [*q(0.11, 20), u8(2, 3), *q(0.1, 9), u8(2, 4), *q(0.05, 99)], {"axis": -1}),
    ("QLinearWhere", [f(2, 3) > 0, u8(2, 3), *q(0.1, 9), u8(2, 3), *q(0.05, 99), *q(0.11, 50)], {}),
    ("QLinearConv", [u8(1, 5, 6, 3), *q(0.1, 99), weights(4, 3, 2, 2), *q(0.01, 0, np.int8),
      *q(0.3, 120)], {"channels_last": 1}),
    ("QEmbedLayerNormalization",
     [MASK * 4, MASK, u8(5, 8), u8(7, 8), u8(2, 8), u8(8), u8(8), MASK, *abs(f(5)), *u8(5)],
     {"outputs": 2}),
    ("NhwcMaxPool", [u8(1, 5, 6, 3)], {"kernel_shape": [2, 3]}),
    ("QGemm", [u8(3, 5), *q(0.1, 99), weights(4, 5), abs(f(4)) / 99, np.zeros(4, "i1"),
      i32([900, -900, 0, 5]), *q(0.3, 120)], {"transB": 1}),
    ("QGemm", [u8(5, 3), *q(0.1, 99), u8(5, 4), *q(0.01, 120)], {"transA": 1, "alpha": 0.5}),
    ("MatMulIntegerToFloat", [u8(2, 3, 5), weights(5, 4), np.float32(0.1), f(4), np.uint8(99),
      None, f(4)], {}),
    ("DynamicQuantizeMatMul", [X, weights(8, 4), f(4), np.int8([1, 0, -2, 3]), f(4)], {}),
    ("MatMulNBits", [f(2, 3, 40), u8(5, 3, 8), f(15), u8(10), None, f(5)],
     {"K": 40, "N": 5, "block_size": 16, "bits": 4}),
    ("MatMulNBits", [f(3, 32), u8(5, 2, 16), f(5, 2)],
     {"K": 32, "N": 5, "block_size": 16, "bits": 8}),
    ("MatMulNBits", [f(3, 32), u8(5, 2, 8), f(10), f(10)],
     {"K": 32, "N": 5, "block_size": 16, "bits": 4}),
    ("GatherBlockQuantized", [u8(6, 24), np.int64([[5, -2]]), f(6, 3), u8(6, 2)],
     {"block_size": 16, "fed": 0}),
    ("GatherBlockQuantized", [(weights(6, 20) // 8).astype(ml_dtypes.int4), i32([5, 0]), f(6, 2)],
     {"block_size": 16, "fed": 0}),
]  # fmt: skip


def contrib_node(models, op, inputs, attributes):
    own = {name: value for name, value in attributes.items() if name != "opset_"}
    model, feeds = models.one_node(op, inputs, **own)
    if "opset_" in attributes:
        model.graph.node[0].attribute.append(helper.make_attribute("opset", attributes["opset_"]))
    if (contrib.DOMAIN, op) in contrib.DEFINITIONS:
        model.graph.node[0].domain = contrib.DOMAIN
        model.opset_import.append(helper.make_opsetid(contrib.DOMAIN, 1))
    return model, feeds


def test_every_op_has_a_case():
    assert {op for _, op in contrib.DEFINITIONS} == {op for op, *_ in CASES}


@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES, ids=[op for op, *_ in CASES])
def test_an_op_matches(models, op, inputs, attributes):
    models.match(*contrib_node(models, op, inputs, attributes))


def test_an_option_with_no_form_is_refused_by_name(models):
    attributes = {"num_heads": 2, "do_rotary": 1}
    model, _ = contrib_node(models, "Attention", [X, f(8, 24), f(24)], attributes)
    assert "its do_rotary is not supported" in models.problems(model)[0]


NETWORK = """g (float[2, 3, 6, 5] x) => (float[2, 4] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, k, kb)
    r = Relu(c)
    s = Add(r, x)
    p = GlobalAveragePool(s)
    v = Flatten(p)
    g = Gemm(v, w, b)
    y = Sigmoid(g)
}"""


@pytest.mark.parametrize("tool", ["optimiser", "quantiser"])
def test_a_file_that_onnxruntime_saved(models, tmp_path, tool):
    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": IMAGE}])

        def get_next(self):
            return next(self.feeds, None)

    model = models.parse(NETWORK, k=f(3, 3, 3, 3) / 4, kb=f(3), w=f(3, 4), b=f(4))
    del model.opset_import[1]
    saved = str(tmp_path / "saved.onnx")
    if tool == "quantiser":
        form, kind = quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8
        quantization.quantize_static(model, saved, Samples(), form, None, False, False, kind, kind)
    else:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = saved
        onnxruntime.InferenceSession(model.SerializeToString(), options)
    model = onnx.load(saved)
    assert sum(node.domain == contrib.DOMAIN for node in model.graph.node) >= 2
    models.match(model, {"x": IMAGE})
