"""Makes `==` and `!=` on a graph's tensors compare elements, as they do eagerly.

A plain graph compares the objects, and gives a Python boolean.
"""

import contextlib
import dis
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest.mock import patch

from frontends.extras import require
from wafer_model.errors import Error

tf = require("tensorflow")
_folding = require("tensorflow.python.framework.smart_cond")


@contextlib.contextmanager
def elementwise_equality() -> Iterator[None]:
    truth = tf.Tensor.__bool__

    def of_comparison(tensor: Any) -> bool:
        if (same := getattr(tensor, "same_objects", None)) is None:
            return truth(tensor)
        if _searches(sys._getframe(1)) or tensor.of_variables:
            return same
        if (known := _folding.smart_constant_value(tensor)) is not None:
            return bool(known)
        raise Error(
            "a Python condition compares a tensor, whose value is not known until the step runs. "
            "Use tf.cond or tf.where, or `is` to compare the objects."
        )

    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.object(tf.Tensor, "__bool__", of_comparison))
        for kind in (tf.Tensor, tf.Variable):
            for name, equal in (("__eq__", True), ("__ne__", False)):
                operator = _operator(getattr(kind, name), equal)
                stack.enter_context(patch.object(kind, name, operator))
        yield


def _operator(original: Callable[[Any, Any], Any], equal: bool) -> Callable[[Any, Any], Any]:
    def compare(x: Any, y: Any) -> Any:
        caller = sys._getframe(1)
        module = caller.f_globals.get("__name__", "")
        # TensorFlow's graph code relies on identity.
        internal = module.startswith("tensorflow.") and "numpy_ops" not in module
        if internal or y is None or tf.executing_eagerly():
            return original(x, y)
        same = (x is y) == equal
        try:
            result = (tf.equal if equal else tf.not_equal)(x, y)
        except (TypeError, ValueError):
            if _searches(caller) or not (tf.is_tensor(y) or isinstance(y, int | float)):
                return same
            raise
        result.same_objects = same
        result.of_variables = isinstance(x, tf.Variable) and isinstance(y, tf.Variable)
        return result

    return compare


def _searches(frame: FrameType) -> bool:
    """Whether Python compares on its own, for `in`, `list.index` and the like."""
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return instruction in ("CONTAINS_OP", "PRECALL", "CALL")
