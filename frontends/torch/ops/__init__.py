"""The ATen ops that have an nn form, and PyTorch's own decompositions of the rest into those."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import _decomp

from frontends.refusals import Unsupported
from frontends.torch.ops import (
    elementwise,
    host,
    indexing,
    layout,
    pooling,
    products,
    random,
    reductions,
)
from frontends.torch.ops.call import Handler

# By an op's name, or by its name and overload.
HANDLERS: dict[str, Handler] = {
    name: handler
    for part in (elementwise, host, indexing, layout, pooling, products, random, reductions)
    for name, handler in part.HANDLERS.items()
}

_COMPLEX = "PEs hold no complex numbers"
# The Core ATen ops that are not imported, and why.
REFUSED = {
    "_fft_c2r": _COMPLEX,
    "_fft_r2c": _COMPLEX,
    "nonzero": "its result's shape depends on data",
    "resize_": "it exposes memory whose contents are undefined",
}


def _find(target: Any) -> Handler | None:
    if target is operator.getitem:
        return lambda op, results, position: results[position]
    name = target.__name__
    if getattr(target, "namespace", "aten") != "aten":
        return HANDLERS.get(f"{target.namespace}.{name.partition('.')[0]}")
    return HANDLERS.get(name) or HANDLERS.get(name.partition(".")[0])


def handler_of(target: Any) -> Handler:
    if handler := _find(target):
        return handler
    reason = REFUSED.get(target.__name__.partition(".")[0], "it is not part of Core ATen")
    raise Unsupported(f"{target} is not supported: {reason}", "Write it with other ops")


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    known = {**_decomp.decomposition_table, **_decomp.core_aten_decompositions()}
    return {
        op: function
        for op, function in known.items()
        if isinstance(op, torch._ops.OpOverload) and op.namespace == "aten" and not _find(op)
    }
