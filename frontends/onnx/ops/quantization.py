"""Linear quantisation, and the products that work on quantised integers."""

from typing import Any

import numpy as np

from dialects.nn import Value, isa
from frontends.onnx.definition import Family, Node
from frontends.onnx.errors import require
from frontends.onnx.ops.common import along, axis_in, clamp, cut, repeat, reshape
from frontends.onnx.ops.convolution import conv
from frontends.onnx.ops.products import matmul
from frontends.onnx.tensors import Item, Tensor, numpy_type

ops = Family("Quantisation")


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the whole tensor, for each slice, or for each block."""
    if parameter.spec.size == 1:
        return reshape(parameter)
    axis = axis_in(x.rank, axis)
    if block_size:
        return cut(repeat(parameter, axis, min(block_size, x.shape[axis])), axis, 0, x.shape[axis])
    cause = (
        f"a scale or zero point {list(parameter.shape)} does not fit axis {axis} of {list(x.shape)}"
    )
    require(parameter.shape == (x.shape[axis],), cause)
    return along(parameter, axis, x.rank)


def centred(x: Value, zero: Value | None) -> Value:
    wide = x.builder.convert(x, "int32")
    return wide - x.builder.convert(zero, "int32") if zero else wide


def rounded(steps: Value, zero: Value | None, dtype: str) -> Value:
    b, limits = steps.builder, np.iinfo(isa.DTYPES[dtype])
    whole = b.map("round", b.convert(steps, "float32"))
    shifted = whole + b.convert(zero, "float32") if zero else whole
    return b.convert(clamp(shifted, limits.min, limits.max), dtype)


@ops.define("QuantizeLinear", note="to integers of 8 or 16 bits")
def quantize(
    node: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    b = node.b
    dtype = zero.dtype if zero else b.held(numpy_type(output_dtype)) if output_dtype else "uint8"
    working = b.held(numpy_type(precision)) if precision else scale.dtype
    working = working if working in isa.FLOATS else "float32"
    steps = b.convert(x, working) / _spread(b.convert(scale, working), x, axis, block_size)
    return rounded(steps, zero and _spread(zero, x, axis, block_size), dtype)


@ops.define("DequantizeLinear", note="4-bit and 8-bit float types only as constants")
def dequantize(
    node: Node,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    b = node.b
    steps = b.convert(centred(x, zero and _spread(zero, x, axis, block_size)), "float32")
    y = steps * _spread(b.convert(scale, "float32"), x, axis, block_size)
    return b.tensor(y, numpy_type(output_dtype) if output_dtype else isa.DTYPES[scale.dtype])


def _per_row(parameter: Value) -> Value:
    size = parameter.spec.size
    return reshape(parameter, size, 1) if parameter.rank == 1 and size > 1 else parameter


@ops.define("MatMulInteger")
def matmul_integer(
    node: Node, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    return matmul(node, centred(x, x_zero and _per_row(x_zero)), centred(y, y_zero))


@ops.define("QLinearMatMul", in_float32=True)
def quantized_matmul(node: Node, *inputs: Value) -> Value:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    sums = node.b.convert(matmul_integer(node, x, y, x_zero, y_zero), "float32")
    return rounded(
        sums * (_per_row(x_scale) * y_scale / _per_row(scale)), _per_row(zero), zero.dtype
    )


@ops.define("ConvInteger")
def conv_integer(
    node: Node,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    x, w = centred(x, x_zero and reshape(x_zero)), centred(w, w_zero and _spread(w_zero, w, 0))
    return conv(node, x, w, **attributes)


@ops.define("QLinearConv")
def quantized_conv(node: Node, *inputs: Item, **attributes: Any) -> Value:
    values = [node.b.value(item) for item in inputs if isinstance(item, Tensor)]
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = values
    sums = conv_integer(node, x, w, x_zero, w_zero, **attributes)
    sums = sums + along(bias[0], 1, sums.rank) if bias else sums
    factor = reshape(x_scale) * _spread(w_scale, sums, 1) / reshape(scale)
    return rounded(node.b.convert(sums, "float32") * factor, reshape(zero), zero.dtype)
