"""Runs PE programs on whole tensors, through an Arithmetic that can watch each instruction."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dialects import nn
from wafer_model.artifact.contents import Interface
from wafer_model.loader.phase import BufferKey, LoadedPhase
from wafer_model.loader.wiring import InstructionKey
from wafer_model.program.instructions import Compute, Exchange, Recv, Repeat, Send
from wafer_model.program.kernel import Kernel
from wafer_model.program.lifetimes import lifetimes
from wafer_model.program.tiles import from_tiles
from wafer_model.runtime.store import STATE_PREFIX, WAFER, StoreProgram
from waferc.debug.arithmetic import Arithmetic, Arrays, Executable, Outcome, Tensor, Tensors, Work
from waferc.debug.execution import TensorStacks


@dataclass(frozen=True)
class Programs:
    """PE programs, an order to run them in, each receive's send, and the resident buffers.

    A buffer is one tensor, so loops over chunks and collectives have nothing to do: verifying a
    program has proved that chunks cover it, and that every partial result is completed.
    """

    kernels: Sequence[Kernel]
    order: Sequence[InstructionKey]
    origins: Mapping[InstructionKey, InstructionKey]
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
        self._arithmetic, self._inputs, self._turns = arithmetic, inputs, TensorStacks(arithmetic)
        self._sent: dict[InstructionKey, list[Tensor]] = defaultdict(list)

    def outputs(self) -> Tensors:
        ending: dict[InstructionKey, list[str]] = defaultdict(list)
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

    def _origin(self, k: int, index: int) -> InstructionKey:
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
            memory[name] = TensorStacks(arithmetic).stacked(each, [len(each)])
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
