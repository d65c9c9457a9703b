"""Random ops as functions of a key, so that the host, the wafer and a resumed run agree."""

import math
import zlib
from typing import Any

from frontends.extras import require

tf = require("tensorflow")
_xla = require("tensorflow.compiler.tf2xla.ops.gen_xla_ops")

_THREEFRY = 2
_DISTRIBUTIONS = {
    "RandomUniform": "uniform",
    "RandomUniformInt": "integer",
    "RandomStandardNormal": "normal",
    "TruncatedNormal": "truncated",
    "StatelessRandomUniformV2": "uniform",
    "StatelessRandomUniformIntV2": "integer",
    "StatelessRandomNormalV2": "normal",
    "StatelessTruncatedNormalV2": "truncated",
}


def is_random(op: Any) -> bool:
    if op.type not in _DISTRIBUTIONS:
        return False
    return not _stateless(op) or op.inputs[1].op.type == "StatelessRandomGetKeyCounter"


def _stateless(op: Any) -> bool:
    return op.type.startswith("Stateless")


def draw(op: Any, inputs: list[Any], seed: Any, step: Any) -> Any:
    """Stands in for `op`. An op with no seed tensor is keyed by `seed`, its name and `step`."""
    if _stateless(op):
        key, stream = tf.cast(inputs[1].op.inputs[0], tf.uint32), tf.constant(0, tf.uint32)
    else:
        name = tf.constant(zlib.crc32(op.name.encode()), tf.uint32)
        key, stream = tf.stack([seed, name]), tf.cast(step, tf.uint32)
    counter = tf.stack([tf.constant(0, tf.uint32), stream])
    state = tf.bitcast(tf.stack([key, counter]), tf.uint64)
    wide = _xla.xla_rng_bit_generator(_THREEFRY, state, inputs[0], dtype=tf.uint64)[1]
    bits = tf.ensure_shape(tf.cast(wide, tf.uint32), op.outputs[0].shape)

    distribution, dtype = _DISTRIBUTIONS[op.type], op.outputs[0].dtype
    if distribution == "integer":
        low, high = inputs[-2:]
        return low + tf.cast(bits % tf.cast(high - low, tf.uint32), dtype)
    # As many bits as the type's mantissa holds, so that the result stays below 1.
    kept = {tf.bfloat16: 7, tf.float16: 10}.get(dtype, 23) if distribution == "uniform" else 23
    uniform = tf.cast(tf.bitwise.right_shift(bits, 32 - kept), tf.float32) * 2.0**-kept
    if distribution == "uniform":
        return tf.cast(uniform, dtype)
    reach = math.erf(2 / math.sqrt(2)) if distribution == "truncated" else 1.0
    centered = 2 * uniform + (2.0**-kept - 1)
    return tf.cast(math.sqrt(2) * tf.math.erfinv(reach * centered), dtype)
