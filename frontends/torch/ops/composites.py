"""Ops that are written out in simpler ones before autograd, which then derives the gradient."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, _decomp
from torch._C import DispatchKey
from torch._ops import resolve_key

aten: Any = torch.ops.aten
_BAG_SUM, _BAG_MEAN, _BAG_MAX = range(3)


def _distances(x: Tensor, y: Tensor, p: float, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(x[..., None, :] - y[..., None, :, :], p, -1)


def _pairwise_distances(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _BAG_SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """The other results of this op serve only its fused gradient."""
    count, rows = len(offsets) - include_last_offset, weight[indices]
    if scale_grad_by_freq and rows.requires_grad:
        raise NotImplementedError("EmbeddingBag does not train with scale_grad_by_freq")
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    bags = torch.searchsorted(offsets, torch.arange(len(indices)), right=True) - 1
    # Padding goes into one more bag, which is dropped.
    bags = torch.where(indices == padding_idx, count, bags)
    total = rows.new_zeros(count + 1, rows.shape[1])
    if mode == _BAG_MAX:
        total = total.scatter_reduce(
            0, bags[:, None].expand_as(rows), rows, "amax", include_self=False
        )
    else:
        total = total.index_add(0, bags, rows)
    if mode == _BAG_MEAN:
        sizes = rows.new_zeros(count + 1).index_add(0, bags, rows.new_ones(len(bags)))
        total = total / sizes.clamp(min=1)[:, None]
    return total[:count], bags, bags, bags


def _trilinear(x: Tensor, y: Tensor, z: Tensor, *axes: Any) -> Tensor:
    def spread(part: Tensor, new_axes: Sequence[int]) -> Tensor:
        for axis in sorted(new_axes):
            part = part.unsqueeze(axis)
        return part

    return (spread(x, axes[0]) * spread(y, axes[1]) * spread(z, axes[2])).sum(axes[3])


def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    found = x.sort(dim=dim, stable=True)
    parts = [part.narrow(dim, k - 1, 1) if x.dim() else part for part in found]
    return tuple(part if keepdim else part.squeeze(dim) for part in parts)


def _add_batch_product(x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def real_stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    **_: Any,
) -> Tensor:
    """`torch.stft` with real and imaginary parts on a last axis, as a product with a DFT matrix."""
    x, pad = input, torch.nn.functional.pad
    if center:
        x = pad(x[None], (n_fft // 2, n_fft // 2), pad_mode)[0]
    window = x.new_ones(win_length or n_fft) if window is None else window
    spare = n_fft - len(window)
    frames = x.unfold(-1, n_fft, hop_length or n_fft // 4) * pad(
        window, (spare // 2, spare - spare // 2)
    )
    bins = n_fft if onesided is False else n_fft // 2 + 1
    angles = np.outer(np.arange(bins), np.arange(n_fft)) % n_fft * (-2 * np.pi / n_fft)
    basis = np.stack([np.cos(angles), np.sin(angles)], -1) / (n_fft**0.5 if normalized else 1)
    return torch.einsum("...tn,fnc->...ftc", frames, torch.tensor(basis, dtype=x.dtype))


def grouped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *more: Any,
    **named: Any,
) -> Tensor:
    """Gives the heads that share their keys an axis of their own, so that no key is repeated."""
    attend, groups = torch.nn.functional.scaled_dot_product_attention, key.shape[-3]
    if groups != value.shape[-3] or query.shape[-3] % groups:
        return attend(query, key, value, attn_mask, *more, **named)
    if attn_mask is not None and attn_mask.dim() > 2:
        attn_mask = attn_mask.unflatten(-3, (groups if attn_mask.shape[-3] > 1 else 1, -1))
    parts = query.unflatten(-3, (groups, -1)), key.unsqueeze(-3), value.unsqueeze(-3)
    return attend(*parts, attn_mask, *more, **named | {"enable_gqa": False}).flatten(-4, -3)


_PYTORCHS_OWN = ("grid_sampler_2d", "replication_pad1d", "replication_pad2d", "replication_pad3d")
COMPOSITES: dict[Any, Callable[..., Any]] = {
    **{
        op: _decomp.decomposition_table[op]
        for op in (getattr(aten, x).default for x in _PYTORCHS_OWN)
    },
    aten._cdist_forward.default: _distances,
    aten._pdist_forward.default: _pairwise_distances,
    aten._embedding_bag.default: _embedding_bag,
    aten._embedding_bag_forward_only.default: _embedding_bag,
    aten._trilinear.default: _trilinear,
    aten.kthvalue.default: _kth_value,
    aten.addbmm.default: _add_batch_product,
}


@functools.cache
def _composite_on_a_cpu() -> list[Any]:
    """On the meta device these ops have a kernel of their own, through which no gradient flows."""
    listed = (op for table in _decomp.global_decomposition_table.values() for op in table)
    return [
        op
        for op in dict.fromkeys(listed)
        if DispatchKey.Meta in op.py_kernels
        and op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
        and resolve_key(op, DispatchKey.AutogradCPU) == DispatchKey.CompositeImplicitAutograd
    ]


@contextlib.contextmanager
def pre_autograd_decompositions() -> Iterator[None]:
    """Takes effect under PyTorch's Python dispatcher."""
    kernels = [(op, DispatchKey.Autograd, function) for op, function in COMPOSITES.items()]
    kernels += [(op, DispatchKey.AutogradMeta, op.decompose) for op in _composite_on_a_cpu()]
    with contextlib.ExitStack() as stack:
        for op, key, function in kernels:
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, {key: function}))
            op._dispatch_cache.clear()
        yield
