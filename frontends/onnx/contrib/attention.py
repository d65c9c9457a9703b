"""onnxruntime's attention ops. Inside them, a tensor is [batch, head, position, feature]."""

import math
from typing import Any

import numpy as np

from dialects.nn import Value, isa
from frontends.onnx.contrib.common import require_unused
from frontends.onnx.contrib.quantized import scaled_product
from frontends.onnx.definition import Family, Ints, Node
from frontends.onnx.errors import require
from frontends.onnx.ops.common import (
    along,
    cut,
    pad_axis,
    pick,
    positions,
    repeat,
    reshape,
    stack,
    total,
    unsqueeze,
)
from frontends.onnx.ops.layout import split_into
from frontends.onnx.ops.products import matmul
from frontends.onnx.tensors import Item
from frontends.refusals import Unsupported
from frontends.tensor_ops import move_axes, take, where

ops = Family("Attention")
_LOWEST = float(np.finfo(np.float32).min)


def _heads(x: Value, count: int) -> Value:
    batch, length, width = x.shape
    return move_axes(reshape(x, batch, length, count, width // count), [2], 1)


def _joined(x: Value) -> Value:
    batch, count, length, size = x.shape
    return reshape(move_axes(x, [1], 2), batch, length, count * size)


def _scores(q: Value, k: Value, scale: float) -> Value:
    return q.builder.contract("bhqd,bhkd->bhqk", q, k) * (scale or 1 / math.sqrt(q.shape[3]))


def _attended(scores: Value, v: Value) -> Value:
    b = scores.builder
    powers = b.map("exp", scores - b.reduce("max", scores, [3], keepdims=True))
    return _joined(b.contract("bhqk,bhkd->bhqd", powers / total(powers, [3]), v))


def _unmasked(scores: Value, mask: Value) -> Value:
    """From each sample's count of keys, its ends and then its starts, or a mask of 0 and 1."""
    b, batch, keys = scores.builder, scores.shape[0], positions(scores, 3)
    if mask.rank > 1:
        require(mask.rank < 4, "its mask has more than 3 axes")
        return b.map(
            "gt", reshape(mask, mask.shape[0], 1, math.prod(mask.shape[1:-1]), mask.shape[-1]), 0
        )
    require(mask.shape[0] in (batch, 2 * batch), f"its mask {list(mask.shape)} fits no batch")
    before_end = b.map("lt", keys, along(cut(mask, 0, 0, batch), 0, 4))
    if mask.shape[0] == batch:
        return before_end
    return b.map("and", before_end, b.map("ge", keys, along(cut(mask, 0, batch, 2 * batch), 0, 4)))


def _attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    *,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    **others: object,
) -> Value:
    require_unused(**others)
    b, scores = q.builder, _scores(q, k, scale)
    scores = scores + bias if bias else scores
    if mask:
        scores += where(_unmasked(scores, mask), 0.0, mask_filter_value)
    if unidirectional:
        latest = positions(scores, 2) + (k.shape[2] - q.shape[2])
        scores = where(b.map("le", positions(scores, 3), latest), scores, _LOWEST)
    return _attended(scores, v)


def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints | None = None,
    **options: Any,
) -> tuple[Value, Value | None]:
    parts = split_into(projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    q, k, v = (_heads(part, num_heads) for part in parts)
    if past:
        k, v = (q.builder.concat([pick(past, 0, at), x], 2) for at, x in enumerate((k, v)))
    present = stack([k, v], 0) if k.shape == v.shape else None
    return _attention(q, k, v, mask, bias, **options), present


@ops.define("Attention", in_float32=True, note="no rotary embedding or shared buffer")
def attention(
    node: Node,
    x: Value,
    w: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *others: Item,
    **options: Any,
) -> tuple[Value, Value | None]:
    require_unused(*others)
    projected = matmul(node, x, w)
    projected = projected + bias if bias else projected
    return _self_attention(projected, mask, past, attention_bias, **options)


@ops.define("QAttention", in_float32=True, note="no rotary embedding or shared buffer")
def quantized_attention(
    node: Node,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **options: Any,
) -> tuple[Value, Value | None]:
    projected = scaled_product(node, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return _self_attention(projected, mask, past, None, **options)


@ops.define("MultiHeadAttention", in_float32=True, note="no packed inputs or shared buffer")
def multi_head_attention(
    node: Node,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    *others: Item,
    num_heads: int,
    **options: Any,
) -> tuple[Value, Value, Value]:
    require_unused(*others)
    if not (k and v):
        raise Unsupported("its query, key and value are packed together")
    width = q.shape[2]
    biases = split_into(bias, 0, [width, width, bias.shape[0] - 2 * width]) if bias else [None] * 3
    # Keys and values with heads of their own are cached ones, which have had their bias.
    q, k, v = (
        x if x.rank == 4 else _heads(x + own if own else x, num_heads)
        for x, own in zip((q, k, v), biases)
    )
    if past_k and past_v:
        k, v = node.b.concat([past_k, k], 2), node.b.concat([past_v, v], 2)
    return _attention(q, k, v, mask, attention_bias, **options), k, v


def _rotated(x: Value, places: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """`places` is [batch, position]. Features beyond twice the tables' width stay as they are."""
    b, half = x.builder, cos.shape[1]
    cos, sin = (unsqueeze(take(table, places, 0), 1) for table in (cos, sin))
    spans = [(0, 2 * half, 2), (1, 2 * half, 2)] if interleaved else [(0, half), (half, 2 * half)]
    first, second = (cut(x, 3, *span) for span in spans)
    turned = stack([first * cos - second * sin, second * cos + first * sin], 3 + bool(interleaved))
    return b.concat([reshape(turned, *x.shape[:3], 2 * half), cut(x, 3, 2 * half, x.shape[3])], 3)


@ops.define("RotaryEmbedding", in_float32=True, note="no packed batches")
def rotary_embedding(
    node: Node,
    x: Value,
    places: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    **others: object,
) -> Value:
    require_unused(scale=scale != 1, **others)
    if rotary_embedding_dim:
        cos, sin = (cut(table, 1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    heads = x if x.rank == 4 else _heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if places.rank < 2:
        places = node.b.iota([1, heads.shape[2]], 1) + reshape(places)
    y = _rotated(heads, places, cos, sin, interleaved)
    return y if x.rank == 4 else _joined(y)


@ops.define("GroupQueryAttention", in_float32=True, note="no sinks, norms or quantised cache")
def group_query_attention(
    node: Node,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last_keys: Value,
    total_length: int,
    cos: Value | None = None,
    sin: Value | None = None,
    places: Value | None = None,
    attention_bias: Value | None = None,
    *others: Item,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    causal: int = 1,
    smooth_softmax: int = 0,
    **options: object,
) -> tuple[Value, Value, Value]:
    options = {name: x for name, x in options.items() if not name.endswith("_norm_epsilon")}
    require_unused(*others, causal=not causal, smooth_softmax=smooth_softmax == 1, **options)
    b, (batch, length, _) = node.b, q.shape
    if k and v:
        q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split_into(_heads(q, sum(counts)), 1, counts)
    # A first prompt starts at 0 however it is padded; later tokens end at each sample's last key.
    last = reshape(last_keys, batch, 1)
    starts = last * 0 if length == total_length else last + (1 - length)
    own = starts + b.iota([1, length], 1)
    if do_rotary and cos and sin:
        q, k = (_rotated(x, places or own, cos, sin, rotary_interleaved) for x in (q, k))
    k, v = (_appended(past, x, starts, total_length) for past, x in ((past_k, k), (past_v, v)))
    keys, values = (repeat(x, 1, num_heads // kv_num_heads) for x in (k, v))
    scores = _scores(q, keys, scale)
    scores = b.map("tanh", scores / softcap) * softcap if softcap else scores
    if attention_bias:
        scores += pad_axis(attention_bias, 3, 0, scores.shape[3] - attention_bias.shape[3])
    age = reshape(own, batch, 1, length, 1) - positions(scores, 3)
    seen = b.map("ge", age, 0)
    if local_window_size > 0:
        seen = b.map("and", seen, b.map("lt", age, local_window_size))
    return _attended(where(seen, scores, _LOWEST), values), k, v


def _appended(past: Value | None, new: Value, starts: Value, total_length: int) -> Value:
    """The cache with each sample's new rows from its own start, and zeros after them."""
    b, room = new.builder, max(total_length, past.shape[2] if past else 0)
    offsets = b.iota([1, room], 1) - starts
    inside = b.map("and", b.map("ge", offsets, 0), b.map("lt", offsets, new.shape[2]))
    rows = b.apply(isa.Gather(1), move_axes(new, [2], 1), where(inside, offsets, -1))
    rows = move_axes(rows, [1], 2)
    if not past:
        return rows
    earlier = reshape(b.map("lt", offsets, 0), new.shape[0], 1, room, 1)
    return where(earlier, pad_axis(past, 2, 0, room - past.shape[2]), rows)
