"""What all optimizers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from estimator_api.pytorch.context import backend_if_any
from wafer_model.errors import Error

Group = dict[str, Any]
State = dict[str, Tensor]
_NOT_NEGATIVE = ("lr", "eps", "weight_decay", "momentum", "lr_decay", "momentum_decay", "alpha")


class Optimizer(torch.optim.Optimizer, ABC):
    """A subclass makes all of its state in `preinitialize`, and then changes it only in place."""

    def __init__(self, params: Any, defaults: Group, enable_global_step: bool = False) -> None:
        super().__init__(params, defaults)
        for group in self.param_groups:
            self._check(group)
        self.preinitialize()
        for parameter, _ in self._parameters() if enable_global_step else ():
            self.state[parameter]["step"] = torch.zeros((), device=parameter.device)
        # False after a step that a dynamic loss scale has skipped. Schedules then wait too.
        self.applied = torch.tensor(True)
        if backend := backend_if_any():
            backend.optimizers[self] = None

    def _check(self, group: Group) -> None:
        name = type(self).__name__
        for key in _NOT_NEGATIVE:
            if isinstance(value := group.get(key, 0), str) or not torch.all(
                torch.as_tensor(value) >= 0
            ):
                raise Error(f"{name}: {key} is {value!r}. Give a number of 0 or more.")
        if not all(0 <= beta < 1 for beta in group.get("betas", ())):
            raise Error(f"{name}: betas are {group['betas']}. Give two from 0 to below 1.")

    def _parameters(self) -> list[tuple[Tensor, Group]]:
        return [(parameter, group) for group in self.param_groups for parameter in group["params"]]

    @abstractmethod
    def preinitialize(self) -> None: ...

    def increment_global_step(self, parameter: Tensor) -> Tensor:
        return self.state[parameter]["step"].add_(1)

    def apply(self, function: Callable[[Any], Any]) -> Any:
        return function(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Writes in place, so that a schedule's tensor stays the group's and types stay too."""
        groups, name = state_dict["param_groups"], type(self).__name__
        if [len(x["params"]) for x in groups] != [len(x["params"]) for x in self.param_groups]:
            raise Error(f"{name}: the saved state has other parameters. Build the same groups.")
        saved = [(number, group) for group in groups for number in group["params"]]
        pairs = []
        for (parameter, _), (number, group) in zip(self._parameters(), saved):
            found = self._translated(state_dict["state"].get(number, {}), group)
            for key, own in self.state[parameter].items():
                if key not in found or torch.as_tensor(found[key]).shape != own.shape:
                    raise Error(
                        f"{name}: the saved state of parameter {number} has no {key} of shape "
                        f"{list(own.shape)}. Use the optimizer and the settings that saved it."
                    )
                pairs.append((own, found[key]))
        for own, group in zip(self.param_groups, groups):
            for key, value in self._settings(group).items():
                if torch.is_tensor(own.get(key)):
                    pairs.append((own[key], value))
                elif key != "params":
                    own[key] = value.item() if torch.is_tensor(value) else value
        for own, value in pairs:
            own.copy_(torch.as_tensor(value))

    def _translated(self, state: dict[str, Any], group: Group) -> dict[str, Any]:
        """One parameter's saved state, which another library may have written, in our terms."""
        return state

    def _settings(self, group: Group) -> Group:
        return group


class ByParameter(Optimizer, ABC):
    """An optimizer that updates each parameter on its own."""

    # Slots that start as zeros of the parameter's shape.
    zeros: tuple[str, ...] = ()
    counts_steps = False

    def __init__(self, params: Any, **defaults: Any) -> None:
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self.preinitialize()

    def preinitialize(self) -> None:
        for parameter, group in self._parameters():
            if parameter not in self.state:
                state = {name: torch.zeros_like(parameter) for name in self.zeros}
                more = self.first_state(parameter, group) | (
                    {"step": 0.0} if self.counts_steps else {}
                )
                self.state[parameter] = state | {
                    name: torch.as_tensor(x, device=parameter.device).clone()
                    for name, x in more.items()
                }

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        return {}

    @abstractmethod
    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None: ...

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for parameter, group in self._parameters():
                if (gradient := parameter.grad) is not None:
                    if self.counts_steps:
                        self.increment_global_step(parameter)
                    signed = -gradient if group.get("maximize") else gradient
                    self.update(parameter, signed, self.state[parameter], group)
        return loss


def decayed(direction: Tensor, p: Tensor, group: Group) -> Tensor:
    """With the pull of weight decay added."""
    decay = group["weight_decay"]
    return direction + p * decay if torch.is_tensor(decay) or decay else direction


def averaged(mean: Tensor, value: Tensor, keep: Any) -> Tensor:
    """Moves an exponential average in place."""
    return mean.mul_(keep).add_(value * (1 - keep))
