"""Names, shares and tables, as every report and command prints them."""

from collections.abc import Container, Sequence

from rich.cells import cell_len

_UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6}


def printable(text: str) -> str:
    """A name from a model, with anything that could steer a terminal spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def percent(share: float) -> str:
    """Never 0% for something."""
    return (
        f"{share:.0%}"
        if share >= 0.1 or share == 0
        else f"{float(f'{100 * share:.2g}'):f}".rstrip("0").rstrip(".") + "%"
    )


def rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{float(f'{per_second:.3g}'):g}"


def duration(seconds: float) -> str:
    unit, size = next(((u, x) for u, x in _UNITS.items() if seconds >= x), ("ns", 1e-9))
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def aligned(rows: Sequence[Sequence[str]], left: Container[int] = (0,)) -> list[str]:
    """A table's lines. The columns numbered in `left` hold text, and the others numbers."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]

    def padded(cell: str, column: int) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return cell + gap if column in left else gap + cell

    return ["  ".join(map(padded, row, range(len(row)))).rstrip() for row in cells]
