"""Compiles one model under many settings, so that advice is computed and not guessed."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from passes.options import parse_option
from passes.partition.replicas import batch_of
from wafer_model.errors import Error, Fault
from wafer_model.target import Target, resolve_target
from waferc.compiler import driver
from waferc.compiler.driver import TargetLike
from waferc.compiler.job import Job
from waferc.signatures import with_compile_options
from waferc.tools.sweeps.batches import Source
from waferc.tools.sweeps.results import Outcome, Row, Sweep
from waferc.tools.sweeps.smallest import smallest_fabric, whole_wafer

# The options of which a sweep takes a list.
SWEPT = ("batch", "precision", "mode")


@dataclass(frozen=True)
class _Trials:
    """Compiles of one module, all with `options`."""

    module: ModuleOp
    options: dict[str, Any]

    def _attempt(self, entry: Callable[..., Any], target: Target, **keywords: Any) -> Any:
        """The result, or the Error that refuses it. A Fault is our mistake, and no refusal."""
        keywords |= self.options
        if keywords["precision"] != "mixed":
            keywords.pop("half", None)
        try:
            return entry(self.module, target, **keywords)
        except Fault:
            raise
        except Error as refusal:
            return refusal

    def row(self, precision: str, mode: str, target: Target) -> Row:
        setting = (batch_of(self.module), precision, mode, target.name)
        found = self._attempt(driver.compile, target, precision=precision, mode=mode)
        if isinstance(found, Error):
            return Row(*setting, None, str(found))
        return Row(*setting, Outcome.of(found.report))

    def smallest(self, precision: str, mode: str, wafer: Target) -> Row:
        chosen = {"precision": precision, "mode": mode}

        def may_fit(target: Target) -> bool:
            return not isinstance(self._attempt(driver.validate, target, **chosen), Error)

        def compiled(target: Target) -> dict[str, Any] | None:
            found = self._attempt(driver.compile, target, **chosen)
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


def _parsed(option: str, given: Any, key: str = "") -> list[Any]:
    values = _listed(key or f"{option}s", given)
    return list(dict.fromkeys(parse_option(option, value) for value in values))


def _searches(rows: Iterable[tuple[Row, Target]]) -> list[tuple[str, str, Target]]:
    """Where auto streams, or fails, it is worth knowing what either mode would need."""
    found = []
    for row, target in rows:
        resident = row.outcome and row.outcome.mode == "pipelined"
        modes = ["pipelined", *["streaming"] * (not resident)] if row.mode == "auto" else [row.mode]
        found += [(row.precision, mode, whole_wafer(target)) for mode in modes]
    return list(dict.fromkeys(found))


@with_compile_options(*SWEPT)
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
    bind: Mapping[str, Any] | None = None,
    progress: Callable[[str], None] = lambda doing: None,
    **options: Any,
) -> Sweep:
    """Compiles the model for every combination of batch, precision, mode and target.

    A combination that does not fit is a row with its reason. With `smallest`, each is also
    compiled for the smallest fabric that fits it. The other keywords are those of `compile`.
    """
    fabrics = list(dict.fromkeys(map(resolve_target, _listed("targets", targets))))
    for name in options.keys() & SWEPT:
        raise Error(f"{name}: a sweep takes a list of these. Use batches, precisions or modes.")
    pairs = list(itertools.product(_parsed("precision", precisions), _parsed("mode", modes)))
    # Bad options are refused before the first compile.
    mixed = {"precision": "mixed"} if any(precision == "mixed" for precision, _ in pairs) else {}
    job = Job(fabrics[0]).updated(options | mixed)
    for _, mode in pairs:
        job.updated({"mode": mode})
    sizes = _parsed("batch", batches, "batches")
    source = Source(model, example_inputs, dims or {}, shapes or {}, job.allow_host, bind)
    rows: list[Row] = []
    least: list[Row] = []
    refusals: list[Error] = []
    for batch in sizes:
        settings = list(itertools.product(pairs, fabrics))
        try:
            trials = _Trials(source.imported(batch), options)
        except Error as refusal:
            refusals.append(refusal)
            rows += [Row(batch or 0, *pair, t.name, None, str(refusal)) for pair, t in settings]
            continue
        tried = []
        for pair, target in settings:
            progress(f"Compiling {Row(batch_of(trials.module), *pair, target.name, None)}")
            tried.append((trials.row(*pair, target), target))
        rows += [row for row, _ in tried]
        for precision, mode, wafer in _searches(tried) if smallest else ():
            progress(f"Shrinking {Row(batch_of(trials.module), precision, mode, wafer.name, None)}")
            least.append(trials.smallest(precision, mode, wafer))
    if len(refusals) == len(sizes):
        raise refusals[0]
    return Sweep(tuple(rows), tuple(least))
