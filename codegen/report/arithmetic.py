"""The model's own arithmetic in a phase, told apart from what its tiling adds.

Values are numbered as they pass through copies and flows, so what several kernels or replicas each
work out from the same values counts once.
"""

import copy
import functools
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from codegen.estimate.bounds import peak_rate, summing_cycles
from dialects.nn.recomputed import is_recomputed
from wafer_model import costs, isa
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.streams import send_of
from wafer_model.loader.wiring import InstructionKey
from wafer_model.program.instructions import Compute, End, Exchange, Loop, Recv
from wafer_model.program.wire import nonzero
from wafer_model.target import Target

_COPY = isa.Map("copy")
# These keep their operand's elements.
_KEEPING = isa.View | isa.Narrow | isa.Widen


@dataclass
class Work:
    """A kernel's cycles of arithmetic without start-up, summed over its PEs: all that they run,
    and the model's `own` part of that."""

    tiled: float = 0
    own: float = 0


class Total(NamedTuple):
    multiply_adds: int
    other_cycles: int


def without_start_up(target: Target) -> Target:
    starts = ("loop_start_cycles", "vector_start_cycles", "issue_cycles")
    return target.model_copy(update=dict.fromkeys(starts, 0))


def computes(operation: isa.Operation) -> bool:
    """The others only move elements, or change their format for mixed precision."""
    return operation != _COPY and not isinstance(operation, _KEEPING | isa.Broadcast | isa.Concat)


class _Value(NamedTuple):
    """`real` counts the elements that are no padding. `sparse` names the weight, if it came so.

    `ready` is the earliest cycle of a step at which it can exist, and then the cycles since each
    state that it depends on was read.
    """

    number: int
    real: int
    ready: np.ndarray
    sparse: str = ""


