"""The inputs and states on which a model is tried."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from wafer_model import isa
from wafer_model.artifact.contents import Port
from wafer_model.runtime.feeds import checked_feeds
from waferc.debug.arithmetic import Arithmetic, Arrays, Executable, Outcome, fed
from waferc.debug.execution import run_module


class Trial(NamedTuple):
    """`state` has the states that do not start from their initial values; `start` has them all."""

    feeds: Arrays
    state: Arrays
    start: Arrays

    def run(self, step: Executable, arithmetic: Arithmetic) -> Outcome:
        return step(arithmetic, fed(arithmetic, self.feeds), self.state)


def _ports(module: ModuleOp) -> list[Port]:
    inputs = [(op.record, nn.spec_of(op.result)) for op in module.ops if isinstance(op, nn.InputOp)]
    return [Port(x.name, spec.shape, spec.dtype, x.declared) for x, spec in inputs]


def _step(module: ModuleOp, feeds: Arrays) -> Outcome:
    return run_module(module, plain := Arithmetic(), fed(plain, feeds), {})


def holds_nan(outcome: Outcome) -> bool:
    tensors = [*outcome.outputs.values(), *(copies[0] for copies in outcome.state.values())]
    return any((x.array != x.array).any() for x in tensors)


def _random_feeds(module: ModuleOp, seed: int) -> dict[str, np.ndarray]:
    """Integers are 0 or 1, which suits indices, labels and masks alike."""
    rng = np.random.default_rng(seed)

    def drawn(positive: bool) -> dict[str, np.ndarray]:
        feeds = {}
        for port in _ports(module):
            if port.dtype not in isa.FLOATS:
                values = rng.integers(0, 2, port.shape)
            else:
                values = (
                    rng.uniform(0.1, 0.9, port.shape) if positive else rng.normal(size=port.shape)
                )
            feeds[port.name] = np.asarray(values).astype(isa.DTYPES[port.dtype])
        return feeds

    # A logarithm of a negative number would hide every fault behind NaNs.
    return drawn(True) if holds_nan(_step(module, feeds := drawn(False))) else feeds


def feeds_for(module: ModuleOp, feeds: Mapping[str, Any] | None, seed: int) -> Arrays:
    """The given inputs in the types that PEs hold, or else random ones."""
    if feeds is None:
        return _random_feeds(module, seed)
    return {name: np.asarray(x) for name, x in checked_feeds(feeds, _ports(module)).items()}


def trials_for(module: ModuleOp, feeds: Arrays) -> list[Trial]:
    """A training step is also tried a step later, for moments that start at zero hide faults."""
    states = (op for op in module.ops if isinstance(op, nn.StateOp))
    trials = [Trial(feeds, {}, {op.record.name: op.weight.values() for op in states})]
    if any(isinstance(op, nn.UpdateOp) for op in module.ops):
        later = {name: copies[0].array for name, copies in _step(module, feeds).state.items()}
        trials.append(Trial(feeds, later, later))
    return trials
