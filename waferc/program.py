"""A compiled model: run it, simulate it, save it."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wafer_model import artifact
from wafer_model.artifact import Artifact, HostStep, Port
from wafer_model.checks.interface import check_interface
from wafer_model.errors import Error
from wafer_model.layout import from_tiles, to_tiles
from wafer_model.phase import BufferKey, LoadedPhase
from wafer_model.program import Send
from wafer_model.target import Target
from waferc.feeds import checked_feeds, narrowed, widened
from waferc.progress import progress_bar

if TYPE_CHECKING:
    from wafer_model.engines.fast import FastEngine
    from waferc.simulation import Simulation

ENGINES = ("fast", "tiles", "cycle")
Tensors = dict[str, Any]


class Program:
    """Loading traces the routes and checks every limit, so a broken artifact faults here.

    A training step's state lives in the program, and every `run` or `step` advances it.
    """

    def __init__(self, compiled: Artifact, loaded: Sequence[LoadedPhase] | None = None) -> None:
        self._artifact = compiled
        self.phases = list(
            loaded or (LoadedPhase(phase, compiled.target) for phase in compiled.phases)
        )
        check_interface(compiled)
        self.cached = False
        self._fast: dict[int, FastEngine] = {}
        self._fed = [{b.source for _, b in phase.host_buffers(Send)} for phase in compiled.phases]
        self._state: list[dict[BufferKey, Any]] = [
            {
                key: from_tiles(phase.tiles[key], b.shape, b.layout)
                for key, b in phase.buffers("state")
            }
            for phase in compiled.phases
        ]

    @property
    def target(self) -> Target:
        return self._artifact.target

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._artifact.interface.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._artifact.interface.outputs

    @property
    def report(self) -> dict[str, Any]:
        return self._artifact.report

    @property
    def report_text(self) -> str:
        return self._artifact.report_text

    def verify(self) -> None:
        """Adds to the checks of loading the proof that no order of events can deadlock."""
        for loaded in self.phases:
            loaded.check_liveness()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the artifact, with the state as it now stands."""
        phases = []
        for phase, state in zip(self._artifact.phases, self._state):
            now = {
                key: to_tiles(np.asarray(state[key]), b.layout) for key, b in phase.buffers("state")
            }
            phases.append(dataclasses.replace(phase, tiles={**phase.tiles, **now}))
        artifact.save(dataclasses.replace(self._artifact, phases=tuple(phases)), os.fspath(folder))

    def get_state(self) -> dict[str, np.ndarray]:
        phases = zip(self._artifact.phases, self._state)
        return {
            b.source: np.array(state[key])
            for phase, state in phases
            for key, b in phase.buffers("state")
        }

    def set_state(self, values: Mapping[str, Any]) -> None:
        """Replaces the named states, in every kernel that keeps a copy."""
        phases = zip(self._artifact.phases, self._state)
        slots = [(state, key, b) for phase, state in phases for key, b in phase.buffers("state")]
        if unknown := sorted(set(values) - {buffer.source for *_, buffer in slots}):
            raise Error(f"the program has no state {unknown[0]!r}. `get_state` shows the names.")
        checked = [
            (
                state,
                key,
                np.array(narrowed(values[b.source], Port(b.source, b.shape, b.dtype), "state")),
            )
            for state, key, b in slots
            if b.source in values
        ]
        for state, key, value in checked:
            state[key] = value

    def _through_phases(
        self, feeds: Mapping[str, Any], run_phase: Callable[[int, Tensors], Tensors]
    ) -> Tensors:
        interface = self._artifact.interface
        memory = checked_feeds(feeds, interface.inputs)
        for number in range(len(self.phases) + 1):
            for step in interface.host_steps:
                if step.before == number:
                    memory |= _run_on_host(step, memory)
            if number < len(self.phases):
                memory |= run_phase(number, {name: memory[name] for name in self._fed[number]})
        return {port.name: memory[name] for port, name in zip(interface.outputs, interface.results)}

    def _as_declared(self, outputs: Tensors) -> dict[str, np.ndarray]:
        return {port.name: widened(outputs[port.name], port) for port in self.outputs}

    def _run_fast(self, number: int, inputs: Tensors) -> Tensors:
        if number not in self._fast:
            from wafer_model.engines.fast import FastEngine

            self._fast[number] = FastEngine(self.phases[number])
        self._state[number], outputs = self._fast[number].step(self._state[number], inputs)
        return outputs

    def _run_tiles(self, number: int, inputs: Tensors) -> Tensors:
        from wafer_model.engines.tiles import RoutedPost, TileEngine

        loaded = self.phases[number]
        loaded.check_liveness()
        engine = TileEngine(loaded, self._state[number], RoutedPost(loaded))
        outputs = engine.step(inputs)
        self._state[number] = engine.state()
        return outputs

    def step(self, feeds: Mapping[str, Any]) -> Tensors:
        """As `run`, but without waiting: the outputs are JAX arrays in the wafer's own types."""
        return self._through_phases(feeds, self._run_fast)

    def run(self, feeds: Mapping[str, Any], engine: str = "fast") -> dict[str, np.ndarray]:
        """One step. "tiles" computes PE by PE; "cycle" also moves every wavelet."""
        if engine not in ENGINES:
            raise Error(f"engine {engine!r} is unknown. Use {', '.join(ENGINES)}.")
        if engine == "cycle":
            return self.simulate(feeds, steps=1, keep_state=True).outputs
        run_phase = self._run_fast if engine == "fast" else self._run_tiles
        return self._as_declared(self._through_phases(feeds, run_phase))

    def simulate(
        self,
        feeds: Mapping[str, Any],
        steps: int = 4,
        *,
        max_cycles: int | None = None,
        keep_state: bool = False,
    ) -> "Simulation":
        """Feeds these inputs step after step on the cycle engine, until `steps` have come out.

        With more than one, the clock runs on for up to 12 more, until outputs come evenly.
        """
        from wafer_model.engines.cycle import DEFAULT_CYCLE_LIMIT, CycleEngine
        from wafer_model.engines.tiles import TileEngine
        from waferc.simulation import Simulation

        if steps < 1:
            raise Error(f"steps is {steps}. Simulate one step or more.")
        engines: list[CycleEngine] = []
        # Phases take the wafer in turn, so every step of theirs is like the first.
        rounds = steps if len(self.phases) == 1 else 1

        def run_phase(number: int, inputs: Tensors) -> Tensors:
            engines.append(engine := CycleEngine(self.phases[number]))
            limit = DEFAULT_CYCLE_LIMIT if max_cycles is None else max_cycles
            with progress_bar(rounds) as show:
                engine.run(rounds, limit, lambda at, done: show(f"cycle {at:,}", done), rounds > 1)
                pes, outputs = (
                    TileEngine(self.phases[number], self._state[number], engine.post()),
                    {},
                )
                for done in range(rounds):
                    show("computing tiles", done)
                    outputs = pes.step(inputs)
            if keep_state:
                self._state[number] = pes.state()
            return outputs

        outputs = self._as_declared(self._through_phases(feeds, run_phase))
        return Simulation(outputs, steps, self.target.clock_hz, engines)


def _run_on_host(step: HostStep, memory: Tensors) -> Tensors:
    from dialects.nn import HostCall
    from waferc.host_ops import run_host_op

    call = HostCall(step.op_type, step.reason, step.model)
    results = run_host_op(call, [np.asarray(memory[name]) for name in step.inputs])
    ports = (dataclasses.replace(p, declared=x.dtype.name) for p, x in zip(step.outputs, results))
    return {port.name: narrowed(x, port, "the host's result") for port, x in zip(ports, results)}


def load(folder: str | os.PathLike[str]) -> Program:
    return Program(artifact.load(os.fspath(folder)))
