"""Values that change in training, such as the sparsity, and the steps at which masks change."""

import inspect
import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from wafer_model.errors import Error
from wafer_model.spelling import chosen_word, suggestion

Built = TypeVar("Built")


def build(kind: Callable[..., Built], keys: Mapping[str, Any], place: str) -> Built:
    """Calls `kind` with a section's keys. A mistake is named by its place and key."""
    parameters = inspect.signature(kind).parameters
    for key in keys:
        if key not in parameters:
            raise Error(f"{place}: {key!r} is unknown. {suggestion(key, parameters)}")
    given = {key: value for key, value in keys.items() if value is not None}
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in given:
            raise Error(f"{place}: {key!r} is missing. Add it.")
    try:
        return kind(**given)
    except Error as error:
        raise Error(f"{place}: {error}") from None


def number(value: Any, key: str) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(found := float(value)):
            return found
    except (TypeError, ValueError):
        pass
    raise Error(f"{key} is {value!r}. Give a number.")


def whole(value: Any, key: str, least: int = 0) -> int:
    found = number(value, key)
    if found % 1 or found < least:
        raise Error(f"{key} is {value!r}. Give a whole number of {least} or more.")
    return int(found)


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


class HyperParameterSchedule(ABC):
    @abstractmethod
    def __call__(self, step: int, updates: int = 0) -> float:
        """The value at a step, before which a mask has been chosen `updates` times."""


class _Formula(HyperParameterSchedule, ABC):
    def __post_init__(self) -> None:
        for key, value in vars(self).items():
            setattr(self, key, number(value, key))


@dataclass
class Constant(_Formula):
    value: float

    def __call__(self, step: int, updates: int = 0) -> float:
        return self.value


@dataclass
class Linear(_Formula):
    init: float
    slope: float

    def __call__(self, step: int, updates: int = 0) -> float:
        return self.init + self.slope * step


@dataclass
class Exp(_Formula):
    init: float
    gamma: float
    final: float = 1.0

    def __call__(self, step: int, updates: int = 0) -> float:
        return self.final + (self.init - self.final) * math.exp(step * self.gamma)


@dataclass
class Power(_Formula):
    init: float
    beta: float

    def __call__(self, step: int, updates: int = 0) -> float:
        return self.init * self.beta**step


@dataclass
class Cosine(_Formula):
    """Falls from `init` to `minimum` in `half_period` steps, then rises again."""

    init: float
    half_period: float
    minimum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.half_period <= 0:
            raise Error(f"half_period is {self.half_period:g}. Give a number above 0.")

    def __call__(self, step: int, updates: int = 0) -> float:
        height = (1 + math.cos(math.pi * step / self.half_period)) / 2
        return self.minimum + (self.init - self.minimum) * height


@dataclass
class Cycling(HyperParameterSchedule):
    """The next value at each update. Checkpoints hold the count of updates."""

    values: Sequence[float]

    def __post_init__(self) -> None:
        if not _is_list(self.values) or not (values := list(self.values)):
            raise Error(f"values is {self.values!r}. Give a list of one or more numbers.")
        self.values = [number(value, "one of the values") for value in values]

    def __call__(self, step: int, updates: int = 0) -> float:
        return self.values[updates % len(self.values)]


@dataclass
class Lambda(HyperParameterSchedule):
    fn: Callable[[int], float]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise Error(f"fn is {self.fn!r}. Give a Python function of the step.")

    def __call__(self, step: int, updates: int = 0) -> float:
        return number(self.fn(step), f"the result of fn({step})")


_TYPES = {kind.__name__: kind for kind in (Constant, Linear, Exp, Power, Cosine, Cycling, Lambda)}


def make_hyperparam_schedule(schedule: Any, place: str = "schedule") -> HyperParameterSchedule:
    """From a schedule, a number, a list, a function of the step, or a dict with `type`."""
    if isinstance(schedule, HyperParameterSchedule):
        return schedule
    if isinstance(schedule, Mapping):
        keys = dict(schedule)
        if "type" not in keys:
            raise Error(f"{place}: 'type' is missing. Add one of: {', '.join(_TYPES)}.")
        return build(chosen_word(keys.pop("type"), _TYPES, f"{place}: type"), keys, place)
    if callable(schedule):
        return Lambda(schedule)  # pyright: ignore[reportArgumentType]
    if _is_list(schedule) and getattr(schedule, "ndim", 1):
        return build(Cycling, {"values": schedule}, place)
    return Constant(number(schedule, place))


class UpdateSchedule(ABC):
    @abstractmethod
    def latest(self, step: int) -> int | None:
        """The last step with an update, up to and including this one."""

    def __call__(self, step: int) -> bool:
        return self.latest(step) == step


@dataclass
class FreqSchedule(UpdateSchedule):
    """The steps of range(start, stop, freq)."""

    freq: int = 1
    start: int = 0
    stop: int | None = None

    def __post_init__(self) -> None:
        self.freq, self.start = whole(self.freq, "freq", 1), whole(self.start, "start")
        if self.stop is not None:
            self.stop = whole(self.stop, "stop", self.start + 1)

    def latest(self, step: int) -> int | None:
        end = step + 1 if self.stop is None else min(step + 1, self.stop)
        steps = range(self.start, end, self.freq)
        return steps[-1] if steps else None


@dataclass
class ListSchedule(UpdateSchedule):
    steps: Sequence[int]

    def __post_init__(self) -> None:
        listed: Any = self.steps if _is_list(self.steps) else [self.steps]
        self.steps = [whole(step, "one of the steps") for step in listed]

    def latest(self, step: int) -> int | None:
        return max((listed for listed in self.steps if listed <= step), default=None)


def make_update_schedule(update: Any, place: str = "update") -> UpdateSchedule:
    """From None (every step), {freq, start, stop} or {steps}."""
    if update is None or isinstance(update, UpdateSchedule):
        return update or FreqSchedule()
    if not isinstance(update, Mapping):
        example = f"{{freq: {update}}}" if isinstance(update, numbers.Real) else "{freq: 100}"
        raise Error(f"{place} is {update!r}. Give {example}, or {{steps: [100, 200]}}.")
    known = ("freq", "start", "stop", "steps")
    for key in update:
        if key not in known:
            raise Error(f"{place}: {key!r} is unknown. {suggestion(key, known)}")
    if "steps" in update and len(update) > 1:
        raise Error(f"{place}: steps lists every update. Remove it, or freq, start and stop.")
    return build(ListSchedule if "steps" in update else FreqSchedule, update, place)
