"""A compiled model: run it, simulate it, save it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from wafer_model import artifact
from wafer_model.artifact import HostStep
from wafer_model.errors import Error
from wafer_model.feeds import narrowed
from wafer_model.layout import to_tiles
from wafer_model.machine import Machine, Tensors
from waferc.progress import progress_bar

if TYPE_CHECKING:
    from waferc.simulation import Simulation

ENGINES = ("fast", "tiles", "cycle")


class Program(Machine):
    """Loading traces the routes and checks every limit, so a broken artifact faults here.

    A training step's state lives in the program, and every `run` or `step` advances it.
    """

    cached = False

    @property
    def report(self) -> dict[str, Any]:
        return self._artifact.report

    @property
    def report_text(self) -> str:
        return self._artifact.report_text

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the artifact, with the state as it now stands."""
        phases = []
        for phase, state in zip(self._artifact.phases, self._state):
            now = {
                key: to_tiles(np.asarray(state[key]), b.layout) for key, b in phase.buffers("state")
            }
            phases.append(dataclasses.replace(phase, tiles={**phase.tiles, **now}))
        artifact.save(dataclasses.replace(self._artifact, phases=tuple(phases)), os.fspath(folder))

    def _run_tiles(self, number: int, inputs: Tensors) -> Tensors:
        from wafer_model.engines.tiles import RoutedPost, TileEngine

        loaded = self.phases[number]
        loaded.check_liveness()
        engine = TileEngine(loaded, self._state[number], RoutedPost(loaded))
        outputs = engine.step(inputs)
        self._state[number] = engine.state()
        return outputs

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

    def _run_on_host(self, step: HostStep, memory: Tensors) -> Tensors:
        from dialects.nn import HostCall
        from waferc.host_ops import run_host_op

        call = HostCall(step.op_type, step.reason, step.model)
        results = run_host_op(call, [np.asarray(memory[name]) for name in step.inputs])
        ports = (
            dataclasses.replace(p, declared=x.dtype.name) for p, x in zip(step.outputs, results)
        )
        return {
            port.name: narrowed(x, port, "the host's result") for port, x in zip(ports, results)
        }


def load(folder: str | os.PathLike[str]) -> Program:
    return Program(artifact.load(os.fspath(folder)))
