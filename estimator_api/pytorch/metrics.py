"""Metrics whose totals are buffers, and so accumulate on the wafer."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from estimator_api.pytorch.context import backend_if_any, current_torch_device


class Metric(torch.nn.Module, ABC):
    """A call updates it and gives its value so far. `float(metric)` reads that."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.reset()
        if backend := backend_if_any():
            backend.metrics.append(self)

    @abstractmethod
    def reset(self) -> None:
        """Gives every state its first value, with `register_state`."""

    @abstractmethod
    def update(self, *args: Any, **kwargs: Any) -> None: ...

    @abstractmethod
    def compute(self) -> Any: ...

    def register_state(self, name: str, tensor: torch.Tensor, persistent: bool = False) -> None:
        old = self._buffers.get(name)
        if old is not None and (old.shape, old.dtype) == (tensor.shape, tensor.dtype):
            old.copy_(tensor)  # A program that holds this tensor then stays in use.
        else:
            self.register_buffer(name, tensor.to(current_torch_device()), persistent)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            self.update(*args, **kwargs)
            return self.compute()

    def __float__(self) -> float:
        return float(self.compute())


class _Ratio(Metric, ABC):
    total: torch.Tensor
    count: torch.Tensor

    def reset(self) -> None:
        for name in ("total", "count"):
            self.register_state(name, torch.zeros(()))

    def _add(self, total: torch.Tensor, count: Any) -> None:
        self.total.add_(total.detach().float().sum())
        self.count.add_(count)

    def compute(self) -> torch.Tensor:
        return self.total / self.count


def _counted(labels: torch.Tensor, weights: torch.Tensor | None) -> Any:
    return labels.numel() if weights is None else (weights > 0).sum()


class AccuracyMetric(_Ratio):
    def update(
        self, labels: torch.Tensor, predictions: torch.Tensor, weights: torch.Tensor | None = None
    ) -> None:
        right = predictions.reshape(labels.shape) == labels
        self._add(right if weights is None else right * weights, _counted(labels, weights))


class PerplexityMetric(_Ratio):
    """`loss` is the sum over the tokens, not their mean."""

    def update(
        self, labels: torch.Tensor, loss: torch.Tensor, weights: torch.Tensor | None = None
    ) -> None:
        self._add(loss, _counted(labels, weights))

    def compute(self) -> torch.Tensor:
        return super().compute().exp()


class MeanMetric(_Ratio):
    def update(self, value: Any, weight: Any = 1.0) -> None:
        value = torch.as_tensor(value, device=self.total.device)
        weights = torch.ones_like(value) * weight
        self._add(value * weights, weights.detach().sum())
