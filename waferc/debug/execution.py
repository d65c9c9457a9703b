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
from dialects.nn.interpreter import Stacks, Turn, run_ops
from wafer_model import isa
from wafer_model.artifact.folder import Interface
from wafer_model.loader.phase import BufferKey, LoadedPhase
from wafer_model.loader.wiring import StepKey
from wafer_model.program.instructions import Compute, Exchange, Recv, Repeat, Send
from wafer_model.program.kernel import Kernel
from wafer_model.program.lifetimes import lifetimes
from wafer_model.program.tiles import from_tiles
from wafer_model.runtime.store import STATE_PREFIX, WAFER, StoreProgram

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


class _Turns(Stacks):
    """The host's stacks are read and joined by ops, so that what is noted of a value follows it."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic

    def _apply(self, operation: isa.Operation, *operands: Tensor) -> Tensor:
        return self._arithmetic.apply(
            Work(f"{operation.name} on the host", "", operation), operands
        )

    def number(self, turn: int) -> Tensor:
        return self._arithmetic.made(Work("a loop's turn"), np.int32(turn))

    def repeat(self, count: int, turn: Turn, carried: list[Tensor]) -> list[Tensor]:
        for number in range(count):
            carried = turn(self.number(number), carried)
        return carried

    def item(self, stack: Tensor, turns: Sequence[Tensor]) -> Tensor:
        return self.item_at(stack, [int(x.array) for x in turns])

    def item_at(self, stack: Tensor, at: Sequence[int]) -> Tensor:
        rest = stack.array.shape[len(at) :]
        starts, limits = (*at, *[0] * len(rest)), (*(n + 1 for n in at), *rest)
        part = self._apply(isa.Slice(starts, limits, (1,) * len(starts)), stack)
        return self._apply(isa.Reshape(rest), part)

    def stacked(self, items: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        shape = items[0].array.shape
        rows = (self._apply(isa.Reshape((1, *shape)), x) for x in items)
        return self._apply(isa.Reshape((*counts, *shape)), self._apply(isa.Concat(0), *rows))


def run_module(module: ModuleOp, arithmetic: Arithmetic, inputs: Tensors, state: Arrays) -> Outcome:
    def apply(op: nn.ComputeOp, operands: Sequence[Tensor]) -> Tensor:
        return arithmetic.apply(Work(op.record.name, op.layer, op.record, op), operands)

    def load(op: nn.DataOp, array: np.ndarray) -> Tensor:
        if isinstance(op, nn.StateOp):
            return arithmetic.made(Work(f"state {op.record.name!r}"), array)
        return arithmetic.made(Work("constant", op.layer), array)

    def on_host(op: nn.HostOp, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        return arithmetic.on_host(op.record, op.layer, operands)

    turns = _Turns(arithmetic)
    outputs, states = run_ops(module, inputs, state, apply, load, on_host, turns.repeat, turns)
    outcome = Outcome(outputs)
    for op, value in states.items():
        outcome.state.setdefault(op.record.name, []).append(value)
    return outcome


@dataclass(frozen=True)
class Programs:
    """PE programs, an order to run them in, each receive's send, and the resident buffers.

    A buffer is one tensor, so loops over chunks and collectives have nothing to do: verifying a
    program has proved that chunks cover it, and that every partial result is completed.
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
        memory = self._loaded(arithmetic, state)
        outcome = Outcome(_Step(self, arithmetic, inputs, memory).outputs())
        for k, name in self.resident:
            if (buffer := self.kernels[k].by_name[name]).kind == "state":
                outcome.state.setdefault(buffer.source, []).append(memory[k, name])
        return outcome


