"""Draws a solution of `waferc place` as SVG."""

import colorsys
from pathlib import PurePath
from xml.sax.saxutils import escape

from codegen.report.formatting import printable
from codegen.report.page.labels import fit_label
from passes.contest.kernels import Kernel
from passes.contest.kgraph import KernelGraph
from passes.contest.solution import Choice, Solution, count_adapters, score

_SIDE = 900
_MARGIN = 20
_HEADING = 70
_PLAIN_WIRE, _ADAPTED_WIRE = "#1f2937", "#dc2626"


def draw(graph: KernelGraph, solution: Solution) -> str:
    """Kernels coloured by dependency order, with the wires between their centres."""
    scale = _SIDE / max(graph.width, graph.height)
    width, height = _SIDE + 2 * _MARGIN, round(graph.height * scale) + _HEADING + _MARGIN
    total, time, wirelength, adapters = score(graph, solution)
    name = printable(PurePath(graph.source).name)
    heading = (
        f"{name}: score {total:,.1f} (time {time:,.1f}, wirelength {wirelength:,.1f}, "
        f"adapters {adapters})"
    )
    legend = (
        f"{graph.width} x {graph.height} PEs, origin at top left. Kernels run from blue to orange. "
        "Red wires need adapters. Not scored by the official evaluator."
    )
    boxes = [
        (_MARGIN + x * scale, _HEADING + y * scale, wide * scale, tall * scale)
        for x, y, wide, tall in (choice.rect for choice in solution)
    ]
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="{_MARGIN}" y="30" font-size="18">{escape(heading)}</text>',
        f'<text x="{_MARGIN}" y="54" font-size="12" fill="#4b5563">{legend}</text>',
        f'<rect x="{_MARGIN}" y="{_HEADING}" width="{graph.width * scale:.1f}" '
        f'height="{graph.height * scale:.1f}" fill="#f3f4f6" stroke="#9ca3af"/>',
    ]
    for position, (kernel, choice) in enumerate(zip(graph.kernels, solution)):
        parts += _kernel(kernel, choice, boxes[position], position / max(len(solution) - 1, 1))
    centres = [(x + wide / 2, y + tall / 2) for x, y, wide, tall in boxes]
    for source, sink in graph.edges:
        adapted = count_adapters(solution[source].tiling, solution[sink].tiling)
        parts.append(_wire(centres[source], centres[sink], bool(adapted), height - _MARGIN))
    return "\n".join([*parts, "</svg>", ""])


def _kernel(
    kernel: Kernel, choice: Choice, box: tuple[float, float, float, float], progress: float
) -> list[str]:
    x, y, width, height = box
    shades = colorsys.hls_to_rgb(0.6 - 0.52 * progress, 0.76, 0.65)
    fill = "#" + "".join(f"{round(255 * shade):02x}" for shade in shades)
    name, (h, w, cs, ks) = printable(kernel.name), choice.tiling
    details = (
        f"{name}: {kernel.kind}, h={h} w={w} c={list(cs)} k={list(ks)}, "
        f"time {float(kernel.time(choice.tiling)):,.1f}, memory {kernel.memory(choice.tiling):,}"
    )
    parts = [
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{fill}" '
        f'stroke="#374151" stroke-width="0.5"><title>{escape(details)}</title></rect>'
    ]
    if label := fit_label([name], width, height, 6, 12):
        size = label.size
        place = (
            f"translate({x + width / 2 - size / 3:.1f} {y + 3:.1f}) rotate(90)"
            if label.turned
            else f"translate({x + 3:.1f} {y + size:.1f})"
        )
        parts.append(
            f'<text transform="{place}" font-size="{size:.0f}">{escape(label.text)}</text>'
        )
    return parts


def _wire(start: tuple[float, float], end: tuple[float, float], adapted: bool, bottom: int) -> str:
    """Bowed, so that wires along one row stay apart."""
    (x0, y0), (x1, y1) = start, end
    bend_x, bend_y = (x0 + x1) / 2 + (y1 - y0) / 4, (y0 + y1) / 2 - (x1 - x0) / 4
    bend_x = min(max(bend_x, _MARGIN), _MARGIN + _SIDE)
    bend_y = min(max(bend_y, _HEADING), bottom)
    return (
        f'<path d="M {x0:.1f} {y0:.1f} Q {bend_x:.1f} {bend_y:.1f} {x1:.1f} {y1:.1f}" fill="none" '
        f'stroke="{_ADAPTED_WIRE if adapted else _PLAIN_WIRE}" stroke-width="1.2"/>'
    )
