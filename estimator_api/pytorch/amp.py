"""Mixed precision and loss scaling."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from estimator_api.pytorch.context import current_backend, current_torch_device, use_cs
from frontends.torch.recorder import is_traced
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word

# PyTorch has no cbfloat16, so float16 stands for it.
_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "cbfloat16": torch.float16}
_settings: dict[str, Any] = {"half": "float16", "mixed": False}


def set_half_dtype(value: str | torch.dtype) -> torch.dtype:
    """Also turns mixed precision on for the wafer, unless the backend is given a `precision`."""
    name = chosen_word(str(value).removeprefix("torch."), {x: x for x in _HALVES}, "set_half_dtype")
    _settings.update(half=name, mixed=True)
    return get_half_dtype()


def get_half_dtype() -> torch.dtype:
    return _HALVES[_settings["half"]]


def get_half_dtype_str() -> str:
    return _settings["half"]


def enable_mixed_precision(enable: bool = True) -> bool:
    """Gives the earlier setting."""
    before, _settings["mixed"] = _settings["mixed"], enable
    return before


def mixed_precision() -> bool:
    return _settings["mixed"]


def compile_options() -> dict[str, Any]:
    return {"precision": "mixed", "half": _settings["half"]} if _settings["mixed"] else {}


def autocast(dtype: torch.dtype | None = None) -> contextlib.AbstractContextManager[Any]:
    """Does nothing on the wafer, where the compiler chooses what to narrow."""
    if use_cs():
        return contextlib.nullcontext()
    device, dtype = current_torch_device().type, dtype or get_half_dtype()
    if device == "cpu" and dtype != torch.bfloat16:
        raise Error('autocast: the CPU needs bfloat16. Call set_half_dtype("bfloat16") first.')
    return torch.autocast(device, dtype)


def _parameters(optimizers: Iterable[Any]) -> list[torch.Tensor]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [x for group in groups for x in group["params"] if x.grad is not None]


class GradScaler:
    """`loss_scale` is a number or "dynamic". A dynamic scale skips the steps that overflow."""

    def __init__(
        self,
        loss_scale: float | str | None = None,
        init_scale: float | None = None,
        steps_per_increase: int | None = None,
        min_loss_scale: float | None = None,
        max_loss_scale: float | None = None,
        overflow_tolerance: float = 0.0,
        max_gradient_norm: float | None = None,
    ) -> None:
        largest = 2.0**31 if get_half_dtype_str() == "cbfloat16" else 2.0**15
        self.dynamic = str(loss_scale).strip().lower() == "dynamic"
        self._limits = float(min_loss_scale or 2.0**-14), float(max_loss_scale or largest)
        self._period, self._tolerance = steps_per_increase or 2000, overflow_tolerance
        self._max_norm = max_gradient_norm if self.dynamic else None
        try:
            start = float((init_scale or largest) if self.dynamic else (loss_scale or 1))
        except ValueError:
            start = math.nan
        if not 0 < start < math.inf:
            raise Error(f'GradScaler: {loss_scale!r} is no scale. Give "dynamic", or one above 0.')
        self._scales = self.dynamic or start != 1
        start = min(start, self._limits[1]) if self.dynamic else start
        counts = ("steps_since_rescale", "overflows_since_rescale", "num_skipped_steps")
        values = {"loss_scale": start, **dict.fromkeys(counts if self.dynamic else (), 0)}
        self._state = {k: torch.tensor(x, device=current_torch_device()) for k, x in values.items()}
        # For each optimizer that is unscaled in this step, whether its gradients are finite.
        self._finite: dict[Any, torch.Tensor | None] = {}
        self._stepped: set[Any] = set()

    def state_dict(self) -> dict[str, torch.Tensor]:
        return dict(self._state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in self._state.keys() & state_dict.keys():
            self._state[name].copy_(torch.as_tensor(state_dict[name]))

    def get_scale(self) -> torch.Tensor:
        return self._state["loss_scale"].clone()

    def get_num_skipped_steps(self) -> torch.Tensor:
        return self._state.get("num_skipped_steps", torch.tensor(0)).clone()

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.float() * self._state["loss_scale"] if self._scales else loss.float()

    @torch.no_grad()
    def unscale_(self, optimizer: Any) -> None:
        if optimizer in self._finite:
            return
        gradients: list[Any] = [x.grad for x in _parameters([optimizer])]
        inverse, self._finite[optimizer] = 1 / self._state["loss_scale"], None
        for gradient in gradients if self._scales else ():
            gradient.mul_(inverse)
        if self.dynamic:
            squares: Any = sum((x.float().square().sum() for x in gradients), inverse * 0)
            self._finite[optimizer] = squares < math.inf

    def _all_finite(self) -> torch.Tensor:
        return torch.stack([x for x in self._finite.values() if x is not None]).all()

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if optimizer in self._stepped and self._scales:
            raise Error("GradScaler: step comes twice. Call scaler.update() after each step.")
        self._stepped.add(optimizer)
        self.unscale_(optimizer)
        if not self.dynamic:
            return optimizer.step(*args, **kwargs)
        if self._max_norm:
            torch.nn.utils.clip_grad_norm_(_parameters([optimizer]), self._max_norm)
        finite = self._all_finite()
        if hasattr(optimizer, "applied"):
            optimizer.applied.copy_(finite)
        if not is_traced(finite):
            return optimizer.step(*args, **kwargs) if finite else None
        current_backend().recording.make_state(optimizer)
        parameters = _parameters([optimizer])
        slots = [x for p in parameters for x in optimizer.state.get(p, {}).values()]
        before = [(x, x.detach().clone()) for x in (*parameters, *slots) if torch.is_tensor(x)]
        result = optimizer.step(*args, **kwargs)
        with torch.no_grad():
            for tensor, old in before:
                tensor.copy_(torch.where(finite, tensor, old))
        return result

    @torch.no_grad()
    def update(self) -> None:
        """Halves the scale after too many overflows, and doubles it after a calm period."""
        if self.dynamic:
            if not self._finite:
                raise Error("GradScaler: update comes before any step. Call scaler.step first.")
            scale, steps, overflows, skipped = self._state.values()
            overflow = (~self._all_finite()).long()
            for count, more in ((steps, 1), (overflows, overflow), (skipped, overflow)):
                count.add_(more)
            halve, double = overflows / steps > self._tolerance, steps > self._period
            moved = torch.where(halve, scale / 2, torch.where(double, scale * 2, scale))
            scale.copy_(moved.clamp(*self._limits))
            for count in (steps, overflows):
                count.masked_fill_(halve | double, 0)
        self._finite.clear()
        self._stepped.clear()


def optimizer_step(
    loss: torch.Tensor,
    optimizer: Any,
    grad_scaler: GradScaler,
    max_gradient_norm: float | None = None,
    max_gradient_value: float | None = None,
) -> None:
    """Backward, unscaling, clipping, the step, the scale's update and `zero_grad`."""
    limits = [x for x in (max_gradient_norm, max_gradient_value) if x is not None]
    if len(limits) > 1 or min(limits, default=0) < 0:
        raise Error("optimizer_step: give max_gradient_norm or max_gradient_value, of 0 or more.")
    optimizers: Any = optimizer if isinstance(optimizer, Sequence) else [optimizer]
    grad_scaler.scale(loss).backward()
    for each in optimizers:
        grad_scaler.unscale_(each)
    if max_gradient_norm is not None:
        torch.nn.utils.clip_grad_norm_(_parameters(optimizers), max_gradient_norm)
    if max_gradient_value is not None:
        torch.nn.utils.clip_grad_value_(_parameters(optimizers), max_gradient_value)
    for each in optimizers:
        grad_scaler.step(each)
    grad_scaler.update()
    for each in optimizers:
        each.zero_grad()
