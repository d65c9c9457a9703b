"""A sweep as bars: one row for each setting."""

from collections.abc import Callable, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from codegen.report.formatting import percent
from codegen.report.page.figures import Format, encoded, legible, plain_style
from codegen.report.page.overlays import ALARM
from waferc.tools.sweeps.results import Outcome, Row, Sweep

# A panel's title, and a bar's length and label.
Measure = tuple[str, Callable[[Outcome], tuple[float, str]]]
_BAR, _BEST = "#9db4d6", "#1657d0"
_ROW_INCHES, _TITLE_INCHES = 0.27, 0.8
_SPEED: Measure = (
    "Samples/s (estimate)",
    lambda found: (found.samples_per_second, f"{found.samples_per_second:,.0f}"),
)
_EFFICIENCY: Measure = (
    "Efficiency (estimate)",
    lambda found: (found.efficiency, percent(found.efficiency)),
)
_LATENCY: Measure = (
    "Latency in cycles (estimate)",
    lambda found: (found.first_step_cycles, f"{found.first_step_cycles:,}"),
)
_MEMORY: Measure = ("Memory of the fullest PE", lambda found: (found.memory, percent(found.memory)))
_FABRIC: Measure = (
    "PEs",
    lambda found: (found.width * found.height, f"{found.width}x{found.height}"),
)


def _draw_bars(axes: Axes, rows: Sequence[Row], measure: Measure, best: Row | None) -> None:
    title, bar_of = measure
    fitting = {n: bar_of(row.outcome) for n, row in enumerate(rows) if row.outcome}
    lengths = [length for length, _ in fitting.values()]
    colors = [_BEST if rows[n] is best else _BAR for n in fitting]
    bars = axes.barh(list(fitting), lengths, 0.7, color=colors)
    axes.bar_label(bars, [label for _, label in fitting.values()], padding=3, size=8)
    axes.set_title(title, loc="left", size=9)
    axes.set(xlim=(0, 1.4 * max(lengths, default=0) or 1), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _draw_part(
    part: SubFigure,
    title: str,
    rows: Sequence[Row],
    measures: Sequence[Measure],
    best: Row | None,
    format_: Format,
) -> None:
    part.suptitle(title, x=0.01, ha="left", size=11, weight="bold")
    panels = part.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for axes, measure in zip(panels, measures):
        _draw_bars(axes, rows, measure, best)
    panels[0].set_yticks(range(len(rows)), [legible(str(row), format_) for row in rows])
    for n, row in enumerate(rows):
        if not row.outcome:
            panels[0].text(0, n, " does not fit", va="center", size=8, color=ALARM)


def render_plot(sweep: Sweep, format_: Format) -> bytes:
    parts: list[tuple[str, Sequence[Row], Sequence[Measure]]] = [
        (
            "Each setting, the fastest in dark blue",
            sweep.compared,
            (_EFFICIENCY, _SPEED, _LATENCY, _MEMORY),
        )
    ]
    if sweep.smallest:
        parts.append(("The smallest fabric that fits", sweep.smallest, (_FABRIC, _SPEED, _MEMORY)))
    heights = [_TITLE_INCHES + _ROW_INCHES * len(rows) for _, rows, _ in parts]
    with plain_style():
        figure = Figure((13, sum(heights)), layout="constrained")
        areas = figure.subfigures(len(parts), height_ratios=heights, squeeze=False)[:, 0]
        for area, part in zip(areas, parts):
            _draw_part(area, *part, sweep.fastest, format_)
        return encoded(figure, format_)
