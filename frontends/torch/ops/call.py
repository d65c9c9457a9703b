"""What the handlers of ATen ops work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.fx import Node

from dialects.nn import Builder, Value, isa
from frontends.torch.graph import example
from frontends.torch.tensors import spec_of, too_wide

# Takes a Call, then the op's own arguments, with a Value for each tensor.
Handler = Callable[..., Any]
# Gives new uint32 words of a shape.
RandomBits = Callable[[Builder, Sequence[int]], Value]


def wide_type(dtype: str) -> str:
    """PyTorch computes 16-bit floats in float32, and rounds each op's result."""
    return "float32" if dtype in isa.FLOATS else dtype


@dataclass(frozen=True)
class Call:
    """`shape` and `dtype` are those of the op's result, or of its first one."""

    builder: Builder
    node: Node
    bits: RandomBits

    @property
    def _spec(self) -> isa.TensorSpec:
        result = example(self.node)
        return spec_of(result[0] if isinstance(result, tuple | list) else result)

    @property
    def shape(self) -> isa.Shape:
        return self._spec.shape

    @property
    def dtype(self) -> str:
        return self._spec.dtype

    def operand(self, position: int) -> Any:
        """PyTorch's example of an argument, with its own type and strides."""
        argument = self.node.args[position]
        return example(argument) if isinstance(argument, Node) else argument

    def cast(self, x: Any, dtype: str | None = None) -> Value:
        """A tensor or a number in a type; by default, the result's."""
        dtype = dtype or self.dtype
        if isinstance(x, Value):
            return self.builder.convert(x, dtype)
        if dtype == "int32" and not -(2**31) <= x < 2**31:
            raise too_wide(x, dtype)
        with np.errstate(over="ignore"):
            return self.builder.scalar(x, dtype)

    def wide(self, x: Any) -> Value:
        """In the type that the result is computed in."""
        return self.cast(x, wide_type(self.dtype))


def axis_of(x: Value, dim: int) -> int:
    return dim % max(x.rank, 1)


def axes_of(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """No dimensions stand for all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(dim % x.rank for dim in listed) if x.rank else []


def compare(function: str, x: Value, y: Any) -> Value:
    return x.builder.map(function, x, y)
