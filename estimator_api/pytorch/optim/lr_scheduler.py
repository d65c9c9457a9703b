"""Learning rates as closed forms of a step count, so that the wafer computes them.

A rate is absolute: it replaces the one that the optimizer was given.
"""

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from estimator_api.pytorch.optim.optimizer import Optimizer
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word


def _as_set(tags: Any) -> set[Any]:
    return set(tags) if isinstance(tags, list | tuple | set) else {tags}


class LRScheduler(ABC):
    """A subclass gives `_get_closed_form`, in tensor ops on `last_epoch`.

    With `param_group_tags`, only the groups that have one of them among their "tags" follow it.
    """

    def __init__(
        self, optimizer: Optimizer, total_iters: int | None = None, last_epoch: int = -1,
        param_group_tags: Any = None,
    ) -> None:  # fmt: skip
        if not isinstance(optimizer, Optimizer):
            raise Error(
                f"{type(self).__name__}: it needs an optimizer of cstorch.optim. With one of "
                "torch.optim, use torch.optim.lr_scheduler."
            )
        self.optimizer, self.total_iters = optimizer, total_iters
        self.last_epoch, self.param_group_tags = torch.tensor(last_epoch + 1), param_group_tags
        self.device = self.last_epoch.device
        if not self._groups():
            raise Error(f"no parameter group has one of the tags {param_group_tags}. Add one.")
        for group in self._groups():
            group["lr"] = torch.zeros(())
        self._set_rates()

    def _groups(self) -> list[dict[str, Any]]:
        groups, wanted = self.optimizer.param_groups, self.param_group_tags
        return [x for x in groups if wanted is None or _as_set(wanted) & _as_set(x.get("tags"))]

    @abstractmethod
    def _get_closed_form(self) -> Any: ...

    def at(self, step: Tensor) -> Tensor:
        """The rate after this many steps."""
        moved = copy.copy(self)
        moved.last_epoch = step
        return torch.as_tensor(moved._get_closed_form(), dtype=torch.float32)

    def _factor(self, group: dict[str, Any]) -> float:
        return 1.0

    def _set_rates(self) -> None:
        rate = self.at(self.last_epoch)
        for group in self._groups():
            if not torch.is_tensor(group["lr"]):
                raise Error("a scheduled group's lr is set to a number. Change the schedule.")
            group["lr"].copy_(rate * self._factor(group))

    def step(self) -> None:
        self.last_epoch.add_(self.optimizer.applied)
        self._set_rates()

    def get_last_lr(self) -> list[Any]:
        """Each group's rate in the next step."""
        rates = [group["lr"] for group in self.optimizer.param_groups]
        return [rate.clone() if torch.is_tensor(rate) else rate for rate in rates]

    get_last_value = get_lr = get_last_lr

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch.copy_(torch.as_tensor(state_dict["last_epoch"]))
        self._set_rates()


@dataclass(eq=False)
class _Formula(LRScheduler, ABC):
    """Its arguments are its fields."""

    optimizer: Optimizer
    _: KW_ONLY
    param_group_tags: Any = None

    def __post_init__(self) -> None:
        for name in ("total_iters", "step_size", "T_max", "T_0", "step_size_up", "total_steps"):
            if (value := getattr(self, name, None)) is not None and not value > 0:
                raise Error(f"{type(self).__name__}: {name} is {value}. Give a number above 0.")
        total = getattr(self, "total_iters", None)
        LRScheduler.__init__(self, self.optimizer, total, -1, self.param_group_tags)


def _cosine(start: float, end: float, progress: Tensor) -> Tensor:
    return end + (start - end) * (1 + (progress * math.pi).cos()) / 2


def _linear(start: float, end: float, progress: Tensor) -> Tensor:
    return start + (end - start) * progress


@dataclass(eq=False)
class ConstantLR(_Formula):
    learning_rate: float
    total_iters: Any = None

    def _get_closed_form(self) -> Any:
        return self.learning_rate


