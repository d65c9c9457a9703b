"""One model on its way to one target: its mode, whether it fits, and its Program."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from codegen.emit import emit_phase
from codegen.report.data import Configuration
from codegen.report.one_copy import one_copy
from dialects import nn
from dialects.diagnostics import Error, Problem, ValidationError
from dialects.kernel import Price
from passes.analysis.graph import read_graph, steps_overlap
from passes.analysis.state import feeds_on_itself, state_roles
from passes.analysis.validate import ValidatePass, model_problems
from passes.lowering.allocate import OutOfMemory
from passes.lowering.balance import BalancePass
from passes.manager.pricing import Pricer
from passes.manager.retries import run_backend
from passes.manager.stages import EMIT, REPORT, Runner
from passes.options import CompileOptions
from passes.partition.fitting import partitions
from passes.partition.plan import Partition, has_weights
from passes.partition.repeats.choice import rolls_by_choice
from passes.partition.replicas import batch_of
from passes.pipeline import BACKEND, run_passes, with_plugins
from passes.placement.place import PlacePass
from passes.routing.router import OutOfColors
from passes.simplify import SIMPLIFY
from passes.sizing.tables import Sizer
from passes.sizing.verdict import Verdict, judge
from wafer_model.artifact.contents import HostStep, Interface, Port
from wafer_model.target import Target
from waferc.compiler import cache
from waferc.program import Program, reported

_NO_ROOM = (ValidationError, OutOfMemory, OutOfColors)
# Replicas double while that saves this share of a step.
_MOST_REPLICAS, _LEAST_GAIN = 16, 0.05


def _port(name: str, value: Any, declared: str | None = None) -> Port:
    spec = nn.spec_of(value)
    return Port(name, spec.shape, spec.dtype, declared)


def model_interface(module: ModuleOp, parts: Partition) -> Interface:
    def ports(kind: type[nn.InputOp | nn.OutputOp]) -> tuple[Port, ...]:
        ops = (op for op in module.ops if isinstance(op, kind))
        return tuple(
            _port(op.record.name, (*op.results, *op.operands)[0], op.record.declared) for op in ops
        )

    steps = []
    for op, before, inputs, outputs in parts.host_work:
        call, made = op.record, tuple(map(_port, outputs, op.results))
        steps.append(
            HostStep(before, op.layer, call.op_type, call.reason, call.model, inputs, made)
        )
    absent = tuple(
        Port(name, x.spec.shape, x.spec.dtype)
        for name, x in parts.weights.items()
        if not x.has_values
    )
    if parts.options.assumed_sparsity and not absent:
        raise Error(
            "assumed_sparsity: the model's weights have values, and their own zeros count. Leave "
            "it out, or add --no-weights."
        )
    return Interface(
        *(ports(nn.InputOp), ports(nn.OutputOp), parts.results, tuple(steps), parts.store, absent),
        parts.options.wafers,
        parts.options.assumed_sparsity,
    )


def _configuration(options: CompileOptions, reason: str) -> Configuration:
    """A field of the report's that has an option's name shows that option."""
    shown = {name: x for name, x in vars(options).items() if name in Configuration._fields}
    shown["micro_batch"] = None if options.micro_batch == "off" else options.micro_batch
    return Configuration(**shown)._replace(half=options.mixed_format, mode_reason=reason)


def _aim(report: dict[str, Any]) -> int:
    return report["first_step_cycles" if report["objective"] == "latency" else "cycles_per_step"]


def _problems(verdicts: list[Verdict]) -> list[Problem]:
    return [problem for verdict in verdicts for problem in verdict.problems]


class Compilation:
    """Simplifies `module` in place. A model with other problems is still judged for memory."""

    def __init__(
        self, module: ModuleOp, target: Target, options: CompileOptions, runner: Runner
    ) -> None:
        self.module, self.target, self._runner = module, target, runner
        problems = model_problems(module, options.allow_host)
        front = with_plugins((ValidatePass(), *SIMPLIFY))
        run_passes([step for step in front if not isinstance(step, ValidatePass)], module, runner)
        self.options, self.batch = options, options.batch or batch_of(module)
        alone = options.least_replicas == 1
        self._may_stream = options.mode == "auto" and alone and has_weights(module)
        if problems:
            raise ValidationError(problems + _problems(self.verdicts()[1]))

    @property
    def _placing(self) -> PlacePass:
        options = self.options
        return PlacePass(seed=options.seed, dataflow=options.dataflow, objective=options.objective)

    @staticmethod
    def _backend(place: PlacePass) -> list[ModulePass]:
        return [place if isinstance(step, PlacePass) else step for step in with_plugins(BACKEND)]

    def _partitions(self, streaming: bool, replicas: int) -> Iterator[Iterator[Partition]]:
        """Sets of partitions. A later set is for when none of an earlier one has found room."""
        mode = "streaming" if streaming else "pipelined"
        settled = dataclasses.replace(self.options, mode=mode, replicas=replicas, batch=self.batch)
        last_resort = streaming or not self._may_stream
        yield partitions(self.module, self.target, settled, self._runner, last_resort)
        if rolls_by_choice(self.module, settled):
            unrolled = dataclasses.replace(settled, roll="off")
            yield partitions(self.module, self.target, unrolled, self._runner)

    def verdicts(self) -> tuple[Partition, list[Verdict]]:
        """The partition that a compile would take, and a verdict on each phase's memory."""
        backend = with_plugins(BACKEND)
        matching = list(itertools.takewhile(lambda step: not isinstance(step, PlacePass), backend))

        asked: dict[str, Any] = {
            "dataflow": self.options.dataflow,
            "for_latency": self.options.objective == "latency",
        }

        def judged(streaming: bool, replicas: int) -> tuple[Partition, list[Verdict]]:
            tried = []
            for parts in itertools.chain.from_iterable(self._partitions(streaming, replicas)):
                for self._runner.phase, module in enumerate(parts.modules):
                    run_passes(matching, module, self._runner)
                tried.append((parts, [judge(Sizer(module, **asked)) for module in parts.modules]))
                if not _problems(tried[-1][1]):
                    break
            return tried[-1]

        try:
            found = judged(self.options.mode == "streaming", self.options.least_replicas)
        except ValidationError:
            if not self._may_stream:
                raise
            return judged(True, 1)
        return judged(True, 1) if self._may_stream and _problems(found[1]) else found

    def program(self, cache_dir: Path | None) -> Program:
        pricer, chooses = Pricer(self._backend(self._placing)), self.options.micro_batch == "auto"

        def offered(streaming: bool, replicas: int) -> Iterator[Partition]:
            for found in self._partitions(streaming, replicas):
                yield from pricer.cheapest_first(found) if chooses else found

        def is_outrun(resident: Partition) -> bool:
            """Weights that stay leave less room for a micro-batch than weights that stream."""
            if not (chooses and self._may_stream) or resident.options.micro_batch == "off":
                return False
            with contextlib.suppress(*_NO_ROOM):
                return pricer.price(next(offered(True, 1))) < pricer.price(resident)
            return False

        def build(streaming: bool, replicas: int, reason: str = "") -> Program:
            errors = []
            for parts in offered(streaming, replicas):
                if not streaming and is_outrun(parts):
                    return build(True, 1, "the batch must be split, which is faster that way")
                try:
                    return self._build(parts, reason, cache_dir)
                except _NO_ROOM as error:
                    errors.append(error.with_traceback(None))
            raise errors[-1]

        if self.options.mode == "streaming":
            return build(True, 1, "it was asked for")
        try:
            best = build(False, count := self.options.least_replicas)
        except _NO_ROOM as error:
            if not self._may_stream:
                raise
            cause = str(error.problems[0] if isinstance(error, ValidationError) else error)
            cause = cause.rpartition(". Use ")[0].removeprefix("the model: ")
            return build(True, 1, f"they cannot stay on the fabric: {cause}")
        tries = self.options.replicas == "auto" and best.report["phases"] == 1
        tries = tries and best.report["mode"] != "streaming"
        while tries and (count := 2 * count) <= _MOST_REPLICAS and self.batch % count == 0:
            try:
                more = build(False, count)
            except _NO_ROOM:
                break
            if _aim(more.report) > (1 - _LEAST_GAIN) * _aim(best.report):
                break
            best = more
        return best

    def _build(self, parts: Partition, reason: str, cache_dir: Path | None) -> Program:
        interface, options = model_interface(self.module, parts), parts.options
        configuration = _configuration(options, reason)._replace(
            serial=feeds_on_itself(self.module), state_roles=dict(state_roles(self.module))
        )
        first = self._placing
        in_turn = configuration.serial or (len(parts.modules) > 1 and not interface.chained)
        if in_turn and any(steps_overlap(read_graph(module)) for module in parts.modules):
            # No step can start before the last has ended, so a pipeline's rate is beside the point.
            first = dataclasses.replace(first, objective="latency")

        def build() -> Program:
            """Each further unit of effort places again, knowing how the best so far turned out."""
            best, prices = self._attempt(parts, interface, configuration, first)
            for effort in range(options.effort - 1 if len(parts.modules) == 1 else 0):
                taken = {kernel["name"]: kernel["cycles"] for kernel in best.report["kernels"]}
                percents = tuple(
                    round(100 * taken[name] / max(price.kernel, 1)) for name, price in prices
                )
                place = dataclasses.replace(
                    first, effort=effort, seed=options.seed + effort, percents=percents
                )
                with contextlib.suppress(*_NO_ROOM):
                    tried = self._attempt(parts, interface, configuration, place)
                    if _aim(tried[0].report) < _aim(best.report):
                        best, prices = tried
            return best

        if cache_dir is None:
            return build()
        return cache.fetch(cache_dir, parts, interface, (options, reason), build)

    def _attempt(
        self, parts: Partition, interface: Interface, configuration: Configuration, place: PlacePass
    ) -> tuple[Program, list[tuple[str, Price]]]:
        passes = self._backend(place)
        if len(parts.modules) > 1 and not interface.chained:
            # Steps never overlap then, so there is nothing to balance.
            passes = [step for step in passes if not isinstance(step, BalancePass)]
        elif configuration.mode == "streaming" or place.objective == "latency":
            passes = [
                BalancePass(overlaps=False) if isinstance(x, BalancePass) else x for x in passes
            ]
        runner, loaded, prices, planned = self._runner, [], [], [0]
        for runner.phase, phase in enumerate(parts.modules):
            module, prices = run_backend(passes, phase, runner)
            planned.append(prices[0][1].step if prices else 0)
            loaded.append(runner.stage(EMIT, module, functools.partial(emit_phase, module)))
        runner.phase = runner.attempt = 0
        settled = configuration._replace(
            planned_cycles=(max if interface.chained else sum)(planned)
        )
        if settled.replicas > 1 or parts.store.joins:
            settled = settled._replace(one_copy=one_copy(self.module, self.target)._asdict())
        report = functools.partial(reported, self.target, interface, loaded, parts.stored, settled)
        return runner.stage(REPORT, None, report), prices
