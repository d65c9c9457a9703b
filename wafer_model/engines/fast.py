"""Runs a phase as one jitted function.

Loading has proved that each instruction's tiles make up a whole tensor and that the routes bring
every PE its elements. So a buffer is one array in tensor order, a local product and its reduce
are one contraction over all of a loop's turns, and a flow is its index map applied to the array
that the routes lead from.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from wafer_model.isa import DTYPES
from wafer_model.isa.xla import lower
from wafer_model.loader.phase import BufferKey, Phase, Schedule
from wafer_model.loader.wiring import InstructionKey
from wafer_model.program.instructions import Compute, Exchange, Recv, Repeat, Send
from wafer_model.program.kernel import Buffer, Kernel
from wafer_model.program.tiles import from_tiles

Arrays = dict[BufferKey, Any]
# On a CPU, Eigen's products and convolutions are faster than YNNPACK's, which XLA would choose.
_XLA_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


class FastEngine:
    def __init__(self, phase: Phase, schedule: Schedule) -> None:
        self._phase, self._schedule = phase, schedule
        self._load_constants()
        self._jitted = jax.jit(self._step, donate_argnums=1, compiler_options=_XLA_OPTIONS)

    def _load_constants(self) -> None:
        # A call pays for each argument, so the scalars of one type travel as one vector.
        tensors: Arrays = {}
        self._scalars: dict[str, list[tuple[BufferKey, tuple[int, ...]]]] = {}
        vectors: dict[str, list[np.ndarray]] = {}
        for key, buffer in self._phase.buffers("constant"):
            array = from_tiles(self._phase.tiles[key], buffer.shape, buffer.layout)
            if array.size == 1:
                self._scalars.setdefault(buffer.dtype, []).append((key, buffer.shape))
                vectors.setdefault(buffer.dtype, []).append(array.ravel())
            else:
                tensors[key] = jax.device_put(array)
        packed = {dtype: jax.device_put(np.concatenate(found)) for dtype, found in vectors.items()}
        self._constants = (tensors, packed)

    def step(self, state: Arrays, inputs: Mapping[str, Any]) -> tuple[Arrays, dict[str, Any]]:
        """The next state and the outputs. `state` is donated, and must not be used again."""
        return self._jitted(self._constants, state, inputs)

    def _step(
        self, constants: tuple[Arrays, dict[str, Any]], state: Arrays, inputs: Mapping[str, Any]
    ) -> tuple[Arrays, dict[str, Any]]:
        memory = constants[0] | state
        for dtype, entries in self._scalars.items():
            for position, (key, shape) in enumerate(entries):
                memory[key] = constants[1][dtype][position].reshape(shape)
        kernels = self._phase.kernels
        keys = [key for key in self._schedule.order if not kernels[key[0]].on_host]
        outputs = _Step(kernels, self._schedule, inputs).run(keys, memory, ())
        return {key: memory[key] for key in state}, outputs


class _Step:
    def __init__(
        self, kernels: Sequence[Kernel], schedule: Schedule, inputs: Mapping[str, Any]
    ) -> None:
        self._kernels, self._inputs = kernels, inputs
        self._partner = dict(schedule.flows) | {end: start for start, end in schedule.flows}
        self._in_flight: dict[InstructionKey, Any] = {}

    def _host_end(self, key: InstructionKey) -> tuple[Buffer, Send | Recv] | None:
        k, index = self._partner[key]
        port, step = self._kernels[k], self._kernels[k].program[index]
        assert isinstance(step, Send | Recv)
        return (port.by_name[step.buffer], step) if port.on_host else None

    def run(
        self, keys: Sequence[InstructionKey], memory: Arrays, turns: tuple[Any, ...]
    ) -> dict[str, Any]:
        """Runs those that are in just as many repeats as `turns` has, and gives the outputs."""
        outputs = {}
        for key in keys:
            (k, index), kernel = key, self._kernels[key[0]]
            step, storage = kernel.program[index], kernel.storage
            if len(kernel.nests[index]) - isinstance(step, Repeat) != len(turns):
                continue
            if isinstance(step, Repeat):
                outputs |= self._repeat(key, step, memory, turns)
            elif isinstance(step, Compute):
                operands = [memory[k, storage(name)] for name in step.inputs]
                memory[k, storage(step.output)] = lower(step.operation, *operands)
            elif isinstance(step, Exchange):
                memory[k, step.buffer] = memory[k, step.source]
            elif isinstance(step, Send):
                self._in_flight[key] = memory[k, step.buffer]
                if (host := self._host_end(key)) and isinstance(host[1], Recv):
                    outputs[host[0].source] = _viewed(self._in_flight[key], host[1])
            elif isinstance(step, Recv):
                if step.own:
                    value = memory[k, step.own.buffer]
                elif host := self._host_end(key):
                    value = self._inputs[host[0].source]
                    value = value[place] if (place := host[0].at_turns(turns)) else value
                else:
                    value = self._in_flight[self._partner[key]]
                memory[k, step.buffer] = _viewed(value, step)
        return outputs

    def _repeat(
        self, key: InstructionKey, repeat: Repeat, memory: Arrays, turns: tuple[Any, ...]
    ) -> dict[str, Any]:
        (k, start), kernel = key, self._kernels[key[0]]
        body, program = range(start + 1, kernel.repeats[start]), kernel.program
        later = {kernel.storage(name) for step in program[body.stop :] for name in step.reads}
        written = dict.fromkeys(kernel.storage(name) for i in body for name in program[i].writes)
        carried = {
            (k, name): memory[k, name]
            if (k, name) in memory
            else jnp.zeros(kernel.by_name[name].shape, DTYPES[kernel.by_name[name].dtype])
            for name in written
            if (k, name) in memory or name in later
        }

        def turn(before: Arrays, number: Any) -> tuple[Arrays, dict[str, Any]]:
            now = memory | before | {(k, repeat.counter): number}
            outputs = self.run([(k, index) for index in body], now, (*turns, number))
            return {name: now[name] for name in before}, outputs

        after, outputs = jax.lax.scan(turn, carried, np.arange(repeat.turns, dtype=np.int32))
        memory |= after | {(k, repeat.counter): jnp.int32(repeat.turns - 1)}
        return outputs


def _viewed(value: Any, recv: Recv) -> Any:
    for view in recv.views:
        value = lower(view, value)
    return value
