"""Compiles one model under many settings, so that advice is computed and not guessed."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from passes.partition.replicas import batch_of
from passes.placement.place import PlacePass
from wafer_model.errors import Error, Fault
from wafer_model.target import Target, resolve_target
from waferc.compiler import driver
from waferc.compiler.driver import TargetLike
from waferc.compiler.settings import checked_settings
from waferc.tools.sweeps.batches import Source
from waferc.tools.sweeps.results import Outcome, Row, Sweep
from waferc.tools.sweeps.smallest import smallest_fabric, whole_wafer


@dataclass(frozen=True)
class _Trials:
    """Compiles of one module. `shared` are the keywords that validating takes too."""

    module: ModuleOp
    shared: dict[str, Any]
    search: dict[str, int]

    def _attempt(self, entry: Callable[..., Any], target: Target, **keywords: Any) -> Any:
        """The result, or the Error that refuses it. A Fault is our mistake, and no refusal."""
        try:
            return entry(self.module, target, **self.shared, **keywords)
        except Fault:
            raise
        except Error as refusal:
            return refusal

    def row(self, precision: str, mode: str, target: Target) -> Row:
        setting = (batch_of(self.module), precision, mode, target.name)
        found = self._attempt(driver.compile, target, precision=precision, mode=mode, **self.search)
        if isinstance(found, Error):
            return Row(*setting, None, str(found))
        return Row(*setting, Outcome.of(found.report))

    def smallest(self, precision: str, mode: str, wafer: Target) -> Row:
        way = {"precision": precision, "mode": mode}

        def may_fit(target: Target) -> bool:
            return not isinstance(self._attempt(driver.validate, target, **way), Error)

        def compiled(target: Target) -> dict[str, Any] | None:
            found = self._attempt(driver.compile, target, **way, **self.search)
            return None if isinstance(found, Error) else found.report

        setting = (batch_of(self.module), precision, mode, wafer.name)
        if report := smallest_fabric(wafer, may_fit, compiled):
            return Row(*setting, Outcome.of(report))
        return Row(*setting, None, f"it does not fit on all {wafer.width}x{wafer.height} PEs")


def _listed(key: str, given: Any) -> list[Any]:
    """A lone value stands for a list of one."""
    many = isinstance(given, Iterable) and not isinstance(given, str | Target)
    if not (values := list(given) if many else [given]):
        raise Error(f"{key} is empty. Give one value or more.")
    return values


def _searches(rows: Iterable[tuple[Row, Target]]) -> list[tuple[str, str, Target]]:
    """Where auto streams, or fails, it is worth knowing what either mode would need."""
    found = []
    for row, target in rows:
        resident = row.outcome and row.outcome.mode == "pipelined"
        modes = ["pipelined", *["streaming"] * (not resident)] if row.mode == "auto" else [row.mode]
        found += [(row.precision, mode, whole_wafer(target)) for mode in modes]
    return list(dict.fromkeys(found))


def sweep(
    model: Any,
    targets: TargetLike | Sequence[TargetLike] = "wse2",
    *,
    batches: int | Sequence[int] | None = None,
    precisions: str | Sequence[str] = ("fp32", "mixed"),
    modes: str | Sequence[str] = "auto",
    smallest: bool = True,
    example_inputs: Sequence[Any] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    half: str = "fp16",
    replicas: int | str = 1,
    allow_host: bool = False,
    effort: int = PlacePass.effort,
    seed: int = 0,
    progress: Callable[[str], None] = lambda doing: None,
) -> Sweep:
    """Compiles the model for every combination of batch, precision, mode and target.

    A combination that does not fit is a row with its reason. With `smallest`, each is also
    compiled for the smallest fabric that fits it. The other keywords are those of `compile`.
    """
    fabrics = list(dict.fromkeys(map(resolve_target, _listed("targets", targets))))
    ways: dict[tuple[str, str], None] = {}
    for precision in _listed("precisions", precisions):
        for mode in _listed("modes", modes):
            checked = checked_settings(mode, precision, half, replicas, allow_host, None)
            ways["mixed" if checked.half else "fp32", checked.mode] = None
    sizes = dict.fromkeys(
        checked_settings("auto", "fp32", half, 1, allow_host, batch).batch
        for batch in _listed("batches", batches)
    )
    source = Source(model, example_inputs, dims or {}, shapes or {}, allow_host)
    shared = {"half": half, "replicas": replicas, "allow_host": allow_host}
    rows: list[Row] = []
    least: list[Row] = []
    refusals: list[Error] = []
    for batch in sizes:
        settings = list(itertools.product(ways, fabrics))
        try:
            trials = _Trials(source.imported(batch), shared, {"effort": effort, "seed": seed})
        except Error as refusal:
            refusals.append(refusal)
            rows += [Row(batch or 0, *way, t.name, None, str(refusal)) for way, t in settings]
            continue
        tried = []
        for way, target in settings:
            progress(f"Compiling {Row(batch_of(trials.module), *way, target.name, None)}")
            tried.append((trials.row(*way, target), target))
        rows += [row for row, _ in tried]
        for precision, mode, wafer in _searches(tried) if smallest else ():
            progress(f"Shrinking {Row(batch_of(trials.module), precision, mode, wafer.name, None)}")
            least.append(trials.smallest(precision, mode, wafer))
    if len(refusals) == len(sizes):
        raise refusals[0]
    return Sweep(tuple(rows), tuple(least))
