"""The host's store: streamed weights and optimizer state, and the work that the host does on them.

Before a step it prepares what it streams. After the step it applies the optimizer to the gradients
that came back. With replicas it deals out the batch and joins the outputs. `wafer_model.system`
times it by the bytes that it moves.
"""

import functools
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from wafer_model import isa
from wafer_model.program.instructions import TaggedCompute

Tensors = dict[str, Any]
STATE_PREFIX = "state:"
# The words that stand for a streamed model's code. No other model's store has them.
# Code that comes with streamed weights, and code that comes alone for a step too long for a PE.
CODE, OVERLAYS = "store:code", "store:overlays"
# The number of the wafer that the store is serving, where several share a batch.
WAFER = "store:wafer"


@dataclass(frozen=True)
class StoreProgram:
    """`steps` read and write tensors of the host's memory; only `results` are kept."""

    steps: tuple[TaggedCompute, ...] = ()
    results: tuple[str, ...] = ()

    def only(self, wanted: Iterable[str]) -> "StoreProgram":
        """The part that computes these tensors."""
        needed, steps = set(wanted := list(wanted)), []
        for step in reversed(self.steps):
            if step.output in needed:
                needed.update(step.inputs)
                steps.append(step)
        made = {step.output for step in steps}
        return StoreProgram(tuple(reversed(steps)), tuple(x for x in wanted if x in made))


@dataclass(frozen=True)
class StorePlan:
    """`updates` pairs each stored state with the tensor that is its next value.

    Where wafers share a batch, `before`, the phase and `collect` run for each of them. `joins` then
    pairs each wafer's part with the stack of all those parts, which `after` sums.
    """

    before: StoreProgram = StoreProgram()
    after: StoreProgram = StoreProgram()
    updates: tuple[tuple[str, str], ...] = ()
    collect: StoreProgram = StoreProgram()
    joins: tuple[tuple[str, str], ...] = ()


NO_STORE = StorePlan()


@functools.lru_cache(maxsize=16)
def _compiled(program: StoreProgram) -> tuple[set[str], Callable[[Tensors], Tensors]]:
    import jax

    from wafer_model.isa.xla import lower

    def run(memory: Tensors) -> Tensors:
        for step in program.steps:
            memory[step.output] = lower(step.operation, *(memory[name] for name in step.inputs))
        return {name: memory[name] for name in program.results}

    read = {name for step in program.steps for name in step.inputs}
    return read - {step.output for step in program.steps}, jax.jit(run)


def run_program(program: StoreProgram, memory: Tensors) -> Tensors:
    if not program.steps:
        return {}
    needed, run = _compiled(program)
    return run({name: memory[name] for name in needed})


def _mapped_copy(array: np.ndarray) -> np.ndarray:
    if not array.size:
        return array.copy()
    with tempfile.TemporaryFile(prefix="waferc-store-") as file:
        # Writing it out makes a full disk an error here, and not a crash on a later page fault.
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        return np.asarray(np.memmap(file, array.dtype, "r+", shape=array.size)).reshape(array.shape)


class Store:
    """Constants stay mapped from the artifact's file; states are mapped from scratch files."""

    def __init__(self, plan: StorePlan, stored: Mapping[str, np.ndarray]) -> None:
        self.plan = plan
        self.state = {
            name.removeprefix(STATE_PREFIX): _mapped_copy(array)
            for name, array in stored.items()
            if name.startswith(STATE_PREFIX)
        }
        self.tensors = dict(stored) | {STATE_PREFIX + name: x for name, x in self.state.items()}

    def begin(self, feeds: Tensors, wafer: int = 0) -> Tensors:
        """The host's memory as the first phase finds it."""
        memory = self.tensors | feeds | {WAFER: np.int32(wafer)}
        return memory | run_program(self.plan.before, memory)

    def parts(self, memory: Tensors) -> list[np.ndarray]:
        """What one wafer adds to the step."""
        memory = memory | run_program(self.plan.collect, memory)
        return [np.asarray(memory[part]) for part, _ in self.plan.joins]

    def joined(self, parts: list[list[np.ndarray]]) -> Tensors:
        return {name: np.stack(each) for (_, name), *each in zip(self.plan.joins, *parts)}

    def finish(self, memory: Tensors, results: tuple[str, ...]) -> list[Any]:
        """Updates the states, and returns the step's results."""
        memory = memory | run_program(self.plan.after, memory)
        if not self.state:
            return [memory[name] for name in results]
        # JAX may read a mapped state without copying it, so all that needs it must be done first.
        outputs = [np.array(memory[name]) for name in results]
        values = [np.asarray(memory[new]) for _, new in self.plan.updates]
        held = self.state.values()
        values = [x.copy() if any(np.may_share_memory(x, y) for y in held) else x for x in values]
        for (state, _), value in zip(self.plan.updates, values):
            self.tensors[state][...] = value
        return outputs


def result_specs(program: StoreProgram, memory: Mapping[str, isa.TensorSpec]) -> dict[str, Any]:
    """The types of all that a program computes. Raises KeyError or ShapeError if it is unsound."""
    known = dict(memory)
    for step in program.steps:
        known[step.output] = step.operation.infer(*(known[name] for name in step.inputs))
    return {name: known[name] for name in program.results}
