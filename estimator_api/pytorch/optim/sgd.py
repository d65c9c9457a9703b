"""Optimizers that follow the gradient or its momentum."""

from typing import Any

import torch
from torch import Tensor

from estimator_api.pytorch.optim.optimizer import ByParameter, Group, State, averaged, decayed
from wafer_model.errors import Error

# The quintic that Muon's authors tuned to push singular values towards 1.
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


class SGD(ByParameter):
    """Momentum starts at 0, so dampening applies to the first step too."""

    def __init__(
        self, params: Any, lr: float, momentum: float = 0, dampening: float = 0,
        weight_decay: float = 0, nesterov: bool = False, maximize: bool = False,
    ) -> None:  # fmt: skip
        if nesterov and (dampening or not momentum):
            raise Error("SGD: nesterov needs a momentum and no dampening. Change those.")
        super().__init__(
            params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay,
            nesterov=nesterov, maximize=maximize,
        )  # fmt: skip

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        return {"momentum_buffer": torch.zeros_like(p)} if group["momentum"] else {}

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        gradient = decayed(gradient, p, group)
        if momentum := group["momentum"]:
            velocity = state["momentum_buffer"].mul_(momentum)
            velocity.add_(gradient, alpha=1 - group["dampening"])
            gradient = gradient + velocity * momentum if group["nesterov"] else velocity
        p.sub_(gradient * group["lr"])


class ASGD(ByParameter):
    """Averaged SGD. The slot `ax` has the mean of the weights since step `t0`."""

    zeros, counts_steps = ("ax",), True

    def __init__(
        self, params: Any, lr: float = 1e-2, lambd: float = 1e-4, alpha: float = 0.75,
        t0: float = 1e6, weight_decay: float = 0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay,
            maximize=maximize,
        )  # fmt: skip

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        return {"eta": group["lr"] * 1.0, "mu": 1.0}

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        eta, mu, step, lr = state["eta"], state["mu"], state["step"], group["lr"]
        p.sub_((decayed(gradient, p, group) + p * group["lambd"]) * eta)
        averaged(state["ax"], p, 1 - mu)
        eta.copy_(lr / (1 + group["lambd"] * lr * step) ** group["alpha"])
        mu.copy_(1 / (step - group["t0"]).clamp(min=1))


class Lion(ByParameter):
    zeros = ("exp_avg",)

    def __init__(
        self, params: Any, lr: float = 1e-4, betas: Any = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, weight_decay=weight_decay)

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        direction = averaged(state["exp_avg"].clone(), gradient, group["betas"][0]).sign()
        p.sub_(decayed(direction, p, group) * group["lr"])
        averaged(state["exp_avg"], gradient, group["betas"][1])


class Muon(ByParameter):
    """Momentum, orthogonalized in bfloat16. It takes matrices and convolutions' weights only."""

    zeros = ("momentum_buffer",)

    def __init__(
        self, params: Any, lr: float = 0.02, weight_decay: float = 0.01, momentum: float = 0.95,
        nesterov: bool = True, ns_steps: int = 5,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov,
            ns_steps=ns_steps,
        )  # fmt: skip

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        if p.dim() < 2:
            raise Error("Muon: a parameter is no matrix. Give vectors to another optimizer.")
        return {}

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        x = averaged(state["momentum_buffer"], gradient, group["momentum"])
        x = gradient + x * group["momentum"] if group["nesterov"] else x
        x = (x.flatten(1) if x.dim() == 4 else x).bfloat16()
        x = x.mT if (tall := x.shape[-2] > x.shape[-1]) else x
        x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
        linear, cubic, quintic = _NEWTON_SCHULZ
        for _ in range(group["ns_steps"]):
            gram = x @ x.mT
            x = linear * x + (cubic * gram + quintic * gram @ gram) @ x
        direction = (x.mT if tall else x).reshape(p.shape).to(p.dtype)
        p.sub_(decayed(direction, p, group) * (group["lr"] * 0.2 * max(p.shape[:2]) ** 0.5))
