"""Compiles one model under many settings, so that advice is computed and not guessed."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from passes.options import parse_option
from passes.partition.replicas import batch_of
from wafer_model.errors import Error, Fault
from wafer_model.target import Target, resolve_target
from waferc.compiler import driver
from waferc.compiler.driver import TargetLike
from waferc.compiler.job import Job
from waferc.llm.planning import steps_by_batch
from waferc.signatures import with_compile_options
from waferc.tools.sweeps.batches import BatchImporter
from waferc.tools.sweeps.results import Outcome, Row, Sweep
from waferc.tools.sweeps.smallest import smallest_fabric, whole_wafer

# The options of which a sweep takes a list.
SWEPT = ("batch", "precision", "mode")
Replicas = int | str


@dataclass(frozen=True)
class _Trials:
    """Compiles of one module, all with `options`."""

    module: ModuleOp
    options: dict[str, Any]
    progress: Callable[[str], None]
    sequence: int | None

    def _attempt(self, entry: Callable[..., Any], target: Target, **keywords: Any) -> Any:
        """The result, or the Error that refuses it. A Fault is our mistake, and no refusal."""
        keywords |= self.options
        if keywords["precision"] != "mixed":
            keywords.pop("half", None)
            keywords.pop("short_sums", None)
        try:
            return entry(self.module, target, **keywords)
        except Fault:
            raise
        except Error as refusal:
            return refusal

    def row(self, precision: str, mode: str, replicas: Replicas, target: Target) -> Row:
        row = Row(batch_of(self.module), precision, mode, target.name, None, None, replicas)
        self.progress(f"Compiling {row}")
        chosen = {"precision": precision, "mode": mode, "replicas": replicas}
        found = self._attempt(driver.compile, target, **chosen)
        if isinstance(found, Error):
            return replace(row, reason=str(found))
        return replace(row, outcome=Outcome.of(found.report, self.sequence))

    def replicated(self, row: Row, target: Target) -> list[Row]:
        """The same setting with the replicas that `auto` takes, if it takes several."""
        if (
            not (alone := row.outcome)
            or alone.mode == "streaming"
            or alone.host_ops
            or row.batch % 2
        ):
            return []
        more = self.row(row.precision, row.mode, "auto", target)
        count = more.outcome.replicas if more.outcome else 1
        return [replace(more, replicas=count)] * (count > 1)

    def smallest(self, precision: str, mode: str, replicas: int, wafer: Target) -> Row:
        row = Row(batch_of(self.module), precision, mode, wafer.name, None, None, replicas)
        self.progress(f"Shrinking {row}")
        chosen = {"precision": precision, "mode": mode, "replicas": replicas}

        def may_fit(target: Target) -> bool:
            return not isinstance(self._attempt(driver.validate, target, **chosen), Error)

        def compiled(target: Target) -> dict[str, Any] | None:
            found = self._attempt(driver.compile, target, **chosen)
            return None if isinstance(found, Error) else found.report

        if report := smallest_fabric(wafer, may_fit, compiled):
            return replace(row, outcome=Outcome.of(report, self.sequence))
        return replace(row, reason=f"it does not fit on all {wafer.width}x{wafer.height} PEs")


def _listed(key: str, given: Any) -> list[Any]:
    """A lone value stands for a list of one."""
    many = isinstance(given, Iterable) and not isinstance(given, str | Target)
    if not (values := list(given) if many else [given]):
        raise Error(f"{key} is empty. Give one value or more.")
    return values


def _parsed(option: str, given: Any, key: str = "") -> list[Any]:
    values = _listed(key or f"{option}s", given)
    return list(dict.fromkeys(parse_option(option, value) for value in values))


def _searches(rows: Iterable[tuple[Row, Target]]) -> list[tuple[str, str, int, Target]]:
    """Where auto streams, or fails, it is worth knowing what either mode would need."""
    found = []
    for row, target in rows:
        count = row.replicas if isinstance(row.replicas, int) else 1
        resident = count > 1 or (row.outcome and row.outcome.mode == "pipelined")
        modes = ["pipelined", *["streaming"] * (not resident)] if row.mode == "auto" else [row.mode]
        found += [(row.precision, mode, count, whole_wafer(target)) for mode in modes]
    return list(dict.fromkeys(found))


@with_compile_options(*SWEPT, "replicas")
def sweep(
    model: Any,
    targets: TargetLike | Sequence[TargetLike] = "wse2",
    *,
    batches: int | Sequence[int] | None = None,
    precisions: str | Sequence[str] = ("fp32", "mixed"),
    modes: str | Sequence[str] = "auto",
    replicas: Replicas | Sequence[Replicas] = 1,
    try_replicas: bool = True,
    smallest: bool = True,
    example_inputs: Sequence[Any] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    bind: Mapping[str, Any] | None = None,
    task: str | None = None,
    sequence: int | None = None,
    progress: Callable[[str], None] = lambda doing: None,
    **options: Any,
) -> Sweep:
    """Compiles the model for every combination of batch, precision, mode, replicas and target.

    A combination that does not fit is a row with its reason. With `smallest`, each is also
    compiled for the smallest fabric that fits it. With `try_replicas`, and no count but 1, each is
    also compiled with as many replicas as gain. With `task` and `sequence`, the model is a config,
    as for `plan`. The other keywords are those of `compile`.
    """
    fabrics = list(dict.fromkeys(map(resolve_target, _listed("targets", targets))))
    for name in options.keys() & SWEPT:
        raise Error(f"{name}: a sweep takes a list of these. Use batches, precisions or modes.")
    counts = _parsed("replicas", replicas, "replicas")
    ways = list(itertools.product(_parsed("precision", precisions), _parsed("mode", modes), counts))
    # A streamed model has no replicas. If that leaves nothing, the options below say so.
    ways = [way for way in ways if way[1] != "streaming" or way[2] in (1, "auto")] or ways
    # Bad options are refused before the first compile.
    mixed = {"precision": "mixed"} if any(way[0] == "mixed" for way in ways) else {}
    job, *_ = (
        Job(fabrics[0]).updated(options | mixed | {"mode": mode, "replicas": count})
        for _, mode, count in ways
    )
    sizes = _parsed("batch", batches, "batches")
    source = BatchImporter(model, example_inputs, dims or {}, shapes or {}, job.allow_host, bind)
    imported = source.imported
    if task is not None or sequence is not None:
        # Replicas would unroll the layers.
        imported, try_replicas = steps_by_batch(model, task, sequence, job), False
    rows: list[Row] = []
    least: list[Row] = []
    replicated: list[Row] = []
    refusals: list[Error] = []
    settings = list(itertools.product(ways, fabrics))
    for batch in sizes:
        try:
            trials = _Trials(imported(batch), options, progress, sequence)
        except Error as refusal:
            refusals.append(refusal)
            rows += [
                Row(batch or 0, precision, mode, target.name, None, str(refusal), count)
                for (precision, mode, count), target in settings
            ]
            continue
        tried = [(trials.row(*way, target), target) for way, target in settings]
        rows += [row for row, _ in tried]
        if try_replicas and counts == [1]:
            replicated += [more for each in tried for more in trials.replicated(*each)]
        if smallest:
            least += [trials.smallest(*search) for search in _searches(tried)]
    if len(refusals) == len(sizes):
        raise refusals[0]
    return Sweep(tuple(rows), tuple(least), tuple(replicated))