@dataclass(eq=False)
class _Between(_Formula, ABC):
    """Reaches the end rate after `total_iters` steps, and keeps it."""

    initial_learning_rate: float
    end_learning_rate: float
    total_iters: Any

    def _progress(self) -> Tensor:
        return (self.last_epoch / self.total_iters).clamp(max=1)

    def _falling(self, left: Tensor) -> Tensor:
        return _linear(self.end_learning_rate, self.initial_learning_rate, left)


@dataclass(eq=False)
class LinearLR(_Between):
    # Like the vendor's, this schedule stays at its end whatever `cycle` says.
    cycle: bool = False

    def _get_closed_form(self) -> Any:
        return self._falling(1 - self._progress())


@dataclass(eq=False)
class PolynomialLR(_Between):
    power: float = 1.0
    cycle: bool = False

    def _get_closed_form(self) -> Any:
        return self._falling((1 - self._progress()) ** self.power)


class CosineDecayLR(_Between):
    def _get_closed_form(self) -> Any:
        return _cosine(self.initial_learning_rate, self.end_learning_rate, self._progress())


@dataclass(eq=False)
class _From(_Formula, ABC):
    initial_learning_rate: float


@dataclass(eq=False)
class ExponentialLR(_From):
    total_iters: Any
    decay_rate: float
    staircase: bool = False

    def _get_closed_form(self) -> Any:
        step, period = self.last_epoch, self.total_iters
        periods = step // period if self.staircase else step / period
        return self.initial_learning_rate * float(self.decay_rate) ** periods


@dataclass(eq=False)
class InverseExponentialTimeDecayLR(_From):
    step_exponent: float
    total_iters: Any
    decay_rate: float
    staircase: bool = False

    def _get_closed_form(self) -> Any:
        time, period = self.last_epoch.float() ** self.step_exponent, self.total_iters
        periods = time // period if self.staircase else time / period
        return self.initial_learning_rate / (1 + self.decay_rate * periods)


@dataclass(eq=False)
class InverseSquareRootDecayLR(_Formula):
    initial_learning_rate: float = 1.0
    scale: float = 1.0
    warmup_steps: float = 1.0

    def _get_closed_form(self) -> Any:
        steps = self.last_epoch.float().clamp(min=self.warmup_steps)
        return self.initial_learning_rate * self.scale / steps.sqrt()


