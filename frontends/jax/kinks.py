"""Evaluates nn ops in JAX, with the usual gradients where a function has a kink.

JAX would give half of ReLU's slope at 0, and NaN for the norm of 0. The values stay the same.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from xdsl.ir import SSAValue

from dialects.nn import ComputeOp, ConstantOp, apply_jax, isa, spec_of


def apply_with_kinks(op: ComputeOp, operands: Sequence[Any]) -> Any:
    """At a constant bound, `max(x, bound)` is flat, as ReLU; `max(bound, x)` is not, as clamp."""
    function = _function_of(op)
    if function == "abs":
        return jnp.where(operands[0] == 0, 0, apply_jax(op, operands))
    if function == "sqrt" or (function == "pow" and 0 < (_number(op.operands[1]) or 0) < 1):
        x, *rest = operands
        return jnp.where(x == 0, 0, apply_jax(op, [jnp.where(x == 0, 1, x), *rest]))
    result = apply_jax(op, operands)
    if function not in ("max", "min"):
        return result
    first, second = operands
    if _number(op.operands[1]) is not None:
        return _flat_where(first == second, result)
    if _is_relu6(op):
        return _flat_where((second == 0) | (second == 6), result)
    if _number(op.operands[0]) is not None:
        return jnp.where(first == second, second, result)
    return result


def _function_of(op: Any) -> str:
    """The name of an elementwise function of floats."""
    is_map = isinstance(op, ComputeOp) and isinstance(op.record, isa.Map)
    return op.record.name if is_map and spec_of(op.result).dtype in isa.FLOATS else ""


def _number(value: SSAValue) -> float | None:
    if isinstance(value.owner, ConstantOp) and spec_of(value).size == 1:
        return float(value.owner.weight.values().item())
    return None


def _is_relu6(op: ComputeOp) -> bool:
    """ONNX has no op for it, so exporters write Clip."""
    inner: Any = op.operands[1].owner
    if (_function_of(op), _function_of(inner)) != ("min", "max"):
        return False
    return (_number(inner.operands[0]), _number(op.operands[0])) == (0, 6)


def _flat_where(condition: Any, x: Any) -> Any:
    return jnp.where(condition, jax.lax.stop_gradient(x), x)
