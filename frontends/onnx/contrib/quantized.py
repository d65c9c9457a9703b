"""onnxruntime's ops on quantised tensors. Most work in float32 and round their result once."""

import dataclasses
from typing import Any

import numpy as np

from dialects.nn import Value
from frontends.onnx.contrib import fused
from frontends.onnx.contrib.common import require_unused
from frontends.onnx.definition import Family, Node
from frontends.onnx.errors import require
from frontends.onnx.ops import activations, pooling, quantization
from frontends.onnx.ops.common import axis_in, channels_first, channels_last, one_of, reshape
from frontends.onnx.ops.indexing import gather
from frontends.onnx.ops.products import matmul
from frontends.onnx.ops.quantization import centred, matmul_integer, rounded
from frontends.onnx.tensors import Item, Tensor
from frontends.tensor_ops import where

ops = Family("Quantised")
ops.ops |= {name: quantization.ops.ops[name] for name in ("QuantizeLinear", "DequantizeLinear")}


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return x.builder.convert(centred(x, zero and reshape(zero)), "float32") * reshape(scale)


def _stored(x: Value, scale: Value, zero: Value | None, dtype: str) -> Value:
    return rounded(x / reshape(scale), zero and reshape(zero), dtype)


@ops.define("QLinearAdd", "QLinearMul")
def binary(
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y: Value,
    y_scale: Value,
    y_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    function = node.proto.op_type.removeprefix("QLinear").lower()
    result = node.b.map(function, _real(x, x_scale, x_zero), _real(y, y_scale, y_zero))
    return _stored(result, scale, zero, x.dtype)


def _softmax(node: Node, x: Value, *, axis: int = -1, opset: int = 13) -> Value:
    return activations.softmax(dataclasses.replace(node, opset=opset), x, axis=axis)


_UNARY = {
    "QLinearSigmoid": lambda node, x: node.b.map("logistic", x),
    "QLinearLeakyRelu": activations.leaky_relu,
    "QLinearSoftmax": _softmax,
    "QLinearAveragePool": pooling.average_pool,
    "QLinearGlobalAveragePool": pooling.global_average_pool,
}


@ops.define(*_UNARY)
def unary(
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    **attributes: Any,
) -> Value:
    turned, real = attributes.pop("channels_last", 0), _real(x, x_scale, x_zero)
    y = _UNARY[node.proto.op_type](node, channels_first(real) if turned else real, **attributes)
    return _stored(channels_last(y) if turned else y, scale, zero, x.dtype)


@ops.define("QLinearConcat")
def concat(node: Node, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    parts = [_real(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return _stored(node.b.concat(parts, axis_in(parts[0].rank, axis)), scale, zero, zero.dtype)


@ops.define("QLinearWhere")
def select(node: Node, condition: Value, *inputs: Value) -> Value:
    scale, zero = inputs[6:]
    chosen = where(condition, _real(*inputs[:3]), _real(*inputs[3:6]))
    return _stored(chosen, scale, zero, zero.dtype)


@ops.define("QLinearConv")
def conv(node: Node, x: Value, *inputs: Item, **attributes: Any) -> Value:
    turned = attributes.pop("channels_last", 0)
    image = node.b.tensor(channels_first(x) if turned else x)
    y = quantization.quantized_conv(node, image, *inputs, **attributes)
    return channels_last(y) if turned else y


@ops.define("NhwcMaxPool")
def max_pool(node: Node, x: Value, **attributes: Any) -> Value:
    return channels_last(pooling.max_pool(node, channels_first(x), **attributes)[0])


@ops.define("QGemm")
def gemm(
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    b = node.b
    x, y = (b.transpose(m, (1, 0)) if turned else m for m, turned in ((x, transA), (y, transB)))
    sums = matmul_integer(node, x, y, x_zero, y_zero)
    real = b.convert(sums + bias if bias else sums, "float32") * (x_scale * y_scale * alpha)
    return (
        _stored(real, scale, zero, x_zero.dtype if zero is None else zero.dtype) if scale else real
    )


@ops.define("MatMulIntegerToFloat", in_float32=True)
def scaled_product(
    node: Node,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    sums = matmul(node, centred(x, x_zero), centred(y, y_zero))
    real = node.b.convert(sums, "float32") * (x_scale * y_scale)
    return real + bias if bias else real


@ops.define("DynamicQuantizeMatMul", in_float32=True)
def dynamic_product(
    node: Node,
    x: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    b = node.b
    low, high = (b.map(side, b.reduce(side, x, range(x.rank)), 0) for side in ("min", "max"))
    scale = where(b.map("eq", high, low), 1.0, (high - low) / 255)
    zero = rounded(-low / scale, None, "uint8")
    return scaled_product(
        node, _stored(x, scale, zero, "uint8"), y, scale, y_scale, zero, y_zero, bias
    )


@ops.define("QEmbedLayerNormalization")
def embed_layer_normalization(
    node: Node, ids: Value, segment_ids: Value | None, *inputs: Item, **attributes: Any
) -> tuple[Value, ...]:
    """Five tables, the mask, and then the tables' scales and their zero points."""
    given = [node.b.value(x) if isinstance(x, Tensor) else None for x in inputs]
    triples = zip(given[:5], given[6:11], given[11:], strict=True)
    tables: list[Any] = [x and scale and _real(x, scale, zero) for x, scale, zero in triples]
    return fused.embed_layer_normalization(
        node, ids, segment_ids, *[*tables, given[5]], **attributes
    )


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, with the low bits of each byte first."""
    shifts = np.arange(0, 8, one_of("bits", bits, 2, 4, 8), dtype=np.uint8)
    return ((packed[..., None] >> shifts) & (2**bits - 1)).reshape(*packed.shape[:-1], -1)


def _folded(node: Node, array: np.ndarray, position: int) -> Value:
    """A dequantised weight, under the name of the input that it came from."""
    source = node.inputs[position]
    return node.b.constant(array, source.name if isinstance(source, Tensor) else "")


@ops.define("MatMulNBits", in_float32=True, note="the weight takes a float's memory")
def matmul_n_bits(
    node: Node,
    x: Value,
    packed: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None = None,
    blocks: np.ndarray | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    # The least accuracy that will do, so float32 always does.
    accuracy_level: int = 0,
    **others: object,
) -> Value:
    require_unused(**others)
    steps = _unpacked(packed.reshape(N, -1), bits)[:, :K].astype(np.float32)
    require(steps.shape[1] == K, f"its weight has fewer than {K} rows")
    blocks = np.arange(K) // block_size if blocks is None else blocks[:K]
    if zeros is None:
        steps -= 2 ** (bits - 1)
    else:
        rows = zeros.reshape(N, -1)
        steps -= (_unpacked(rows, bits) if rows.dtype == np.uint8 else rows)[:, blocks]
    steps *= scales.reshape(N, -1).astype(np.float32)[:, blocks]
    y = matmul(node, x, _folded(node, steps.T, 1))
    return y + bias if bias else y


@ops.define("GatherBlockQuantized", note="the table takes a float's memory")
def gather_block_quantized(
    node: Node,
    table: np.ndarray,
    indices: Value,
    scales: np.ndarray,
    zeros: np.ndarray | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis, packed = axis_in(table.ndim, quantize_axis), table.dtype == np.uint8
    steps = (_unpacked(table, bits) if packed else table).astype(np.float32)
    blocks = np.arange(steps.shape[axis]) // block_size
    if zeros is not None:
        steps -= (_unpacked(zeros, bits) if packed else zeros).astype(np.float32).take(blocks, axis)
    elif packed:
        steps -= 2 ** (bits - 1)
    steps *= scales.astype(np.float32).take(blocks, axis)
    return gather(node, _folded(node, steps, 0), indices, axis=gather_axis)