@dataclass(eq=False)
class StepLR(_From):
    step_size: int
    gamma: float

    def _get_closed_form(self) -> Any:
        return self.initial_learning_rate * float(self.gamma) ** (self.last_epoch // self.step_size)


@dataclass(eq=False)
class MultiStepLR(_From):
    gamma: float
    milestones: Sequence[int]

    def _get_closed_form(self) -> Any:
        passed = sum((self.last_epoch >= milestone).float() for milestone in self.milestones)
        return self.initial_learning_rate * self.gamma**passed


@dataclass(eq=False)
class MultiplicativeLR(_From):
    coefficient: float

    def _get_closed_form(self) -> Any:
        return self.initial_learning_rate * float(self.coefficient) ** self.last_epoch


@dataclass(eq=False)
class CosineAnnealingLR(_From):
    T_max: int
    eta_min: float = 0.0

    def _get_closed_form(self) -> Any:
        return _cosine(self.initial_learning_rate, self.eta_min, self.last_epoch / self.T_max)


@dataclass(eq=False)
class CosineAnnealingWarmRestarts(_From):
    T_0: int
    T_mult: int = 1
    eta_min: float = 0.0

    def _get_closed_form(self) -> Any:
        if self.T_mult != 1:
            raise Error("CosineAnnealingWarmRestarts: T_mult must be 1. Use a SequentialLR.")
        progress = self.last_epoch % self.T_0 / self.T_0
        return _cosine(self.initial_learning_rate, self.eta_min, progress)


@dataclass(eq=False)
class CyclicLR(_Formula):
    base_lr: float
    max_lr: float
    step_size_up: int = 2000
    step_size_down: int | None = None
    mode: str = "triangular"
    gamma: float = 1.0
    # `mode` decides this.
    scale_mode: str = "cycle"

    def _get_closed_form(self) -> Any:
        step, up, down = (
            self.last_epoch,
            self.step_size_up,
            self.step_size_down or self.step_size_up,
        )
        cycle, within = step // (up + down), step % (up + down)
        heights = {
            "triangular": 1,
            "triangular2": 0.5**cycle,
            "exp_range": float(self.gamma) ** step,
        }
        share = torch.minimum(within / up, (up + down - within) / down)
        return _linear(self.base_lr, self.max_lr, share * chosen_word(self.mode, heights, "mode"))


@dataclass(eq=False)
class OneCycleLR(_From):
    max_lr: float
    total_steps: int = 1000
    pct_start: float = 0.3
    final_div_factor: float = 1e4
    three_phase: bool = False
    anneal_strategy: str = "cos"

    def _get_closed_form(self) -> Any:
        curve = chosen_word(
            self.anneal_strategy, {"cos": _cosine, "linear": _linear}, "anneal_strategy"
        )
        low, peak, step = (
            self.initial_learning_rate,
            self.pct_start * self.total_steps - 1,
            self.last_epoch,
        )
        corners = [(0, low), (peak, self.max_lr), *([(2 * peak, low)] if self.three_phase else [])]
        corners.append((self.total_steps - 1, low / self.final_div_factor))
        rate: Any = low
        for (begin, start), (finish, end) in itertools.pairwise(corners):
            rate = torch.where(
                step > begin, curve(start, end, (step - begin) / (finish - begin)), rate
            )
        return rate


def _in_turn(scheduler: LRScheduler, rates: Sequence[Any], milestones: Sequence[int]) -> Any:
    if len(rates) != len(milestones) + 1:
        raise Error(f"{type(scheduler).__name__}: give one milestone between each two parts.")
    rate = rates[0]
    for milestone, later in zip(milestones, rates[1:]):
        rate = torch.where(scheduler.last_epoch < milestone, rate, later)
    return rate


@dataclass(eq=False)
class PiecewiseConstantLR(_Formula):
    learning_rates: Sequence[float]
    milestones: Sequence[int]

    def _get_closed_form(self) -> Any:
        return _in_turn(self, self.learning_rates, self.milestones)


@dataclass(eq=False)
class SequentialLR(_Formula):
    """Each schedule counts its steps from its own milestone."""

    schedulers: Sequence[LRScheduler]
    milestones: Sequence[int]

    def _get_closed_form(self) -> Any:
        starts = [0, *self.milestones, *[0] * len(self.schedulers)]
        rates = [
            x.at((self.last_epoch - at).clamp(min=0)) for x, at in zip(self.schedulers, starts)
        ]
        return _in_turn(self, rates, self.milestones)


class ChainedScheduler(LRScheduler):
    """The first schedule's rate, times the share of its initial rate that each other one has."""

    def __init__(self, schedulers: Sequence[Any], param_group_tags: Any = None) -> None:
        self.schedulers = list(schedulers)
        super().__init__(schedulers[0].optimizer, param_group_tags=param_group_tags)

    def _get_closed_form(self) -> Any:
        first, *others = self.schedulers
        shares = (x.at(self.last_epoch) / x.initial_learning_rate for x in others)
        return math.prod(shares, start=first.at(self.last_epoch))


ChainedLR = ChainedScheduler


@dataclass(eq=False)
class ScalePerParamLR(_Formula):
    """Another schedule, times each group's "adjust_learning_rate"."""

    scheduler: LRScheduler

    def _factor(self, group: dict[str, Any]) -> float:
        return group.get("adjust_learning_rate", 1.0)

    def _get_closed_form(self) -> Any:
        return self.scheduler.at(self.last_epoch)