class Arithmetic:
    """`path` is the least time of the longest chain of dependent ops to an output, and `loop` that
    of the longest from a state to its own update. `rate` is the fastest product's peak.

    `inputs` holds the streamed weights, whose zeros do not count where a product skips them.
    """

    def __init__(self, loaded: LoadedPhase, inputs: Mapping[str, Any]) -> None:
        self._loaded, self._inputs = loaded, inputs
        self._ideal = copy.copy(loaded)
        self._ideal.target = without_start_up(loaded.target)
        self.kernels = [Work() for _ in loaded.kernels]
        self.multiply_adds, self.rate, self.path, self.loop = 0, 1, 0.0, 0.0
        states = dict.fromkeys(buffer.source for _, buffer in loaded.phase.buffers("state"))
        self._states = {source: n for n, source in enumerate(states, 1)}
        self._start = np.append(0, np.full(len(states), -np.inf)).astype(np.float32)
        self._numbers: dict[Hashable, int] = {}
        self._values: dict[tuple[int, str], _Value] = {}
        self._follow()

    def limit(self, cycles: float) -> None:
        """Takes all own work past `cycles` for repeats, from each kernel alike."""
        if (own := sum(work.own for work in self.kernels)) > cycles:
            for work in self.kernels:
                work.own *= cycles / own

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _read(self, k: int, name: str) -> _Value:
        kernel = self._loaded.kernels[k]
        buffer = kernel.by_name[kernel.storage(name)]
        if (k, buffer.name) in self._values:
            return self._values[k, buffer.name]
        ready = self._start.copy()
        ready[self._states[buffer.source] if buffer.kind == "state" else 0] = 0
        number = self._number((buffer.kind, buffer.source or (k, buffer.name), buffer.shape))
        return _Value(number, math.prod(buffer.shape), ready)

    def _write(self, k: int, name: str, value: _Value) -> None:
        kernel = self._loaded.kernels[k]
        buffer = kernel.by_name[kernel.storage(name)]
        self._values[k, buffer.name] = value._replace(real=min(value.real, math.prod(buffer.shape)))
        if kernel.on_host:
            self.path = max(self.path, float(value.ready[0]))
        if buffer.kind == "state":
            self.loop = max(self.loop, float(value.ready[self._states[buffer.source]]))

    def _viewed(self, value: _Value, view: isa.Operation) -> _Value:
        return value._replace(number=self._number((view, value.number)))

    def _follow(self) -> None:
        loaded, turns = self._loaded, [1] * len(self.kernels)
        sent: dict[InstructionKey, _Value] = {}
        for k, index in loaded.order:
            step = loaded.kernels[k].program[index]
            if send := send_of(step):
                sent[k, index] = self._read(k, send.buffer)
                if send.sparse:
                    source = loaded.kernels[k].by_name[send.buffer].source
                    sent[k, index] = sent[k, index]._replace(sparse=source)
            if isinstance(step, Loop | End):
                turns[k] = step.turns if isinstance(step, Loop) else 1
            elif isinstance(step, Recv):
                value = sent[loaded.transfer_at[k, index].sender]
                self._write(k, step.buffer, functools.reduce(self._viewed, step.views, value))
            elif isinstance(step, Exchange):
                self._write(k, step.buffer, self._read(k, step.source))
            elif isinstance(step, Compute):
                self._write(
                    k, step.output, self._compute(k, step, turns[k], loaded.kernels[k].times(index))
                )

    def _compute(self, k: int, step: Compute, turns: int, times: int) -> _Value:
        kernel, operation = self._loaded.kernels[k], step.operation
        tiled = self._ideal.compute_cycles(k, step) * turns * times * kernel.width * kernel.height
        self.kernels[k].tiled += tiled
        operands = [self._read(k, name) for name in step.inputs]
        if operation == _COPY:
            return operands[0]
        if isinstance(operation, _KEEPING):
            return self._viewed(operands[0], operation)
        shapes = [kernel.by_name[name].shape for name in step.inputs]
        result = kernel.by_name[step.output].shape
        key = operation, result, *(operand.number for operand in operands)
        ready = functools.reduce(np.maximum, (x.ready for x in operands), self._start)
        if computes(operation):
            ready = ready + self._least_cycles(operation, shapes, result)
            if key not in self._numbers and not is_recomputed(step.layer):
                own = self._count(k, step, operands, shapes, result, times)
                self.kernels[k].own += min(own, tiled)
        return _Value(self._number(key), math.prod(result), ready)

    def _count(
        self,
        k: int,
        step: Compute,
        operands: list[_Value],
        shapes: list[isa.Shape],
        result: isa.Shape,
        times: int,
    ) -> float:
        """Counts an op's multiply-adds, and gives the cycles that one PE would need for it."""
        loaded, operation = self._loaded, step.operation
        if not isinstance(operation, isa.Product):
            if isinstance(operation, isa.Scatter) and step.in_place:
                return times * int(operation.cycles_in_place(self._ideal.target, shapes))
            return times * int(operation.cycles(self._ideal.target, shapes, result))
        real = [operand.real for operand in operands]
        if any(operand.sparse for operand in operands) and self._skips_zeros(k, step):
            real = [
                min(x.real, self._nonzeros(x.sparse, math.prod(shape)))
                for x, shape in zip(operands, shapes)
            ]
        sizes = operation.dimensions(shapes, result)
        # No element is used more often than this, so the zeros put between elements drop out.
        taps = math.prod(shapes[1][:-3]) if isinstance(operation, isa.Conv) else 1
        count = times * min(math.prod(sizes), real[0] * taps * sizes.right, real[1] * sizes.left)
        rate = peak_rate(loaded.target, operation.half, operation.run)
        self.multiply_adds, self.rate = self.multiply_adds + count, max(self.rate, rate)
        return count / rate

    def _skips_zeros(self, k: int, step: Compute) -> bool:
        loaded = self._loaded
        dense = costs.compute_cycles(loaded.target, loaded.kernels[k], step)
        return loaded.compute_cycles(k, step) < dense

    def _nonzeros(self, source: str, size: int) -> float:
        if source not in self._inputs:
            return round(size * (1 - self._loaded.assumed_sparsity)) if source else math.inf
        stack = np.asarray(self._inputs[source])
        return int(np.count_nonzero(nonzero(stack))) * size // max(stack.size, 1)

    def _least_cycles(
        self, operation: isa.Operation, shapes: list[isa.Shape], result: isa.Shape
    ) -> float:
        """For one element of the result, on as many PEs as help."""
        target, ones = self._loaded.target, [(1,) * len(shape) for shape in shapes]
        cycles = float(operation.cycles(target, ones, (1,) * len(result)))
        if isinstance(operation, isa.Product):
            terms = operation.dimensions(shapes, result).summed
            return cycles + summing_cycles(terms, peak_rate(target, operation.half, operation.run))
        if isinstance(operation, isa.Reduce):
            terms = math.prod(shapes[0]) // max(math.prod(result), 1)
            return cycles + summing_cycles(terms, target.add_rate)
        return cycles
