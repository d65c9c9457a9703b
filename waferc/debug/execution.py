"""Runs one step of a model at any level, an op at a time, on whole tensors in NumPy.

nn modules, PE programs and the host's store all go through one Arithmetic. So the same op gives
the same bits at every level, and a subclass sees every value that any of them makes.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from dialects.nn.interpreter import run_ops
from wafer_model import isa
from wafer_model.artifact.folder import Interface
from wafer_model.loader.phase import BufferKey, LoadedPhase
from wafer_model.loader.wiring import StepKey
from wafer_model.program.instructions import Compute, Exchange, Recv, Send
from wafer_model.program.kernel import Kernel
from wafer_model.program.lifetimes import lifetimes
from wafer_model.program.tiles import from_tiles
from wafer_model.runtime.store import STATE_PREFIX, StoreProgram

Arrays = Mapping[str, np.ndarray]


class Work(NamedTuple):
    """What makes a value: an op, an instruction of a kernel, or with no operation a leaf."""

    name: str
    layer: str = ""
    operation: isa.Operation | None = None
    op: nn.NnOp[Any] | None = None
    kernel: Kernel | None = None
    instruction: int = 0

    def __str__(self) -> str:
        text = f"{self.name} of layer {self.layer!r}" if self.layer else self.name
        at = (
            f" (kernel {self.kernel.name!r}, instruction {self.instruction})" if self.kernel else ""
        )
        return text + at


class Tensor(NamedTuple):
    array: np.ndarray
    note: Any = None


Tensors = dict[str, Tensor]


@dataclass
class Outcome:
    """A state has one value for each replica or kernel that keeps it."""

    outputs: Tensors = field(default_factory=dict)
    state: dict[str, list[Tensor]] = field(default_factory=dict)


class Arithmetic:
    def compute(self, work: Work, operands: Sequence[np.ndarray]) -> np.ndarray:
        assert work.operation is not None
        result = work.operation.infer(*map(isa.spec_of_array, operands))
        return isa.evaluate(work.operation, operands, result)

    def note(self, work: Work, operands: Sequence[Tensor], result: np.ndarray) -> Any:
        """Something to keep with the result, and to find on it where it is an operand."""

    def made(self, work: Work, result: Any, operands: Sequence[Tensor] = ()) -> Tensor:
        # NumPy's order of summation follows the layout in memory, so there is only one.
        array = np.asarray(result, order="C")
        return Tensor(array, self.note(work, operands, array))

    def apply(self, work: Work, operands: Sequence[Tensor]) -> Tensor:
        return self.made(work, self.compute(work, [x.array for x in operands]), operands)

    def on_host(
        self, call: nn.HostCall, layer: str, operands: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        from waferc.compiler.host_ops import run_host_op  # Loads onnx.

        results = run_host_op(call, [x.array for x in operands])
        return [self.made(Work(f"host op {call.op_type}", layer), x, operands) for x in results]


# Takes the inputs, and the states that do not start from their initial values.
Executable = Callable[[Arithmetic, Tensors, Arrays], Outcome]


def fed(arithmetic: Arithmetic, feeds: Arrays) -> Tensors:
    return {name: arithmetic.made(Work(f"input {name!r}"), x) for name, x in feeds.items()}


def run_module(module: ModuleOp, arithmetic: Arithmetic, inputs: Tensors, state: Arrays) -> Outcome:
    def apply(op: nn.ComputeOp, operands: Sequence[Tensor]) -> Tensor:
        return arithmetic.apply(Work(op.record.name, op.layer, op.record, op), operands)

    def load(op: nn.DataOp, array: np.ndarray) -> Tensor:
        if isinstance(op, nn.StateOp):
            return arithmetic.made(Work(f"state {op.record.name!r}"), array)
        return arithmetic.made(Work("constant", op.layer), array)

    def on_host(op: nn.HostOp, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        return arithmetic.on_host(op.record, op.layer, operands)

    outputs, states = run_ops(module, inputs, state, apply, load, on_host)
    outcome = Outcome(outputs)
    for op, value in states.items():
        outcome.state.setdefault(op.record.name, []).append(value)
    return outcome


@dataclass(frozen=True)
class Programs:
    """PE programs, an order to run them in, each receive's send, and the resident buffers.

    A buffer is one tensor, so loops and collectives have nothing to do: verifying a program has
    proved that chunks cover it, and that every partial result is completed.
    """

    kernels: Sequence[Kernel]
    order: Sequence[StepKey]
    origins: Mapping[StepKey, StepKey]
    resident: Mapping[BufferKey, np.ndarray]

    @classmethod
    def of(
        cls, loaded: LoadedPhase, resident: Mapping[BufferKey, np.ndarray] | None = None
    ) -> "Programs":
        """Who hears whom follows from the router tables."""
        origins = {
            transfer.receiver: transfer.sender
            for transfer in loaded.transfers
            if transfer.sender != transfer.receiver
        }
        if resident is None:
            resident = {
                key: from_tiles(loaded.phase.tiles[key], buffer.shape, buffer.layout)
                for key, buffer in loaded.phase.buffers("constant", "state")
            }
        return cls(loaded.kernels, loaded.order, origins, resident)

    def _loaded(self, arithmetic: Arithmetic, state: Arrays) -> dict[BufferKey, Tensor]:
        memory = {}
        for (k, name), array in self.resident.items():
            kernel, buffer = self.kernels[k], self.kernels[k].by_name[name]
            if buffer.kind == "state":
                work, array = Work(f"state {buffer.source!r}"), state.get(buffer.source, array)
            else:
                users = (
                    s
                    for s in kernel.program
                    if isinstance(s, Compute) and name in map(kernel.storage, s.inputs)
                )
                work = Work("constant", next((step.layer for step in users), ""))
            memory[k, name] = arithmetic.made(work, array)
        return memory

    def __call__(self, arithmetic: Arithmetic, inputs: Tensors, state: Arrays) -> Outcome:
        memory, outcome = self._loaded(arithmetic, state), Outcome()
        ending: dict[StepKey, list[str]] = defaultdict(list)
        for k, kernel in enumerate(self.kernels):
            for name, (_, last) in lifetimes(kernel).items():
                ending[k, last].append(name)
        in_flight: dict[StepKey, Tensor] = {}
        for k, index in self.order:
            kernel, step = self.kernels[k], self.kernels[k].program[index]
            if isinstance(step, Compute):
                work = Work(step.operation.name, step.layer, step.operation, None, kernel, index)
                operands = [memory[k, kernel.storage(name)] for name in step.inputs]
                memory[k, kernel.storage(step.output)] = arithmetic.apply(work, operands)
            elif isinstance(step, Exchange):
                memory[k, step.buffer] = memory[k, step.source]
            elif isinstance(step, Send):
                source = kernel.by_name[step.buffer].source
                in_flight[k, index] = inputs[source] if kernel.on_host else memory[k, step.buffer]
            elif isinstance(step, Recv):
                own = step.own
                value = memory[k, own.buffer] if own else in_flight.pop(self.origins[k, index])
                for view in step.views:
                    work = Work(f"{view.name} in {step.flow}", "", view, None, kernel, index)
                    value = arithmetic.apply(work, [value])
                if kernel.on_host:
                    outcome.outputs[kernel.by_name[step.buffer].source] = value
                else:
                    memory[k, step.buffer] = value
            for name in ending[k, index]:
                memory.pop((k, name), None)
        for k, name in self.resident:
            if (buffer := self.kernels[k].by_name[name]).kind == "state":
                outcome.state.setdefault(buffer.source, []).append(memory[k, name])
        return outcome


@dataclass(frozen=True)
class WholeStep:
    """The phases, with all that the host does before, between and after them."""

    interface: Interface
    stored: Arrays
    phases: Sequence[Executable]

    def __call__(self, arithmetic: Arithmetic, inputs: Tensors, state: Arrays) -> Outcome:
        def run_store(program: StoreProgram) -> None:
            for step in program.steps:
                work = Work(f"{step.operation.name} on the host", step.layer, step.operation)
                memory[step.output] = arithmetic.apply(work, [memory[x] for x in step.inputs])

        interface, memory, outcome = self.interface, dict(inputs), Outcome()
        states = {
            x: x.removeprefix(STATE_PREFIX) for x in self.stored if x.startswith(STATE_PREFIX)
        }
        for key, array in self.stored.items():
            if key in states:
                work, array = Work(f"state {states[key]!r}"), state.get(states[key], array)
            else:
                work = Work("streamed weight")
            memory[key] = arithmetic.made(work, array)
        run_store(interface.store.before)
        for number in range(len(self.phases) + 1):
            for step in (step for step in interface.host_steps if step.before == number):
                call = nn.HostCall(step.op_type, step.reason, step.model)
                results = arithmetic.on_host(call, step.layer, [memory[x] for x in step.inputs])
                memory |= zip((port.name for port in step.outputs), results)
            if number < len(self.phases):
                done = self.phases[number](arithmetic, memory, state)
                memory |= done.outputs
                outcome.state |= done.state
        run_store(interface.store.after)
        newest = dict(interface.store.updates)
        outcome.state |= {name: [memory[newest.get(key, key)]] for key, name in states.items()}
        for port, name in zip(interface.outputs, interface.results):
            outcome.outputs[port.name] = memory[name]
        return outcome
