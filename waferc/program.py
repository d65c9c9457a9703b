"""A compiled model: run it, simulate it, save it."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wafer_model.artifact import folder as artifact
from wafer_model.artifact.contents import Artifact, HostStep, Interface
from wafer_model.errors import Error, Fault
from wafer_model.isa import DTYPES
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.tiles import to_tiles
from wafer_model.records import from_plain
from wafer_model.runtime.feeds import checked_feeds, to_wafer_dtype
from wafer_model.runtime.machine import Machine, Tensors
from wafer_model.system import System
from wafer_model.target import Target
from waferc.tools.progress import progress_bar

if TYPE_CHECKING:
    from codegen.report.data import Configuration
    from waferc.debug.programs import WholeStep
    from waferc.simulation import Simulation

ENGINES = ("fast", "tiles", "cycle")


def _configuration_of(report: Mapping[str, Any], mode: str) -> "Configuration":
    from codegen.report.data import ADDED_SINCE_FORMAT_1, Configuration

    added = {key: Configuration._field_defaults[key] for key in ADDED_SINCE_FORMAT_1}
    fields = {key: report.get(key, added.get(key)) for key in Configuration._fields}
    return from_plain(Configuration, fields | {"mode": mode})


class Program(Machine):
    """Loading traces the routes and checks every limit, so a broken artifact faults here.

    A training step's state lives in the program, and every `run` or `step` advances it.
    """

    cached = False
    weights_changed = False

    def _fed_phases(self) -> tuple[list[LoadedPhase], Tensors]:
        """The phases, timed for the weights that stream now, and those weights."""
        if not self.streams:
            return self.phases, {}
        if not self.has_weights:
            sparsity = self._artifact.interface.assumed_sparsity
            return [loaded.fed({}, sparsity) for loaded in self.phases], {}
        memory = self._store.begin(
            {port.name: np.zeros(port.shape, DTYPES[port.dtype]) for port in self.inputs}
        )
        return [loaded.fed(memory) for loaded in self.phases], memory

    def _write_report(self, configuration: "Configuration") -> None:
        # Running a program needs neither the estimate nor xDSL, which take a second to import.
        from codegen.report.data import build_report

        phases, streamed = self._fed_phases()
        interface, system = self._artifact.interface, System(self._artifact, phases)
        self._set_report(
            build_report(phases, interface, self.target, configuration, streamed, system)
        )

    def _set_report(self, report: dict[str, Any]) -> None:
        from codegen.report.text import format_report

        self._artifact = dataclasses.replace(
            self._artifact, report=report, report_text=format_report(report)
        )
        self.weights_changed = False

    def _current(self) -> Artifact:
        """Streamed weights' zeros decide the speed, so the report follows them."""
        if self.streams and self.weights_changed:
            self._write_report(_configuration_of(self._artifact.report, "streaming"))
        return self._artifact

    @property
    def report(self) -> dict[str, Any]:
        return self._current().report

    @property
    def report_text(self) -> str:
        return self._current().report_text

    def set_state(self, values: Mapping[str, Any]) -> None:
        super().set_state(values)
        self.weights_changed |= bool(values)

    def _through_phases(
        self, feeds: Mapping[str, Any], run_phase: Callable[[int, Tensors], Tensors]
    ) -> Tensors:
        self.weights_changed |= bool(self._store.state)
        return super()._through_phases(feeds, run_phase)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the artifact, with the state as it now stands."""
        phases = []
        for phase, state in zip(self._artifact.phases, self._state):
            now = {
                key: to_tiles(np.asarray(state[key]), b.layout)
                for key, b in phase.buffers("state")
                if key in state
            }
            phases.append(dataclasses.replace(phase, tiles={**phase.tiles, **now}))
        present = dataclasses.replace(
            self._current(), phases=tuple(phases), stored=self._store.tensors
        )
        artifact.save(present, os.fspath(folder))

    def _run_tiles(self, number: int, inputs: Tensors) -> Tensors:
        from wafer_model.engines.tiles import TileEngine
        from wafer_model.engines.tiles.transport import RoutedTransport

        loaded = self.phases[number].fed(inputs)
        loaded.check_liveness()
        engine = TileEngine(loaded, self._state[number], RoutedTransport(loaded))
        outputs = engine.step(inputs)
        self._state[number] = engine.state()
        return outputs

    def whole_step(self) -> "WholeStep":
        """The PE programs and the host's work, for the tools that watch each instruction."""
        from waferc.debug.programs import Programs, WholeStep

        self.require_weights()
        phases = list(map(Programs.of, self.phases))
        return WholeStep(self._artifact.interface, self._artifact.stored, phases)

    def trap_nan(self, feeds: Mapping[str, Any]) -> None:
        """Raises an Error that names the layer, if a NaN or an overflow would spoil this step."""
        from waferc.debug.nan_trap import trap_nans

        trap_nans(self.whole_step(), checked_feeds(feeds, self.inputs), self.get_state())

    def run(
        self, feeds: Mapping[str, Any], engine: str = "fast", *, trap_nan: bool = False
    ) -> dict[str, np.ndarray]:
        """One step. "tiles" computes PE by PE; "cycle" also moves every wavelet."""
        if engine not in ENGINES:
            raise Error(f"engine {engine!r} is unknown. Use {', '.join(ENGINES)}.")
        if trap_nan:
            self.trap_nan(feeds)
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
        # Phases, and streamed layers, take the wafer in turn: one step ends before the next begins.
        overlap = (len(self.phases) == 1 or self._artifact.interface.chained) and not self.streams
        fed, serial = list(self.phases), self._artifact.report.get("serial", False)
        rounds, limit = (
            steps if overlap and not serial else 1,
            DEFAULT_CYCLE_LIMIT if max_cycles is None else max_cycles,
        )

        def run_phase(number: int, inputs: Tensors) -> Tensors:
            loaded, outputs = self.phases[number].fed(inputs), {}
            fed[number] = loaded
            # Wafers that share a batch run at once, and each takes as long as the others.
            engines[number:] = [engine := CycleEngine(loaded)]
            with progress_bar(rounds) as show:
                engine.run(rounds, limit, lambda at, done: show(f"cycle {at:,}", done), rounds > 1)
                # Serial steps all move their words alike, so one is simulated.
                for _ in range(steps if overlap and serial else 1):
                    pes = TileEngine(loaded, self._state[number], engine.transport())
                    for done in range(rounds):
                        show("computing tiles", done)
                        outputs = pes.step(inputs)
                    self._state[number] = pes.state()
            return outputs

        before, outputs = {} if keep_state else self.get_state(), {}
        had_changed = self.weights_changed
        try:
            for _ in range(steps if self._store.state else 1):
                engines.clear()
                outputs = self._as_declared(self._through_phases(feeds, run_phase))
        finally:
            if not keep_state:
                self.set_state(before)
                self.weights_changed = had_changed
        system = System(self._artifact, fed)
        return Simulation(outputs, rounds, self.target.clock_hz, engines, self.phases, system)

    def _run_on_host(self, step: HostStep, memory: Tensors) -> Tensors:
        from dialects.nn import HostCall
        from waferc.compiler.host_ops import run_host_op

        call = HostCall(step.op_type, step.reason, step.model)
        results = run_host_op(call, [np.asarray(memory[name]) for name in step.inputs])
        ports = (
            dataclasses.replace(p, declared=x.dtype.name) for p, x in zip(step.outputs, results)
        )
        return {
            port.name: to_wafer_dtype(x, port, "the host's result")
            for port, x in zip(ports, results)
        }


def reported(
    target: Target,
    interface: Interface,
    loaded: Sequence[LoadedPhase],
    stored: Mapping[str, np.ndarray],
    configuration: "Configuration",
    may_stall: bool = False,
) -> Program:
    """A new Program and its report. Kernels that `may_stall` are kept even if they deadlock."""
    from codegen.report.data import stalled_report

    bare = Artifact(target, interface, tuple(x.phase for x in loaded), {}, "", stored)
    program = Program(bare, loaded)
    try:
        program._write_report(configuration)
    except Fault as deadlock:
        if not may_stall:
            raise
        program._set_report(stalled_report(target, configuration, str(deadlock)))
    return program


def load(folder: str | os.PathLike[str]) -> Program:
    program = Program(found := artifact.load(os.fspath(folder)))
    if program.streams:
        try:
            _configuration_of(found.report, "streaming")
        except Error as error:
            path = os.path.join(folder, artifact.REPORT)
            raise Error(f"{path} is damaged ({error}). Compile the model again.") from None
    return program
