"""Optimizers that size each element's step by its own history."""

from typing import Any

import torch
from torch import Tensor

from estimator_api.pytorch.optim.optimizer import ByParameter, Group, State, averaged, decayed
from wafer_model.errors import Error


class Adagrad(ByParameter):
    counts_steps = True

    def __init__(
        self, params: Any, lr: float = 1e-2, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-6, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay, eps=eps,
            initial_accumulator_value=initial_accumulator_value, maximize=maximize,
        )  # fmt: skip

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        return {"sum": torch.full_like(p, group["initial_accumulator_value"])}

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        gradient = decayed(gradient, p, group)
        size = state["sum"].add_(gradient * gradient).sqrt() + group["eps"]
        p.sub_(gradient / size * (group["lr"] / (1 + (state["step"] - 1) * group["lr_decay"])))


class Adadelta(ByParameter):
    zeros = ("square_avg", "acc_delta")

    def __init__(
        self, params: Any, lr: float = 1.0, rho: float = 0.9, eps: float = 1e-6,
        weight_decay: float = 0, maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay, maximize=maximize
        )

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        gradient, rho, eps = decayed(gradient, p, group), group["rho"], group["eps"]
        square = averaged(state["square_avg"], gradient * gradient, rho)
        change = gradient * ((state["acc_delta"] + eps) / (square + eps)).sqrt()
        averaged(state["acc_delta"], change * change, rho)
        p.sub_(change * group["lr"])


class RMSprop(ByParameter):
    zeros = ("square_avg",)

    def __init__(
        self, params: Any, lr: float = 1e-2, alpha: float = 0.99, eps: float = 1e-8,
        weight_decay: float = 0, momentum: float = 0, centered: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(
            params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum,
            centered=centered,
        )  # fmt: skip

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        wanted = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return {name: torch.zeros_like(p) for name, used in wanted.items() if used}

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        gradient = decayed(gradient, p, group)
        square = averaged(state["square_avg"], gradient * gradient, group["alpha"])
        if group["centered"]:
            square = square - averaged(state["grad_avg"], gradient, group["alpha"]) ** 2
        direction = gradient / (square.sqrt() + group["eps"])
        if group["momentum"]:
            direction = state["momentum_buffer"].mul_(group["momentum"]).add_(direction)
        p.sub_(direction * group["lr"])


class Rprop(ByParameter):
    """`lr` is only the first size of each element's step."""

    zeros = ("prev",)

    def __init__(
        self, params: Any, lr: float = 1e-3, etas: Any = (0.5, 1.2), step_sizes: Any = (1e-6, 50.0)
    ) -> None:
        super().__init__(params, lr=lr, etas=etas, step_sizes=step_sizes)

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        return {"step_size": torch.full_like(p, group["lr"])}

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        agreement, (shrink, grow) = gradient * state["prev"], group["etas"]
        factor = torch.where(agreement < 0, shrink, torch.where(agreement > 0, grow, 1.0))
        size = state["step_size"].mul_(factor).clamp_(*group["step_sizes"])
        p.sub_(state["prev"].copy_(gradient.masked_fill(agreement < 0, 0)).sign() * size)


def _root_mean_square(x: Tensor) -> Tensor:
    return (x * x).mean().sqrt()


class Adafactor(ByParameter):
    """Keeps a matrix's second moment as one row and one column."""

    counts_steps = True

    def __init__(
        self, params: Any, lr: float, eps: Any = (1e-30, 1e-3), clip_threshold: float = 1.0,
        decay_rate: float = -0.8, beta1: None = None, weight_decay: float = 0.0,
        scale_parameter: bool = True, relative_step: bool = False, warmup_init: bool = False,
    ) -> None:  # fmt: skip
        if beta1 is not None or relative_step or warmup_init:
            raise Error("Adafactor: it has no beta1, relative_step or warmup_init. Use a schedule.")
        super().__init__(
            params, lr=lr, eps=eps, clip_threshold=clip_threshold, decay_rate=decay_rate,
            weight_decay=weight_decay, scale_parameter=scale_parameter,
        )  # fmt: skip

    def first_state(self, p: Tensor, group: Group) -> dict[str, Any]:
        if p.dim() < 2:
            return {"exp_avg_sq": torch.zeros_like(p)}
        sides = {"exp_avg_sq_row": p[..., 0], "exp_avg_sq_col": p[..., 0, :]}
        return {name: p.new_zeros(side.shape) for name, side in sides.items()}

    def update(self, p: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        keep, (floor, least_scale) = 1 - state["step"] ** group["decay_rate"], group["eps"]
        square = gradient * gradient + floor
        if p.dim() < 2:
            direction = gradient * averaged(state["exp_avg_sq"], square, keep).rsqrt()
        else:
            rows = averaged(state["exp_avg_sq_row"], square.mean(-1), keep)
            columns = averaged(state["exp_avg_sq_col"], square.mean(-2), keep)
            shares = rows / rows.mean(-1, keepdim=True)
            direction = gradient * shares.rsqrt()[..., None] * columns.rsqrt()[..., None, :]
        direction = direction / (_root_mean_square(direction) / group["clip_threshold"]).clamp(
            min=1
        )
        scale = _root_mean_square(p).clamp(min=least_scale) if group["scale_parameter"] else 1
        p.sub_(decayed(direction, p, group) * (scale * group["lr"]))
