"""Products, activations and normalisations that onnxruntime joins into one node."""

from collections.abc import Sequence
from typing import Any

from dialects.nn import Value
from frontends.onnx.definition import Family, Node
from frontends.onnx.ops import activations
from frontends.onnx.ops.common import clamp, one_of, total
from frontends.onnx.ops.convolution import conv
from frontends.onnx.ops.normalization import layer_normalization, rms_normalization
from frontends.onnx.ops.products import gemm, matmul
from frontends.onnx.ops.recurrent import ACTIVATIONS
from frontends.tensor_ops import move_axes, take

ops = Family("Fused")


def _activated(node: Node, x: Value, name: str, given: dict[str, float]) -> Value:
    known = ACTIVATIONS | {"selu": (activations.selu, ("alpha", "gamma"))}
    function, keys = known[one_of("activation", name.lower(), *known)]
    return function(node, x, **{key: given[key] for key in keys if key in given})


@ops.define("FusedConv", in_float32=True)
def fused_conv(
    node: Node,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Value:
    y = conv(node, x, w, bias, **geometry)
    y = y + residual if residual else y
    if activation == "Clip":
        return clamp(y, *activation_params)
    given: dict[str, float] = dict(zip(("alpha", "beta"), activation_params))
    return _activated(node, y, activation, given) if activation else y


@ops.define("FusedGemm", in_float32=True)
def fused_gemm(node: Node, *operands: Value, activation: str = "", **attributes: Any) -> Value:
    own = [name for name in attributes if name.startswith("activation_")]
    given = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    y = gemm(node, *operands, **attributes)
    return _activated(node, y, activation, given) if activation else y


@ops.define("FusedMatMul", "TransposeMatMul", in_float32=True)
def fused_matmul(
    node: Node,
    x: Value,
    y: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        x = move_axes(x, [0], x.rank - 2) if rows_first else x
        return move_axes(x, [x.rank - 1], x.rank - 2) if transposed and x.rank > 1 else x

    product = matmul(node, arranged(x, transBatchA, transA), arranged(y, transBatchB, transB))
    return product if alpha == 1 else product * alpha


@ops.define("Gelu", "BiasGelu", "FastGelu", in_float32=True)
def gelu(node: Node, x: Value, bias: Value | None = None) -> Value:
    approximate = "tanh" if node.proto.op_type == "FastGelu" else "none"
    return activations.gelu(node, x + bias if bias else x, approximate=approximate)


@ops.define("QuickGelu", in_float32=True)
def quick_gelu(node: Node, x: Value, *, alpha: float = 1.702) -> Value:
    return x * node.b.map("logistic", x * alpha)


@ops.define("SkipLayerNormalization", in_float32=True)
def skip_layer_normalization(
    node: Node,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    x = x + bias + skip if bias else x + skip
    return *layer_normalization(node, x, scale, shift, epsilon=epsilon), x


@ops.define("SkipSimplifiedLayerNormalization", in_float32=True, note="without its statistics")
def skip_rms_normalization(
    node: Node,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value | None, ...]:
    x = x + bias + skip if bias else x + skip
    return rms_normalization(node, x, scale, epsilon=epsilon), None, None, x


@ops.define("EmbedLayerNormalization", in_float32=True)
def embed_layer_normalization(
    node: Node,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    b, (batch, length) = node.b, ids.shape
    x = take(words, ids, 0) + take(places, positions or b.iota([1, length], 1), 0)
    x = x + take(segments, segment_ids, 0) if segments and segment_ids else x
    lengths = total(mask, [1]) if mask else b.broadcast(b.scalar(0, "int32"), [batch])
    y = layer_normalization(node, x, scale, shift, epsilon=epsilon)[0]
    return y, b.reshape(lengths, [batch]), x
