"""What the optimizers and schedulers of `torch.optim` need in order to be traced."""

import inspect
from typing import Any

import torch

from frontends.torch.recorder import outside_the_trace


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def scheduler_classes() -> list[Any]:
    """Those with a `step` of their own."""
    found: list[Any] = [torch.optim.lr_scheduler.LRScheduler]
    for kind in found:
        found += [each for each in kind.__subclasses__() if each not in found]
    return [kind for kind in found if "step" in vars(kind)]


def make_state(optimizer: Any) -> list[dict[str, Any]]:
    """Makes the state of the parameters that have a gradient and no state yet.

    Gives the groups of SGD that got momentum buffers, whose first update has no dampening.
    """
    started = []
    for group in optimizer.param_groups:
        new = [x for x in group["params"] if x.grad is not None and not optimizer.state.get(x)]
        with outside_the_trace(), torch.no_grad():
            if isinstance(optimizer, torch.optim.SGD):
                for parameter in new if group["momentum"] else ():
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
                started += [group] if new and group["momentum"] else []
            elif new and hasattr(optimizer, "_init_group"):
                _initialize(optimizer, group, new)
    return started


def _initialize(optimizer: Any, group: dict[str, Any], parameters: list[torch.Tensor]) -> None:
    gradients = [x.grad for x in parameters]
    lists = [[] for _ in inspect.signature(optimizer._init_group).parameters][1:]
    try:
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        optimizer._init_group(group | {"params": parameters, "fused": False}, *lists)
    finally:
        for parameter, gradient in zip(parameters, gradients):
            parameter.grad = gradient
