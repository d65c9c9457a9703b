"""PyTorch's tensors as NumPy arrays, and their types as PEs hold them."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from dialects.nn import TensorSpec, isa
from dialects.nn.weights import is_data
from frontends.refusals import Unsupported, dynamic_shape
from frontends.tensor_ops import NARROWER

_SCALAR_TYPES = {
    torch.SymBool: torch.bool, bool: torch.bool, torch.SymInt: torch.int64, int: torch.int64,
    torch.SymFloat: torch.float32, float: torch.float32,
}  # fmt: skip


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Shares the tensor's memory, if that is the host's."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def from_numpy(array: Any) -> torch.Tensor:
    """A copy, since an array may be read-only or run backwards."""
    copy = np.array(array, order="C")
    if copy.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)


def dtype_of(example: Any) -> torch.dtype:
    return _SCALAR_TYPES.get(type(example)) or example.dtype


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def held_type(dtype: torch.dtype) -> str:
    name = NARROWER.get(type_name(dtype), type_name(dtype))
    if name not in isa.DTYPES:
        raise Unsupported(f"PEs hold no {name} values", "Use real floats, integers or bool")
    return name


def declared_type(example: Any) -> str | None:
    """The tensor's own type, where PEs hold a narrower one."""
    name = type_name(dtype_of(example))
    return name if name in NARROWER else None


def spec_of(example: Any) -> TensorSpec:
    """Of a tensor, or of a number that `item()` took from one."""
    shape = tuple(getattr(example, "shape", ()))
    if not all(isinstance(size, int) for size in shape):
        raise dynamic_shape()
    return TensorSpec(shape, held_type(dtype_of(example)))


def is_weight(tensor: torch.Tensor) -> bool:
    """Whether a compile can do without its values."""
    return is_data(
        TensorSpec((tensor.numel(),), "float32" if tensor.is_floating_point() else "int32")
    )


def held_array(tensor: torch.Tensor) -> np.ndarray:
    """A copy of the values in the type that PEs hold, so that later writes leave it alone."""
    exact, held = to_numpy(tensor), held_type(tensor.dtype)
    array = np.array(exact, isa.DTYPES[held], order="C")
    if array.dtype != exact.dtype and held in isa.INTEGERS and (lost := array != exact).any():
        raise too_wide(exact[lost][0], held)
    return array


def too_wide(number: Any, held: str) -> Unsupported:
    cause = f"the value {number} does not fit in the {held} that PEs hold"
    return Unsupported(cause, f"Keep values within the range of {held}")
