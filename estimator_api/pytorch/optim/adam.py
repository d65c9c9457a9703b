"""Adam and its relatives."""

from typing import Any

import torch
from torch import Tensor

from estimator_api.pytorch.optim.optimizer import ByParameter, Group, State, averaged, decayed

_BETAS = (0.9, 0.999)
_MOMENTS = ("exp_avg", "exp_avg_sq")
_POWERS = ("beta1_power", "beta2_power")


def _moments(gradient: Tensor, state: State, group: Group) -> list[Tensor]:
    values = gradient, gradient * gradient
    return [averaged(state[k], x, beta) for k, x, beta in zip(_MOMENTS, values, group["betas"])]


class AdamW(ByParameter):
    """Unlike in `torch.optim`, `eps` is added before the bias is corrected."""

    zeros = _MOMENTS

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Any = _BETAS, eps: float = 1e-6,
        weight_decay: float = 0.0, correct_bias: bool = True, amsgrad: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay,
            correct_bias=correct_bias, amsgrad=amsgrad,
        )  # fmt: skip

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        powers = dict(zip(_POWERS, map(float, group["betas"]))) if group["correct_bias"] else {}
        return powers | ({"max_exp_avg_sq": torch.zeros_like(p)} if group["amsgrad"] else {})

    def _translated(self, state: dict[str, Any], group: Group) -> dict[str, Any]:
        if "step" not in state:
            return state
        return state | {k: x ** (float(state["step"]) + 1) for k, x in zip(_POWERS, group["betas"])}

    def _direction(self, gradient: Tensor, state: State, group: Group) -> Tensor:
        mean, square = _moments(gradient, state, group)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].clamp_(min=square)
        direction = mean / (square.sqrt() + group["eps"])
        if not group["correct_bias"]:
            return direction
        correction = (1 - state["beta2_power"]).sqrt() / (1 - state["beta1_power"])
        for name, beta in zip(_POWERS, group["betas"]):
            state[name].mul_(beta)
        return direction * correction

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        p.sub_(decayed(self._direction(gradient, state, group), p, group) * group["lr"])


class Adam(AdamW):
    """Weight decay is an L2 penalty, and so passes through the moments."""

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Any = _BETAS, eps: float = 1e-6,
        weight_decay: float = 0.0, amsgrad: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, lr, betas, eps, weight_decay, True, amsgrad)

    def _settings(self, group: Group) -> Group:
        # The vendor's checkpoints have Adam's decay under a key of its own.
        own = dict(group)
        own["weight_decay"] = own.pop("l2_regularization_rate", own["weight_decay"])
        return own

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        p.sub_(self._direction(decayed(gradient, p, group), state, group) * group["lr"])


class Adamax(ByParameter):
    zeros = ("exp_avg", "exp_inf")

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Any = _BETAS, eps: float = 1e-6,
        weight_decay: float = 0.0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize
        )

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        return {"beta1_power": float(group["betas"][0])}

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        gradient, (first, second) = decayed(gradient, p, group), group["betas"]
        mean = averaged(state["exp_avg"], gradient, first)
        peak = state["exp_inf"].mul_(second).clamp_(min=gradient.abs() + group["eps"])
        p.sub_(mean / peak * (group["lr"] / (1 - state["beta1_power"])))
        state["beta1_power"].mul_(first)


class Lamb(ByParameter):
    """Scales each tensor's step by the ratio of the two norms, unless `adam` is set."""

    zeros = _MOMENTS

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Any = _BETAS, eps: float = 1e-6,
        weight_decay: float = 0, adam: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, adam=adam)

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        mean, square = _moments(gradient, state, group)
        direction = decayed(mean / (square.sqrt() + group["eps"]), p, group)
        size, stride = p.norm().clamp(max=10), direction.norm()
        trust = 1 if group["adam"] else torch.where((size > 0) & (stride > 0), size / stride, 1)
        p.sub_(direction * (trust * group["lr"]))


class NAdam(ByParameter):
    zeros, counts_steps = _MOMENTS, True

    def __init__(
        self, params: Any, lr: float = 2e-3, betas: Any = _BETAS, eps: float = 1e-8,
        weight_decay: float = 0, momentum_decay: float = 4e-3,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay,
            momentum_decay=momentum_decay,
        )  # fmt: skip

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        return {"mu_product": 1.0}

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        gradient, (first, second), step = decayed(gradient, p, group), group["betas"], state["step"]
        mean, square = _moments(gradient, state, group)
        now, later = (
            first * (1 - 0.96 ** (t * group["momentum_decay"]) / 2) for t in (step, step + 1)
        )
        product = state["mu_product"].mul_(now)
        # `now` counts twice in the first share, as it does in the vendor's NAdam.
        ahead = mean * (later / (1 - product * now * later)) + gradient * (
            (1 - now) / (1 - product)
        )
        p.sub_(ahead / ((square / (1 - second**step)).sqrt() + group["eps"]) * group["lr"])


class RAdam(ByParameter):
    zeros, counts_steps = _MOMENTS, True

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Any = _BETAS, eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:  # fmt: skip
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        mean, square = _moments(decayed(gradient, p, group), state, group)
        step = state["step"]
        first, second = (torch.tensor(beta) for beta in group["betas"])
        # The length of the simple average that the second moment stands for, and its limit.
        limit, seen = 2 / (1 - second) - 1, 1 - second**step
        length = limit - 2 * step * second**step / seen
        variance = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        adapted = (variance * seen).sqrt() / (square.sqrt() + group["eps"])
        p.sub_(mean * torch.where(length > 5, adapted, 1) * (group["lr"] / (1 - first**step)))
