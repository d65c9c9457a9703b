"""A wafer with an artifact loaded: it holds the state and takes steps on the fast engine."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wafer_model.artifact.contents import Artifact, HostStep, Port
from wafer_model.errors import CHECK, Error, Fault
from wafer_model.loader.checks.interface import check_interface
from wafer_model.loader.checks.system import check_system
from wafer_model.loader.phase import BufferKey, LoadedPhase, Schedule
from wafer_model.program.instructions import Send
from wafer_model.program.tiles import from_tiles
from wafer_model.runtime.checks import passed
from wafer_model.runtime.feeds import checked_feeds, to_model_dtype, to_wafer_dtype
from wafer_model.runtime.store import CODE, Store
from wafer_model.target import Target

if TYPE_CHECKING:
    from wafer_model.engines.fast import FastEngine

Tensors = dict[str, Any]


class Machine:
    """Loading traces the routes and checks every limit, so a broken artifact faults here.

    `proved` has the schedules that an earlier loading of the same artifact gave. Its routes are
    then traced only if something other than the fast engine needs them.
    """

    def __init__(
        self,
        compiled: Artifact,
        loaded: Sequence[LoadedPhase] | None = None,
        proved: Sequence[Schedule] = (),
    ) -> None:
        self._artifact, self._schedules = compiled, dict(enumerate(proved))
        if not proved:
            self.phases = list(loaded or self.phases)
        check_interface(compiled)
        check_system(compiled)
        self._store = Store(compiled.interface.store, compiled.stored)
        self._fast: dict[int, FastEngine] = {}
        self._fed = [{b.source for _, b in phase.host_buffers(Send)} for phase in compiled.phases]
        self._state: list[dict[BufferKey, Any]] = [
            {
                key: from_tiles(phase.tiles[key], b.shape, b.layout)
                for key, b in phase.buffers("state")
                if not phase.weightless
            }
            for phase in compiled.phases
        ]

    @functools.cached_property
    def phases(self) -> list[LoadedPhase]:
        return [LoadedPhase(phase, self.target) for phase in self._artifact.phases]

    def schedule(self, number: int) -> Schedule:
        if number not in self._schedules:
            self._schedules[number] = self.phases[number].schedule()
        return self._schedules[number]

    @property
    def has_weights(self) -> bool:
        """A program compiled from shapes alone has none. It reports and saves, and does not run."""
        return self._artifact.has_weights

    def require_weights(self) -> None:
        self._artifact.require_weights()

    @property
    def target(self) -> Target:
        return self._artifact.target

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._artifact.interface.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return tuple(x for x in self._artifact.interface.outputs if not x.name.startswith(CHECK))

    @property
    def streams(self) -> bool:
        """Whether the host's store streams weights and code to the wafer."""
        return CODE in self._artifact.stored

    def verify(self) -> None:
        """Adds to the checks of loading the proof that no order of events can deadlock."""
        for loaded in self.phases:
            loaded.check_liveness()

    def get_state(self) -> dict[str, np.ndarray]:
        self.require_weights()
        phases = zip(self._artifact.phases, self._state)
        return {name: np.array(x) for name, x in self._store.state.items()} | {
            b.source: np.array(state[key])
            for phase, state in phases
            for key, b in phase.buffers("state")
        }

    def set_state(self, values: Mapping[str, Any]) -> None:
        """Replaces the named states, in every kernel that keeps a copy."""
        self.require_weights()
        slots: list[tuple[dict[Any, Any], Any, Port]] = [
            (state, key, Port(b.source, b.shape, b.dtype))
            for phase, state in zip(self._artifact.phases, self._state)
            for key, b in phase.buffers("state")
        ]
        stored = self._store.state
        slots += [(stored, name, Port(name, x.shape, x.dtype.name)) for name, x in stored.items()]
        if unknown := sorted(set(values) - {port.name for *_, port in slots}):
            raise Error(f"the program has no state {unknown[0]!r}. `get_state` shows the names.")
        given = [slot for slot in slots if slot[2].name in values]
        checked = [np.array(to_wafer_dtype(values[port.name], port, "state")) for *_, port in given]
        for (state, key, _), value in zip(given, checked):
            if state is stored:
                stored[key][...] = value
            else:
                state[key] = value

    def _through_phases(
        self, feeds: Mapping[str, Any], run_phase: Callable[[int, Tensors], Tensors]
    ) -> Tensors:
        self.require_weights()
        interface, store = self._artifact.interface, self._store
        feeds, memory, parts = checked_feeds(feeds, interface.inputs), {}, []
        for wafer in range(interface.sharers):
            memory = self._on_phases(store.begin(feeds, wafer), run_phase)
            parts.append(store.parts(memory))
        results = store.finish(memory | store.joined(parts), interface.results)
        return passed({port.name: value for port, value in zip(interface.outputs, results)})

    def _on_phases(self, memory: Tensors, run_phase: Callable[[int, Tensors], Tensors]) -> Tensors:
        for number in range(len(self._artifact.phases) + 1):
            for step in self._artifact.interface.host_steps:
                if step.before == number:
                    memory |= self._run_on_host(step, memory)
            if number < len(self._artifact.phases):
                memory |= run_phase(number, {name: memory[name] for name in self._fed[number]})
        return memory

    def _as_declared(self, outputs: Tensors) -> dict[str, np.ndarray]:
        return {port.name: to_model_dtype(outputs[port.name], port) for port in self.outputs}

    def _run_fast(self, number: int, inputs: Tensors) -> Tensors:
        if number not in self._fast:
            from wafer_model.engines.fast import FastEngine

            self._fast[number] = FastEngine(self._artifact.phases[number], self.schedule(number))
        self._state[number], outputs = self._fast[number].step(self._state[number], inputs)
        return outputs

    def step(self, feeds: Mapping[str, Any]) -> Tensors:
        """As `run`, but without waiting: the outputs are JAX arrays in the wafer's own types."""
        return self._through_phases(feeds, self._run_fast)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return self._as_declared(self.step(feeds))

    def _run_on_host(self, step: HostStep, memory: Tensors) -> Tensors:
        raise Fault(f"host op {step.layer!r}: a wafer cannot run it")
