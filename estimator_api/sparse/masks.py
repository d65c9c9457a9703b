"""Masks as variables of a training step, and their updates on the host between steps."""

import functools
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from estimator_api.capture.steps import Arrays, Step, Variable
from estimator_api.hooks import SessionRunContext, SessionRunHook, SessionRunValues
from estimator_api.loop.messages import log
from estimator_api.sparse.algorithms import Group, MaskedWeight

SCOPE = "sparsity"


def mask_name(weight: str) -> str:
    return f"{SCOPE}/{weight}/mask"


def gradient_name(weight: str) -> str:
    return f"{SCOPE}/{weight}/gradient"


def updates_name(weight: str) -> str:
    return f"{SCOPE}/{weight}/updates"


def is_mask_state(name: str) -> bool:
    return bool(re.fullmatch(rf"{SCOPE}/.+/(mask|gradient|updates)", name))


def initial_state(group: Group, variables: Mapping[str, Variable]) -> Arrays:
    """A count of 0 updates says that the first mask is yet to be chosen."""
    state = {}
    for name, algorithm in group.assign(variables).items():
        variable = variables[name]
        state[mask_name(name)] = np.ones(variable.shape, bool)
        state[updates_name(name)] = np.zeros((), np.int32)
        if algorithm.needs_gradient:
            state[gradient_name(name)] = np.zeros(variable.shape, variable.dtype)
    return state


class MaskUpdates(SessionRunHook):
    """Step N's update follows that step and precedes its checkpoint, so no resume repeats it."""

    def __init__(self, group: Group, step: Step, seed: int) -> None:
        self._algorithms, self._step, self._seed = group.assign(step.variables), step, seed

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._last_step = session.global_step
        log.info("Sparse weights: %s", ", ".join(self._algorithms))
        state, step = session.state(), session.global_step
        new = [name for name in self._algorithms if not state[updates_name(name)]]
        due = [name for name in new if not self._algorithms[name].starts_dense(step)]
        self._update(session, due, first=True)

    def after_run(self, run_context: SessionRunContext, run_values: SessionRunValues) -> None:
        step, before = run_context.session.global_step, self._last_step
        self._last_step = step
        if step == before:  # The model is still accumulating gradients.
            return
        due = [name for name, algorithm in self._algorithms.items() if algorithm.update(step)]
        self._update(run_context.session, due)

    def _update(self, session: Any, names: list[str], first: bool = False) -> None:
        if not names:
            return
        state, changes = session.state(), {}
        for name in names:
            algorithm, updates = self._algorithms[name], int(state[updates_name(name)])
            old, step = state[mask_name(name)], session.global_step
            random = np.random.default_rng([self._seed, step, zlib.crc32(name.encode())])
            gradient = state.get(gradient_name(name))
            weight = MaskedWeight(state[name], old, gradient, step, updates, random)
            mask = algorithm.first_mask(weight) if first else algorithm.next_mask(weight)
            changes |= {mask_name(name): mask, updates_name(name): updates + 1}
            changes[name] = np.where(mask, state[name], 0)
            # An element that regrows must not inherit the momentum of its earlier life.
            for slot, initial in self._slots.get(name, {}).items():
                changes[slot] = np.where(mask & old, state[slot], initial)
        session.assign(changes)

    @functools.cached_property
    def _slots(self) -> dict[str, Arrays]:
        """For each weight, the optimizer's slots and what they start from where it is zero."""
        variables = self._step.variables
        weights = {name: v for name, v in variables.items() if v.trainable}
        zeros = {
            name: np.zeros(v.shape, v.dtype) for name, v in variables.items() if not v.optimizer
        }
        slots: dict[str, Arrays] = {}
        for name, initial in self._step.initialize(zeros).items():
            variable = variables[name]
            if variable.optimizer and not variable.added and initial.size:
                owner = _owner(name, variable, weights)
                if owner in self._algorithms:
                    slots.setdefault(owner, {})[name] = initial.flat[0]
        return slots


def _owner(slot: str, variable: Variable, weights: Mapping[str, Variable]) -> str | None:
    """Every optimizer puts the weight's name in its slot's, each with its own separators."""

    def words(name: str) -> str:
        return re.sub(r"[/._]+", " ", f"/{name}/")

    owners = [
        name
        for name, weight in weights.items()
        if weight.shape == variable.shape and words(name) in words(slot)
    ]
    return max(owners, key=len, default=None)
