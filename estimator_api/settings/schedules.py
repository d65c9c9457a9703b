"""The learning-rate schedules of params.yaml, for any array library."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from estimator_api.params import checked
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word

# (step as a float, a module with NumPy's functions) -> learning rate
Schedule = Callable[[Any, Any], Any]


class _Stage(pydantic.BaseModel):
    scheduler: str = "Constant"
    steps: PositiveInt | None = None

    def rate(self, step: Any, xp: Any) -> Any:
        raise NotImplementedError


class Constant(_Stage):
    learning_rate: NonNegativeFloat

    def rate(self, step: Any, xp: Any) -> Any:
        return xp.full_like(step, self.learning_rate)


class Exponential(_Stage):
    initial_learning_rate: NonNegativeFloat
    decay_steps: PositiveInt
    decay_rate: PositiveFloat
    staircase: bool = False

    def rate(self, step: Any, xp: Any) -> Any:
        periods = step / self.decay_steps
        if self.staircase:
            periods = _whole_periods(step, self.decay_steps, xp)
        return self.initial_learning_rate * xp.exp(math.log(self.decay_rate) * periods)


class PiecewiseConstant(_Stage):
    """A boundary's own step still has the value before it."""

    boundaries: list[int]
    values: list[NonNegativeFloat]

    @pydantic.field_validator("values")
    @classmethod
    def _fit_the_boundaries(cls, values: list[float], info: pydantic.ValidationInfo) -> list[float]:
        boundaries = info.data.get("boundaries", [])
        if len(values) != len(boundaries) + 1 or boundaries != sorted(boundaries):
            raise ValueError("give rising boundaries, and one value more than boundaries")
        return values

    def rate(self, step: Any, xp: Any) -> Any:
        rate = xp.full_like(step, self.values[0])
        for boundary, value in zip(self.boundaries, self.values[1:]):
            rate = xp.where(step > boundary, xp.full_like(step, value), rate)
        return rate


class Linear(_Stage):
    initial_learning_rate: NonNegativeFloat
    end_learning_rate: NonNegativeFloat
    steps: PositiveInt  # pyright: ignore[reportGeneralTypeIssues, reportIncompatibleVariableOverride]
    cycle: bool = False

    def _shaped(self, remaining: Any) -> Any:
        return remaining

    def rate(self, step: Any, xp: Any) -> Any:
        length = self.steps
        if self.cycle:
            length *= xp.maximum(_whole_periods(step - 1, self.steps, xp), 0.0) + 1
        remaining = self._shaped(xp.maximum(length - step, 0.0) / length)
        drop = self.initial_learning_rate - self.end_learning_rate
        return drop * remaining + self.end_learning_rate


class Polynomial(Linear):
    power: PositiveFloat = 1.0

    def _shaped(self, remaining: Any) -> Any:
        return remaining**self.power


class Cosine(_Stage):
    initial_learning_rate: NonNegativeFloat
    decay_steps: PositiveInt
    alpha: NonNegativeFloat = 0.0

    def model_post_init(self, context: Any, /) -> None:
        self.steps = self.steps or self.decay_steps

    def rate(self, step: Any, xp: Any) -> Any:
        angle = xp.minimum(step, float(self.decay_steps)) * (math.pi / self.decay_steps)
        return self.initial_learning_rate * (
            (1 - self.alpha) * (1 + xp.cos(angle)) / 2 + self.alpha
        )


def _whole_periods(step: Any, period: int, xp: Any) -> Any:
    # The half keeps a rounded quotient from landing just under a whole number.
    return xp.floor((step + 0.5) / period)


_SCHEDULERS = {
    kind.__name__: kind
    for kind in (Constant, Exponential, PiecewiseConstant, Linear, Polynomial, Cosine)
}


def make_schedule(setting: Any, restart_each: bool = True) -> Schedule:
    """From a number, one schedule, or a list of schedules that follow each other."""
    stages = [_stage(part) for part in (setting if isinstance(setting, list) else [setting])]
    if not stages or any(stage.steps is None for stage in stages[:-1]):
        raise Error("optimizer: learning_rate: every schedule but the last needs `steps`. Add it.")

    def schedule(step: Any, xp: Any) -> Any:
        rate, start = stages[0].rate(step, xp), 0
        for before, stage in zip(stages, stages[1:]):  # noqa: RUF007
            start += before.steps or 0
            own_step = xp.maximum(step - start, 0.0) if restart_each else step
            rate = xp.where(step >= start, stage.rate(own_step, xp), rate)
        return rate

    return schedule


def _stage(setting: Any) -> _Stage:
    if not isinstance(setting, Mapping):
        return checked(Constant, {"learning_rate": setting}, "optimizer")
    place = getattr(setting, "place", "optimizer: learning_rate")
    if "scheduler" not in setting:
        raise Error(f"{place}: 'scheduler' is missing. Add one of: {', '.join(_SCHEDULERS)}.")
    return checked(chosen_word(setting["scheduler"], _SCHEDULERS, place), setting, place)
