"""The floor plan as an SVG or PNG picture, with one panel for each phase."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from codegen.report.page.figures import Format, encoded, legible, plain_style
from codegen.report.page.floor_plan import FloorPlan
from codegen.report.page.labels import fit_label
from codegen.report.page.overlays import ALARM, FABRIC, HOST_ROUTE, INK, ROUTE, Overlay, overlays_of
from codegen.report.page.summary import key_figures, setting_text
from wafer_model.errors import Error

# In inches.
_WIDTH, _MOST_HEIGHT, _LARGEST_PE, _HEADING, _FOOTING = 9.0, 9.0, 0.7, 0.8, 1.2
_POINTS_PER_INCH = 72
# In points.
_LABEL_SIZES, _LABEL_INSET = (6, 8), 2
_MOST_GRID_LINES = 80
_UNUSABLE: dict[str, Any] = {"facecolor": "#d5d9e0", "edgecolor": "#6b7480", "hatch": "////"}


def _view(plan: FloorPlan) -> tuple[float, float, float, float]:
    """The used part of the fabric, widened so that it is never a sliver."""
    west, north, east, south = plan.used
    side = max(east - west, south - north)
    margin, least = max(side * 0.02, 1), side / 4
    wider, taller = (max(least - span, 0) / 2 + margin for span in (east - west, south - north))
    return west - wider, north - taller, east + wider, south + taller


def _draw_fabric(axes: Axes, plan: FloorPlan, overlay: Overlay) -> None:
    target = plan.loaded.target
    axes.add_patch(Rectangle((0, 0), target.width, target.height, color=FABRIC, lw=0, zorder=0))
    for region in target.unusable:
        size = region.width, region.height
        axes.add_patch(Rectangle((region.x, region.y), *size, lw=0.5, **_UNUSABLE))
    if overlay.name == "links":
        loads = np.ma.masked_equal(plan.links.cycles, 0)
        colors = LinearSegmentedColormap.from_list("heat", overlay.ramp)
        extent = (0, target.width, target.height, 0)
        axes.imshow(loads, colors, vmin=0, extent=extent, interpolation="nearest")
    west, north, east, south = plan.used
    if max(east - west, south - north) <= _MOST_GRID_LINES:
        lines: dict[str, Any] = {"color": INK, "alpha": 0.1, "lw": 0.4, "zorder": 2}
        axes.vlines(range(west, east + 1), north, south, **lines)
        axes.hlines(range(north, south + 1), west, east, **lines)


def _draw_kernels(
    axes: Axes, plan: FloorPlan, overlay: Overlay, scale: float, format_: Format
) -> None:
    """`scale` is in points for each PE."""
    for k, kernel in plan.kernels.items():
        x, y, width, height = (kernel[key] for key in ("x", "y", "width", "height"))
        fill, ink, note = overlay.paints[k]
        # A white border would hide a sliver.
        edge = INK if fill == "none" else "white" if min(width, height) * scale > 3 else fill
        axes.add_patch(Rectangle((x, y), width, height, facecolor=fill, edgecolor=edge, lw=0.8))
        forms = [legible(form, format_) for form in plan.names[k]]
        if label := fit_label(forms, width * scale, height * scale, *_LABEL_SIZES):
            axes.text(
                x + _LABEL_INSET / scale,
                y + _LABEL_INSET / scale,
                f"{label.text}\n{note}" if note and label.has_room_for(note) else label.text,
                size=label.size,
                rotation=90 * label.turned,
                multialignment="right" if label.turned else "left",
                color=ink,
                va="top",
                zorder=5,
            )


def _draw_flows(axes: Axes, plan: FloorPlan) -> None:
    spines = [np.add(flow.spine, 0.5) for flow in plan.flows]
    colors = [
        ROUTE if flow.sender in plan.kernels and flow.receiver in plan.kernels else HOST_ROUTE
        for flow in plan.flows
    ]
    axes.add_collection(LineCollection(spines, colors=colors, lw=0.9, alpha=0.75, zorder=3))
    ends = np.array([spine[-1] for spine in spines]).reshape(-1, 2)
    axes.scatter(*ends.T, s=11, c=colors, linewidths=0, zorder=4)


def _draw_legend(
    figure: Figure, axes: Axes, plan: FloorPlan, overlay: Overlay, format_: Format
) -> None:
    handles: list[Any] = [
        Patch(facecolor=fill, edgecolor=INK, lw=0.5, label=f" {legible(kind, format_)}")
        for kind, fill in overlay.swatches
    ]
    if overlay.name == "links":
        x, y, _ = plan.links.busiest
        ring: dict[str, Any] = {"marker": "o", "mfc": "none", "mec": ALARM, "ms": 10, "ls": ""}
        handles += axes.plot(x + 0.5, y + 0.5, label="busiest link", zorder=6, **ring)
    else:
        handles += [
            Line2D([], [], color=color, lw=1, marker="o", markevery=[-1], ms=3, label=label)
            for color, label in (
                (ROUTE, "a lane of each flow"),
                (HOST_ROUTE, "with the host"),
            )
        ]
    if overlay.swatches and len(plan.kernels) > 1:
        handles.append(Patch(visible=False, label="(paler is earlier)"))
    if plan.loaded.target.unusable:
        handles.append(Patch(label="unusable", **_UNUSABLE))
    left, bottom, _, _ = axes.get_position().bounds
    inch = 1 / figure.get_figheight()
    figure.legend(
        handles=handles,
        loc="upper left",
        bbox_to_anchor=(left, bottom - 0.25 * inch),
        ncols=min(len(handles), 6),
        frameon=False,
        borderaxespad=0,
        borderpad=0,
        columnspacing=1.2,
        handletextpad=0.4,
    )
    if overlay.ramp:
        strip = figure.add_axes((left, bottom - 0.62 * inch, 0.45, 0.1 * inch))
        colors = ScalarMappable(cmap=LinearSegmentedColormap.from_list("heat", overlay.ramp))
        bar = figure.colorbar(colors, strip, orientation="horizontal")
        bar.set_ticks([0, 1], labels=[overlay.low, overlay.high])
        strip.text(1.03, 0.5, overlay.meaning, va="center", transform=strip.transAxes)


def _caption(report: dict[str, Any]) -> str:
    figures = (f"{figure.label}: {figure.value}" for figure in key_figures(report))
    text = " · ".join(figures)
    return f"Estimates. {text}" if text else "No estimate: these kernels deadlock."


def render_picture(
    name: str, report: dict[str, Any], plans: Sequence[FloorPlan], overlay: str, format_: Format
) -> bytes:
    views = [_view(plan) for plan in plans]
    scales = [min(_WIDTH / (e - w), _MOST_HEIGHT / (s - n), _LARGEST_PE) for w, n, e, s in views]
    heights = [(s - n) * scale for (_, n, _, s), scale in zip(views, scales)]
    total = top = _HEADING + sum(heights) + _FOOTING * len(plans)
    with plain_style():
        figure = Figure((_WIDTH, total))
        title = f"{legible(name, format_)}: {legible(setting_text(report), format_)}"
        figure.text(0, 1 - 0.2 / total, title, size=12, weight="bold", color=INK)
        figure.text(0, 1 - 0.45 / total, _caption(report), size=8, color=INK)
        top -= _HEADING
        for number, (plan, view, scale, height) in enumerate(zip(plans, views, scales, heights)):
            if (colours := overlays_of(plan).get(overlay)) is None:
                raise Error(
                    f"overlay {overlay!r}: these kernels deadlock, so they have no estimate. "
                    "Use kind, memory or links."
                )
            west, north, east, south = view
            top -= height
            axes = figure.add_axes((0, top / total, (east - west) * scale / _WIDTH, height / total))
            top -= _FOOTING
            _draw_fabric(axes, plan, colours)
            _draw_kernels(axes, plan, colours, scale * _POINTS_PER_INCH, format_)
            if overlay != "links":
                _draw_flows(axes, plan)
            _draw_legend(figure, axes, plan, colours, format_)
            axes.set(xlim=(west, east), ylim=(south, north), frame_on=False)
            axes.tick_params(labelsize=7, length=2, colors="#5b6675")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(integer=True))
            if len(plans) > 1:
                axes.set_title(f"Phase {number}", loc="left", size=9)
        return encoded(figure, format_)
