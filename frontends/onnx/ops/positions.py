"""Finds out what is fixed about integers that are computed from what is fed."""

import numpy as np
from xdsl.ir import SSAValue

from dialects.nn import Value, isa

_SAMPLES = 3
_DEEPEST = 64


def sampled(*values: Value) -> list[np.ndarray]:
    """Each value as [sample, element], with random numbers for what is no sum or product.

    A polynomial that is the same in every sample is a constant.
    """
    random = np.random.default_rng(0)

    def evaluate(x: Value, known: dict[SSAValue, np.ndarray], depth: int) -> np.ndarray:
        if x.constant is not None:
            return x.constant
        if x.ssa not in known:
            operation, operands = x.producer
            if operation and depth < _DEEPEST and _is_polynomial(operation, operands):
                arrays = [evaluate(operand, known, depth + 1) for operand in operands]
                known[x.ssa] = isa.evaluate(operation, arrays, x.spec)
            else:
                known[x.ssa] = random.integers(2**30, size=x.shape, dtype=np.int32)
        return known[x.ssa]

    samples: list[dict[SSAValue, np.ndarray]] = [{} for _ in range(_SAMPLES)]
    return [np.stack([evaluate(x, known, 0).ravel() for known in samples]) for x in values]


def _is_polynomial(operation: isa.Operation, operands: list[Value]) -> bool:
    # Slicing a large table would cost more than it can tell.
    if any(x.dtype != "int32" or x.spec.size > 1024 for x in operands):
        return False
    moves = isinstance(operation, isa.View | isa.Broadcast | isa.Concat)
    return moves or operation.name in ("add", "sub", "neg", "mul")
