"""How each algorithm chooses a weight's mask. True keeps an element."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from estimator_api.capture.steps import Variable
from estimator_api.sparse.filters import Filter, ParamFilter
from estimator_api.sparse.schedules import (
    Constant,
    Cycling,
    HyperParameterSchedule,
    build,
    make_hyperparam_schedule,
    make_update_schedule,
)
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word, closest, suggestion

_INIT_METHODS = ("topk", "random", "from_zeros")
# A schedule that is meant to end on 0 or 1 may miss it by a rounding.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class MaskedWeight:
    """A weight at the moment that its mask is chosen."""

    values: np.ndarray
    mask: np.ndarray
    # The last step's gradient, masked elements included, if the algorithm needs it.
    gradient: np.ndarray | None
    step: int
    updates: int
    random: np.random.Generator

    def largest(self, scores: np.ndarray, count: int) -> np.ndarray:
        """A mask of exactly `count` elements. Ties are drawn, so that no corner is favored."""
        if count == 0:
            return np.zeros(scores.shape, bool)
        flat = np.nan_to_num(scores.ravel())
        threshold = np.partition(flat, -count)[-count]
        chosen, tied = flat > threshold, np.flatnonzero(flat == threshold)
        chosen[self.random.choice(tied, count - int(chosen.sum()), replace=False)] = True
        return chosen.reshape(scores.shape)

    def strongest(self, count: int) -> np.ndarray:
        return self.largest(np.where(self.mask, np.abs(self.values), -1), count)


class SparsityAlgorithm(ABC):
    """`sparsity` is the fraction of each chosen weight that is zero: a number or a schedule."""

    needs_gradient = False
    prunes_gradually = False

    def __init__(
        self,
        sparsity: Any,
        update: Any = None,
        param_filter: ParamFilter = None,
        init_method: str = "topk",
    ) -> None:
        self._fractions: dict[str, HyperParameterSchedule] = {}
        self.sparsity = self._fraction_schedule("sparsity", sparsity)
        self.update, self.filter = make_update_schedule(update), Filter(param_filter)
        methods = {method: method for method in _INIT_METHODS}
        self.init_method = chosen_word(init_method, methods, "init_method")

    def _fraction_schedule(self, key: str, setting: Any) -> HyperParameterSchedule:
        self._fractions[key] = schedule = make_hyperparam_schedule(setting, key)
        for updates in range(len(schedule.values) if isinstance(schedule, Cycling) else 1):
            self._fraction(key, 0, updates)
        return schedule

    def _fraction(self, key: str, step: int, updates: int) -> float:
        try:
            value = self._fractions[key](step, updates)
        except OverflowError:
            value = math.inf
        if -_ROUNDING <= value <= 1 + _ROUNDING:
            return min(max(value, 0), 1)
        if step == 0:
            raise Error(f"{key} is {value:g}. Give a fraction from 0 to 1.")
        raise Error(
            f"{key} is {value:g} at step {step}, outside 0 to 1. Change its schedule, or end the "
            "updates earlier with `update: {stop: ...}`."
        )

    def check_until(self, last_step: int) -> None:
        """Refuses before training a schedule that would have left its range by the end."""
        for key in self._fractions:
            self._fraction(key, self.update.latest(last_step) or 0, 0)

    def _kept(self, weight: MaskedWeight) -> int:
        # A first mask in the middle of a run takes the sparsity of the update before it.
        step = self.update.latest(weight.step) or 0
        size = weight.values.size
        # Zeros that were there before the first update use up none of a list of sparsities.
        unused = self.init_method == "from_zeros" and not self.update(0)
        return size - round(size * self._fraction("sparsity", step, weight.updates - unused))

    def starts_dense(self, step: int) -> bool:
        """A sparsity that changes has its first value at the first update, and none before."""
        changes = self.prunes_gradually or not isinstance(self.sparsity, Constant)
        return changes and self.init_method != "from_zeros" and self.update.latest(step) is None

    def first_mask(self, weight: MaskedWeight) -> np.ndarray:
        if self.init_method == "from_zeros":
            return weight.values != 0
        if self.init_method == "random":
            return weight.largest(weight.random.random(weight.values.shape), self._kept(weight))
        return weight.strongest(self._kept(weight))

    @abstractmethod
    def next_mask(self, weight: MaskedWeight) -> np.ndarray: ...


class Static(SparsityAlgorithm):
    """The first mask stays."""

    def __init__(
        self, sparsity: float, param_filter: ParamFilter = None, init_method: str = "topk"
    ) -> None:
        super().__init__(sparsity, {"steps": []}, param_filter, init_method)
        if not isinstance(self.sparsity, Constant):
            raise Error("sparsity is a schedule, and Static keeps one mask. Choose GMP.")

    def next_mask(self, weight: MaskedWeight) -> np.ndarray:
        return weight.mask


class GMP(SparsityAlgorithm):
    """Gradual magnitude pruning: each update keeps the largest elements."""

    prunes_gradually = True

    def next_mask(self, weight: MaskedWeight) -> np.ndarray:
        return weight.strongest(self._kept(weight))


class _DropAndRegrow(SparsityAlgorithm, ABC):
    def __init__(
        self,
        sparsity: Any,
        update: Any = None,
        param_filter: ParamFilter = None,
        init_method: str = "topk",
        drop_fraction: Any = 0.3,
    ) -> None:
        super().__init__(sparsity, update, param_filter, init_method)
        self.drop_fraction = self._fraction_schedule("drop_fraction", drop_fraction)

    @abstractmethod
    def _regrow_score(self, weight: MaskedWeight) -> np.ndarray:
        """For each element, a score of 0 or more. The highest regrow."""

    def next_mask(self, weight: MaskedWeight) -> np.ndarray:
        kept, active = self._kept(weight), int(weight.mask.sum())
        # The first mask dropped nothing, so a Cycling fraction starts at the first update.
        dropped = round(active * self._fraction("drop_fraction", weight.step, weight.updates - 1))
        # No more can go than there are masked elements to take their place.
        staying = max(min(active - dropped, kept), kept - (weight.mask.size - active))
        scores = np.where(weight.mask, -1, self._regrow_score(weight))
        return weight.strongest(staying) | weight.largest(scores, kept - staying)


class SET(_DropAndRegrow):
    """Sparse evolutionary training: drops the smallest elements, and regrows at random."""

    def _regrow_score(self, weight: MaskedWeight) -> np.ndarray:
        return weight.random.random(weight.values.shape)


class RigL(_DropAndRegrow):
    """Drops the smallest elements, and regrows those with the largest gradient."""

    needs_gradient = True

    def _regrow_score(self, weight: MaskedWeight) -> np.ndarray:
        assert weight.gradient is not None
        return np.abs(weight.gradient)


class Group:
    """Algorithms for different weights. Of those whose filters take a weight, the first has it."""

    def __init__(self, algorithms: Sequence[SparsityAlgorithm]) -> None:
        self.algorithms = list(algorithms)

    def algorithm_for(self, name: str, variable: Variable) -> SparsityAlgorithm | None:
        if not variable.trainable:
            return None
        return next((each for each in self.algorithms if each.filter(name, variable)), None)

    def check_until(self, last_step: int) -> None:
        for algorithm in self.algorithms:
            algorithm.check_until(last_step)

    def assign(self, variables: Mapping[str, Variable]) -> dict[str, SparsityAlgorithm]:
        weights = {name: variable for name, variable in variables.items() if variable.trainable}
        for algorithm in self.algorithms:
            algorithm.filter.require_matches(weights)
        found = {name: self.algorithm_for(name, variable) for name, variable in weights.items()}
        return {name: algorithm for name, algorithm in found.items() if algorithm}


_ALGORITHMS = {kind.__name__: kind for kind in (Static, GMP, SET, RigL)}


def configure(setting: Any) -> Group:
    """From an algorithm, a `sparsity` section of params.yaml, or a list of those."""
    if isinstance(setting, Group):
        return setting
    parts = setting if isinstance(setting, list | tuple) and setting else [setting]
    return Group([_algorithm(part) for part in parts])


def _algorithm(setting: Any) -> SparsityAlgorithm:
    if isinstance(setting, SparsityAlgorithm):
        return setting
    if not isinstance(setting, Mapping):
        raise Error(
            f"sparsity: {setting!r} is no algorithm. Give one of estimator_api.sparse, or keys "
            "such as {algorithm: static, sparsity: 0.5}."
        )
    place, keys = getattr(setting, "place", "sparsity"), dict(setting)
    for key in keys:
        if key != "algorithm" and closest(key, ["algorithm"]):
            raise Error(f"{place}: {key!r} is unknown. {suggestion(key, ['algorithm'])}")
    kind = chosen_word(keys.pop("algorithm", None) or "Static", _ALGORITHMS, f"{place}: algorithm")
    return build(kind, keys, place)
