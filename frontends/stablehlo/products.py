"""Matrix products and convolutions."""

import string
from collections.abc import Sequence

from dialects.nn import Value, isa
from frontends.stablehlo.reader import Op
from frontends.stablehlo.tensors import Context, Handler, Tensor, held_type
from frontends.tensor_ops import inverse

Pairs = Sequence[tuple[int, int]]


def _product(op: Op, x: Tensor, y: Tensor, batch: Pairs, summed: Pairs) -> Value:
    builder, dtype = x.builder, held_type(op)
    left = list(string.ascii_letters[: x.rank])
    right = list(string.ascii_letters[x.rank : x.rank + y.rank])
    for axis, other in [*batch, *summed]:
        right[other] = left[axis]
    out = [left[axis] for axis, _ in batch]
    out += [letter for letter in left + right if (letter in left) != (letter in right)]
    equation = f"{''.join(left)},{''.join(right)}->{''.join(out)}"
    work = "int32" if dtype == "bool" else dtype
    operands = [builder.convert(operand.dense, work) for operand in (x, y)]
    return builder.convert(builder.contract(equation, *operands), dtype)


def _dot_general(context: Context, op: Op, x: Tensor, y: Tensor) -> Value:
    axes = op["dot_dimension_numbers"]
    batch = list(zip(axes.lhs_batching_dimensions, axes.rhs_batching_dimensions))
    summed = list(zip(axes.lhs_contracting_dimensions, axes.rhs_contracting_dimensions))
    return _product(op, x, y, batch, summed)


def _dot(context: Context, op: Op, x: Tensor, y: Tensor) -> Value:
    return _product(op, x, y, [], [(x.rank - 1, 0)])


def _convolution(context: Context, op: Op, image: Tensor, kernel: Tensor) -> Value:
    builder, axes, dtype = context.builder, op["dimension_numbers"], held_type(op)
    count = image.rank - 2
    strides, spread, dilations = (
        tuple(op.attributes.get(name, [1] * count))
        for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    padding = op["padding"].tolist() if "padding" in op.attributes else [[0, 0]] * count

    x = builder.transpose(
        builder.convert(image.dense, dtype),
        [axes.input_batch_dimension, *axes.input_spatial_dimensions, axes.input_feature_dimension],
    )
    low, high = ([0, *(pair[side] for pair in padding), 0] for side in (0, 1))
    x = builder.pad(x, low, high, [0, *(gap - 1 for gap in spread), 0])
    groups = op["batch_group_count"] * op["feature_group_count"]
    if op["batch_group_count"] > 1:
        x = builder.reshape(x, [groups, x.shape[0] // groups, *x.shape[1:]])
        x = builder.transpose(x, [*range(1, count + 2), 0, count + 2])
    else:
        x = builder.reshape(x, [*x.shape[:-1], groups, x.shape[-1] // groups])

    features = [axes.kernel_input_feature_dimension, axes.kernel_output_feature_dimension]
    w = builder.convert(kernel.dense, dtype)
    w = builder.transpose(w, [*axes.kernel_spatial_dimensions, *features])
    flipped = [axis for axis, flip in enumerate(op.attributes.get("window_reversal", [])) if flip]
    w = builder.apply(isa.Reverse(tuple(flipped)), w)
    if groups == 1:
        w = builder.reshape(w, [*w.shape[:-2], 1, *w.shape[-2:]])
    else:
        w = builder.reshape(w, [*w.shape[:-1], groups, w.shape[-1] // groups])
        w = builder.transpose(w, [*range(count), count + 1, count, count + 2])

    y = builder.apply(isa.Conv(strides, dilations), x, w)
    y = builder.reshape(y, [*y.shape[:-2], y.shape[-2] * y.shape[-1]])
    order = [axes.output_batch_dimension, *axes.output_spatial_dimensions]
    return builder.transpose(y, inverse([*order, axes.output_feature_dimension]))


HANDLERS: dict[str, Handler] = {
    "dot_general": _dot_general,
    "dot": _dot,
    "convolution": _convolution,
}
