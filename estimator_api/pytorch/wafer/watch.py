"""Notices when the script uses a tensor whose newest value is on the wafer.

Meanwhile the tensor belongs to a subclass that reports any use of it. So state crosses only when
the script asks, and a script that reads or writes a weight between steps needs no special call.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

_Tensor: Any = torch.Tensor
_PROPERTIES = ("grad", "requires_grad", "shape", "dtype", "device", "is_leaf", "is_meta", "ndim")
_NEEDS_NO_VALUES = {
    *(getattr(_Tensor, name).__get__ for name in _PROPERTIES),
    *(_Tensor.grad.__set__, _Tensor.numel, _Tensor.size, _Tensor.dim, _Tensor.__hash__),
}

_watched: list[tuple[torch.Tensor, type]] = []
_on_use: list[Callable[[], None]] = []
_subclasses: dict[type, type] = {}


def _use(kind: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if func in _NEEDS_NO_VALUES:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})
    end()
    return func(*args, **kwargs or {})


def _after_the_end(name: str) -> Callable[..., Any]:
    def method(tensor: torch.Tensor, *args: Any) -> Any:
        end()
        return getattr(tensor, name)(*args)

    return method


_METHODS = {
    "__torch_function__": classmethod(_use),
    # These would otherwise make more tensors of the subclass.
    **{name: _after_the_end(name) for name in ("__deepcopy__", "__reduce_ex__")},
}


def has_other_views(tensor: torch.Tensor) -> bool:
    """Their use would go unnoticed. The tensor and the storage's Python object count for two."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def begin(tensors: Iterable[torch.Tensor], on_use: Callable[[], None]) -> None:
    _on_use.append(on_use)
    for tensor in dict.fromkeys(tensors):
        if (kind := type(tensor)) not in _subclasses:
            _subclasses[kind] = type(kind.__name__, (kind,), dict(_METHODS))
        _watched.append((tensor, kind))
        tensor.__class__ = _subclasses[kind]


def end() -> None:
    """Makes the tensors plain again, and has their values brought back."""
    while _watched:
        tensor, kind = _watched.pop()
        tensor.__class__ = kind
    while _on_use:
        _on_use.pop()()
