"""Random bits, and the 64-bit words that their keys and counters are made of."""

import dataclasses
import functools
import math
from collections.abc import Sequence

from dialects.nn import Value
from frontends.refusals import Unsupported
from frontends.stablehlo.reader import Op
from frontends.stablehlo.tensors import Context, Handler, Result, Tensor, as_tensor, held_type
from frontends.tensor_ops import NARROWER, lazy_iota, slice_axis

_WORD_BY_WORD = {"and", "or", "xor", "reshape", "slice", "concatenate", "broadcast_in_dim"}
_SHIFTS = {"shift_left", "shift_right_logical"}


def threefry(*words: Tensor) -> list[Tensor]:
    """Both words of each block, in place of the rounds that JAX writes out."""
    builder, values = words[0].builder, [word.compact for word in words]
    shape = max((word.shape for word in words), key=len)
    return [Tensor.of(builder.map(f"threefry{half}", *values), shape) for half in (0, 1)]


def _high(x: Tensor) -> Tensor:
    return x.high or _zeros(x)


def _zeros(x: Tensor) -> Tensor:
    return Tensor.of(x.builder.scalar(0, x.dtype), x.shape)


def _join(low: Result, high: Result | None) -> Tensor:
    return dataclasses.replace(as_tensor(low), high=high and as_tensor(high))


def needs_both_words(op: Op, operands: Sequence[Tensor]) -> bool:
    """Whether holding a 64-bit value in 32 bits would change what `op` computes."""
    if op.name == "bitcast_convert":
        return op.types[0].dtype in NARROWER or op.operand_types[0].dtype in NARROWER
    if op.name in _SHIFTS and op.types[0].dtype == "uint64":
        return True
    return op.name != "rng_bit_generator" and any(x.high for x in operands)


def on_both_words(handler: Handler, context: Context, op: Op, *operands: Tensor) -> Tensor:
    x, builder, dtype = operands[0], context.builder, op.types[0].dtype
    lows = [_join(operand, None) for operand in operands]

    def apply(*words: Tensor) -> Result:
        result = handler(context, op, *words)
        assert not isinstance(result, Sequence)
        return result

    if op.name in _WORD_BY_WORD or (op.name == "convert" and dtype in ("uint64", "int64")):
        return _join(apply(*lows), apply(*map(_high, operands)))
    if op.name == "convert" and "int" in dtype:
        return _join(apply(*lows), None)
    if op.name in _SHIFTS and operands[1].number == 32:
        return _join(_zeros(x), lows[0]) if op.name == "shift_left" else _high(x)
    if op.name == "bitcast_convert" and "int" in x.dtype and "int" in dtype:
        if op.shape == x.shape:
            return _join(apply(*lows), x.high and apply(x.high))
        if dtype == "uint64" and x.shape[-1] == 2:
            pair = builder.convert(x.dense, "uint32")
            low, high = (slice_axis(pair, x.rank - 1, at, at + 1) for at in (0, 1))
            return _join(builder.reshape(low, op.shape), builder.reshape(high, op.shape))
        if x.dtype == dtype == "uint32":
            words = [builder.reshape(word.dense, (*x.shape, 1)) for word in (x, _high(x))]
            return Tensor.of(builder.concat(words, x.rank))
    raise Unsupported(f"{op.name} needs all 64 bits of a number", "Compute with 32-bit types")


def _rng_bit_generator(context: Context, op: Op, state: Tensor) -> list[Tensor]:
    """Threefry of a key and a counter, whichever algorithm is named: StableHLO fixes none."""
    builder, (shape, dtype) = context.builder, op.types[1]
    if op.types[0].dtype != "uint64" or "int" not in dtype:
        cause = "rng_bit_generator needs a uint64 state and gives integers"
        raise Unsupported(cause, "Use Threefry keys, which are JAX's default")
    key0, counter0, key1, counter1 = (
        builder.reshape(slice_axis(words.dense, 0, at, at + 1), ())
        for words in (state, _high(state))
        for at in (0, 1)
    )

    def advanced(amount: Value) -> list[Value]:
        low = counter0 + amount
        return [low, counter1 + builder.convert(builder.map("lt", low, counter0), "uint32")]

    steps = [
        lazy_iota(builder, shape, axis, "uint32") * math.prod(shape[axis + 1 :])
        for axis in range(len(shape))
    ]
    position = functools.reduce(Value.__add__, steps) if steps else builder.scalar(0, "uint32")
    low, high = threefry(*map(Tensor.of, [key0, key1, *advanced(position)]))
    bits = builder.convert(low.compact, held_type(op, 1))
    new_state = [
        builder.concat(
            [
                slice_axis(words.dense, 0, 0, 1),
                builder.reshape(counter, (1,)),
                slice_axis(words.dense, 0, 2, state.shape[0]),
            ],
            0,
        )
        for words, counter in zip(
            (state, _high(state)), advanced(builder.scalar(math.prod(shape), "uint32"))
        )
    ]
    return [_join(*new_state), _join(bits, high if dtype == "uint64" else None)]


HANDLERS: dict[str, Handler] = {"rng_bit_generator": _rng_bit_generator}