class _Step:
    """The host's ports run nothing themselves: they serve each flow when the wafer gets to it."""

    def __init__(
        self,
        programs: Programs,
        arithmetic: Arithmetic,
        inputs: Tensors,
        memory: dict[BufferKey, Tensor],
    ) -> None:
        self._programs, self._kernels, self._memory = programs, programs.kernels, memory
        self._arithmetic, self._inputs, self._turns = arithmetic, inputs, _Turns(arithmetic)
        self._sent: dict[StepKey, list[Tensor]] = defaultdict(list)

    def outputs(self) -> Tensors:
        ending: dict[StepKey, list[str]] = defaultdict(list)
        for k, kernel in enumerate(self._kernels):
            for name, (_, last) in lifetimes(kernel).items():
                # What dies in a repeat goes once that has ended.
                nest = kernel.nests[last] if last < len(kernel.program) else ()
                ending[k, nest[0] if nest else last].append(name)
        outputs = {}
        for k, index in self._programs.order:
            kernel, step = self._kernels[k], self._kernels[k].program[index]
            if not kernel.on_host:
                self._run(k, index, ())
                for name in ending[k, index]:
                    self._memory.pop((k, name), None)
            elif isinstance(step, Recv):
                buffer, sent = kernel.by_name[step.buffer], self._sent[self._origin(k, index)]
                items = [self._viewed(x, k, index) for x in sent]
                counts = buffer.source_spec.shape[: buffer.source_spec.rank - len(buffer.shape)]
                outputs[buffer.source] = self._turns.stacked(items, counts) if counts else items[-1]
        return outputs

    def _origin(self, k: int, index: int) -> StepKey:
        return self._programs.origins[k, index]

    def _run(self, k: int, index: int, turns: tuple[int, ...]) -> None:
        """Runs an instruction if it is in just as many repeats as `turns` has."""
        kernel, memory = self._kernels[k], self._memory
        step = kernel.program[index]
        if len(kernel.nests[index]) - isinstance(step, Repeat) != len(turns):
            return
        if isinstance(step, Repeat):
            for turn in range(step.turns):
                memory[k, step.counter] = self._turns.number(turn)
                for inner in range(index + 1, kernel.repeats[index]):
                    self._run(k, inner, (*turns, turn))
        elif isinstance(step, Compute):
            work = Work(step.operation.name, step.layer, step.operation, None, kernel, index)
            operands = [memory[k, kernel.storage(name)] for name in step.inputs]
            memory[k, kernel.storage(step.output)] = self._arithmetic.apply(work, operands)
        elif isinstance(step, Exchange):
            memory[k, step.buffer] = memory[k, step.source]
        elif isinstance(step, Send):
            self._sent[k, index].append(memory[k, step.buffer])
        elif isinstance(step, Recv):
            value = memory[k, step.own.buffer] if step.own else self._heard(k, index, turns)
            memory[k, step.buffer] = self._viewed(value, k, index)

    def _heard(self, k: int, index: int, turns: tuple[int, ...]) -> Tensor:
        sender = self._kernels[(origin := self._origin(k, index))[0]]
        if not sender.on_host:
            return self._sent[origin].pop()
        buffer = sender.by_name[sender.program[origin[1]].reads[0]]
        value, place = self._inputs[buffer.source], buffer.at_turns(turns)
        return self._turns.item_at(value, place) if place else value

    def _viewed(self, value: Tensor, k: int, index: int) -> Tensor:
        kernel, step = self._kernels[k], self._kernels[k].program[index]
        assert isinstance(step, Recv)
        for view in step.views:
            work = Work(f"{view.name} in {step.flow}", "", view, None, kernel, index)
            value = self._arithmetic.apply(work, [value])
        return value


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
        parts: list[list[Tensor]] = []
        for wafer in range(interface.sharers):
            memory[WAFER] = arithmetic.made(Work("a wafer's number"), np.int32(wafer))
            run_store(interface.store.before)
            self._run_phases(arithmetic, memory, state, outcome)
            run_store(interface.store.collect)
            parts.append([memory[part] for part, _ in interface.store.joins])
        for (_, name), *each in zip(interface.store.joins, *parts):
            memory[name] = _Turns(arithmetic).stacked(each, [len(each)])
        run_store(interface.store.after)
        newest = dict(interface.store.updates)
        outcome.state |= {name: [memory[newest.get(key, key)]] for key, name in states.items()}
        for port, name in zip(interface.outputs, interface.results):
            outcome.outputs[port.name] = memory[name]
        return outcome

    def _run_phases(
        self, arithmetic: Arithmetic, memory: Tensors, state: Arrays, outcome: Outcome
    ) -> None:
        for number in range(len(self.phases) + 1):
            for step in (step for step in self.interface.host_steps if step.before == number):
                call = nn.HostCall(step.op_type, step.reason, step.model)
                results = arithmetic.on_host(call, step.layer, [memory[x] for x in step.inputs])
                memory |= zip((port.name for port in step.outputs), results)
            if number < len(self.phases):
                done = self.phases[number](arithmetic, memory, state)
                memory |= done.outputs
                for name, copies in done.state.items():
                    outcome.state.setdefault(name, []).extend(copies)
