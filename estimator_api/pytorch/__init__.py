"""A PyTorch training loop for the wafer or the CPU, with the interface of `cerebras.pytorch`."""

# ruff: noqa: E402
from frontends.extras import require

require("torch")

from torch import full, full_like, ones, ones_like, zeros, zeros_like

from estimator_api.pytorch import amp, backends, distributed, metrics, optim, sparse, utils
from estimator_api.pytorch.closures import checkpoint_closure, step_closure
from estimator_api.pytorch.context import (
    backend,
    current_backend,
    current_executor,
    current_torch_device,
    use_cs,
)
from estimator_api.pytorch.storage import load, save
from estimator_api.pytorch.tracing import compile, trace
from frontends.torch.tensors import from_numpy, to_numpy

__all__ = [
    "amp", "backend", "backends", "checkpoint_closure", "compile", "current_backend",
    "current_executor", "current_torch_device", "distributed", "from_numpy", "full", "full_like",
    "load", "metrics", "ones", "ones_like", "optim", "save", "sparse", "step_closure", "to_numpy",
    "trace", "use_cs", "utils", "zeros", "zeros_like",
]  # fmt: skip
