"""Event files for TensorBoard."""

import tempfile
from typing import Any

import torch

from estimator_api.cluster.task import is_chief
from estimator_api.pytorch.closures import after_step
from frontends.extras import require

_Writer: Any = require("torch.utils.tensorboard").SummaryWriter


class SummaryWriter(_Writer):
    """PyTorch's writer. Those of input workers, which take no steps, leave nothing behind."""

    def __init__(self, log_dir: Any = None, *args: Any, base_step: int = 1, **kwargs: Any) -> None:
        self.base_step = base_step
        self._scratch = None if is_chief() else tempfile.TemporaryDirectory()
        super().__init__(self._scratch.name if self._scratch else log_dir, *args, **kwargs)

    def add_scalar(self, *args: Any, **kwargs: Any) -> None:
        after_step(super().add_scalar, *args, **kwargs)

    def add_tensor(self, name: str, tensor: torch.Tensor, step: int) -> None:
        after_step(super().add_tensor, name, tensor.detach(), step)
