"""Runs a phase as one jitted function.

Loading has proved that each instruction's tiles make up a whole tensor and that the routes bring
every PE its elements. So a buffer is one array in tensor order, a local product and its reduce
are one contraction over all of a loop's turns, and a flow is its index map applied to the array
that the routes lead from.
"""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from wafer_model.isa.xla import lower
from wafer_model.loader.phase import BufferKey, LoadedPhase
from wafer_model.loader.wiring import StepKey
from wafer_model.program.instructions import Compute, Exchange, Recv, Send
from wafer_model.program.tiles import from_tiles

Arrays = dict[BufferKey, Any]


class FastEngine:
    def __init__(self, loaded: LoadedPhase) -> None:
        loaded.check_liveness()
        self._loaded = loaded
        self._load_constants()
        self._jitted = jax.jit(self._step, donate_argnums=1)

    def _load_constants(self) -> None:
        # A call pays for each argument, so the scalars of one type travel as one vector.
        tensors: Arrays = {}
        self._scalars: dict[str, list[tuple[BufferKey, tuple[int, ...]]]] = {}
        vectors: dict[str, list[np.ndarray]] = {}
        for key, buffer in self._loaded.phase.buffers("constant"):
            array = from_tiles(self._loaded.phase.tiles[key], buffer.shape, buffer.layout)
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
        loaded = self._loaded
        memory = constants[0] | state
        for dtype, entries in self._scalars.items():
            for position, (key, shape) in enumerate(entries):
                memory[key] = constants[1][dtype][position].reshape(shape)
        for key, buffer in loaded.phase.host_buffers(Send):
            memory[key] = inputs[buffer.source]
        in_flight: dict[StepKey, Any] = {}
        for k, index in loaded.order:
            step, storage = loaded.kernels[k].program[index], loaded.kernels[k].storage
            if isinstance(step, Compute):
                operands = [memory[k, storage(name)] for name in step.inputs]
                memory[k, storage(step.output)] = lower(step.operation, *operands)
            elif isinstance(step, Exchange):
                memory[k, step.buffer] = memory[k, step.source]
            elif isinstance(step, Send):
                in_flight[k, index] = memory[k, step.buffer]
            elif isinstance(step, Recv):
                origin = loaded.transfer_at[k, index].sender
                value = memory[k, step.own.buffer] if step.own else in_flight[origin]
                for view in step.views:
                    value = lower(view, value)
                memory[k, step.buffer] = value
        outputs = {buffer.source: memory[key] for key, buffer in loaded.phase.host_buffers(Recv)}
        return {key: memory[key] for key in state}, outputs
