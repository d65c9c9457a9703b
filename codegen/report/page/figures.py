"""What every matplotlib figure of ours needs: text that stays text, and repeatable bytes."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import matplotlib.style
from matplotlib import font_manager
from matplotlib.figure import Figure

from codegen.report.formatting import printable

Format = Literal["svg", "png"]
_PNG_DOTS_PER_INCH = 150
_SETTINGS: dict[str, Any] = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "waferc",
    "text.parse_math": False,
}


@contextlib.contextmanager
def plain_style() -> Iterator[None]:
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        # In an SVG, the viewer's fonts draw what matplotlib's own lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


@functools.cache
def _drawable() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())


def legible(text: str, format_: Format) -> str:
    """A PNG spells out the characters that its font lacks."""
    return "".join(
        c if format_ == "svg" or ord(c) in _drawable() else c.encode("unicode_escape").decode()
        for c in printable(text)
    )


def encoded(figure: Figure, format_: Format) -> bytes:
    file = io.BytesIO()
    unstamped = dict.fromkeys(("Date", "Creator", "Type", "Format")) if format_ == "svg" else None
    figure.savefig(
        file, format=format_, dpi=_PNG_DOTS_PER_INCH, metadata=unstamped, bbox_inches="tight"
    )
    return file.getvalue()
