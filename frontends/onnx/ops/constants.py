"""Ops whose result follows from attributes and shapes."""

import dataclasses
import math
from typing import Any

import numpy as np

from dialects.nn import Value
from frontends.onnx.definition import Family, Ints, Node
from frontends.onnx.errors import check_shape, require
from frontends.onnx.tensors import Item, Tensor, narrow, numpy_type

ops = Family("Constants and shapes")
_LITERALS = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


@ops.define("Constant")
def constant(node: Node, **values: Any) -> Tensor:
    require(len(values) == 1, "it needs exactly one value")
    ((kind, value),) = values.items()
    if isinstance(value, Tensor):
        return dataclasses.replace(value, name=node.proto.output[0])
    return Tensor.of(np.asarray(value, _LITERALS.get(kind.removesuffix("s"))), node.proto.output[0])


@ops.define("Identity")
def identity(node: Node, x: Item) -> Item:
    return x


@ops.define("Shape")
def shape(node: Node, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return Tensor.of(np.array(x.shape[start:end], np.int64))


@ops.define("Size")
def size(node: Node, x: Tensor) -> Tensor:
    return Tensor.of(np.int64(math.prod(x.shape)))


@ops.define("ConstantOfShape")
def constant_of_shape(node: Node, shape: Ints, *, value: np.ndarray | None = None) -> Tensor:
    check_shape(shape)
    fill = Tensor.of(np.float32(0) if value is None else value.reshape(()))
    return node.b.tensor(node.b.broadcast(node.b.value(fill), shape), fill.dtype)


@ops.define("Range")
def range_(
    node: Node, start: np.ndarray, limit: np.ndarray, delta: np.ndarray, *, stash_type: int = 1
) -> Value:
    first, last, step = start.item(), limit.item(), delta.item()
    require(step != 0, "its delta is 0")
    if start.dtype.kind == "i":
        count, dtype = max(-((first - last) // step), 0), "int32"
        narrow(np.array([first, first + max(count - 1, 0) * step], np.int64))
    else:
        count, dtype = max(math.ceil((last - first) / step), 0), "float32"
    return node.b.iota([count], 0, dtype) * step + first


@ops.define("EyeLike")
def eye_like(node: Node, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    b, (rows, columns) = node.b, x.shape
    offset = min(max(k, -rows), columns)
    ones = b.map("eq", b.iota([rows, 1], 0) + offset, b.iota([1, columns], 1))
    return b.tensor(ones, numpy_type(dtype) if dtype else x.dtype)
