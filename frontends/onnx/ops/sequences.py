"""Sequences and optionals inside a model. They are Python lists and None, gone after import."""

import numpy as np

from frontends.onnx.definition import Family, Node
from frontends.onnx.errors import check_steps, require
from frontends.onnx.ops.common import axis_in, reshape, stack
from frontends.onnx.ops.layout import split_into
from frontends.onnx.tensors import Item, Tensor
from frontends.tensor_ops import replaced

ops = Family("Sequences and optionals")


def _position(position: int, count: int, most: int) -> int:
    require(-count <= position <= most, f"position {position} is outside a sequence of {count}")
    return position + count if position < 0 else position


@ops.define("SequenceConstruct", "SequenceEmpty")
def construct(node: Node, *tensors: Tensor, dtype: int = 0) -> list[Tensor]:
    return list(tensors)


@ops.define("SequenceLength")
def length(node: Node, sequence: list[Tensor]) -> Tensor:
    return Tensor.of(np.int64(len(sequence)))


@ops.define("SequenceAt")
def at(node: Node, sequence: list[Tensor], position: int) -> Tensor:
    return sequence[_position(position, len(sequence), len(sequence) - 1)]


@ops.define("SequenceInsert")
def insert(
    node: Node, sequence: list[Tensor], tensor: Tensor, position: int | None = None
) -> list[Tensor]:
    count = len(sequence)
    index = count if position is None else _position(position, count, count)
    return [*sequence[:index], tensor, *sequence[index:]]


@ops.define("SequenceErase")
def erase(node: Node, sequence: list[Tensor], position: int = -1) -> list[Tensor]:
    return replaced(sequence, _position(position, len(sequence), len(sequence) - 1))


@ops.define("SplitToSequence")
def split_to_sequence(
    node: Node, x: Tensor, split: np.ndarray | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    axis = axis_in(len(x.shape), axis)
    if split is None or split.ndim == 0:
        size, chunk = x.shape[axis], 1 if split is None else int(split)
        check_steps(size // chunk)
        sizes = [min(chunk, size - start) for start in range(0, size, chunk)]
    else:
        sizes = split.tolist()
    parts = split_into(node.b.value(x), axis, sizes)
    if split is None and not keepdims:
        parts = [reshape(part, *replaced(part.shape, axis)) for part in parts]
    return [node.b.tensor(part, x.dtype) for part in parts]


@ops.define("ConcatFromSequence")
def concat_from_sequence(
    node: Node, sequence: list[Tensor], *, axis: int, new_axis: int = 0
) -> Tensor:
    require(sequence, "its sequence is empty")
    parts = [node.b.value(tensor) for tensor in sequence]
    axis = axis_in(parts[0].rank + bool(new_axis), axis)
    joined = stack(parts, axis) if new_axis else node.b.concat(parts, axis)
    return node.b.tensor(joined, sequence[0].dtype)


@ops.define("Optional", "OptionalGetElement")
def optional(node: Node, item: Item = None, **_: object) -> Item:
    return item


@ops.define("OptionalHasElement")
def has_element(node: Node, item: Item = None) -> Tensor:
    return Tensor.of(item is not None)
