"""The difference between two artifacts, for people."""

from typing import Any

from codegen.report.findings import cycles_text
from codegen.report.formatting import aligned, percent, printable

_MOST_ROWS = 20
_SHARES = ("efficiency", "utilization", "fullest_pe")


def _value(key: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, str):
        return value
    return percent(value) if key in _SHARES else cycles_text(value)


def _change(a: Any, b: Any) -> str:
    if not all(isinstance(x, int | float) and x for x in (a, b)) or a == b:
        return ""
    return f"{b / a:,.1f}x" if b >= 2 * a else "+-"[b < a] + percent(abs(b / a - 1))


def _pair(values: list[Any]) -> str:
    a, b = (_value("", value) for value in values)
    return a if a == b else f"{a} -> {b}"


def _table(rows: list[tuple[str, ...]], left: tuple[int, ...] = (0,)) -> list[str]:
    """`rows` start with the heading."""
    more = len(rows) - 1 - _MOST_ROWS
    lines = aligned(rows[: _MOST_ROWS + 1], left) if len(rows) > 1 else []
    return [f"  {line}" for line in lines + [f"and {more} more; --json lists all"] * (more > 0)]


def _figures(title: str, pairs: dict[str, list[Any]], changes: bool = True) -> list[str]:
    rows = [
        (key, _value(key, a), _value(key, b), _change(a, b) * changes)
        for key, (a, b) in pairs.items()
    ]
    heading = ("", "A", "B", "")
    return [title, *_table([heading, *rows])] if rows else [f"{title}: the same"]


def _only(found: dict[str, Any]) -> list[str]:
    lines = []
    for side in "ab":
        if names := found[f"only_{side}"]:
            more = f", and {len(names) - 8} more" * (len(names) > 8)
            lines.append(printable(f"  Only in {side.upper()}: {', '.join(names[:8])}{more}"))
    return lines


def _kernels(found: dict[str, Any]) -> list[str]:
    rows = [("kernel", "rectangle", "cycles", "", "bytes/PE")]
    rows += [
        (
            *(k["name"], _pair(k["rectangle"]), _pair(k["cycles"])),
            *(_change(*k["cycles"]), _pair(k["bytes_per_pe"])),
        )
        for k in found["changed"]
    ]
    title = f"Kernels: {found['same']} the same, {len(found['changed'])} changed"
    return [title, *_table(rows, (0, 1)), *_only(found)]


def _weights(found: dict[str, Any]) -> list[str]:
    rows = [("weight", "type", "largest change")]
    for entry in found["changed"]:
        largest = entry["largest_change"]
        change = "-" if largest is None else f"{largest:.3g}"
        rows.append((entry["name"], _pair([entry["a"], entry["b"]]), change))
    title = (
        f"Weights: {found['same']} the same, {len(found['changed'])} changed; "
        f"{_pair(found['bytes'])} bytes"
    )
    return [title, *_table(rows, (0, 1)), *_only(found)]


def format_difference(found: dict[str, Any]) -> str:
    names = [printable(f"{side.upper()}: {found[side]}") for side in "ab"]
    if found["same"]:
        return "\n".join([*names, "They have the same settings, programs, routes and weights."])
    verdicts = (
        f"{title}: {'the same' if found[key] else 'different'}"
        for title, key in (("PE programs", "same_programs"), ("Router tables", "same_routes"))
    )
    parts = found["cycles_by_part"]
    sections = [
        names,
        _figures("Settings", found["settings"], changes=False),
        _figures("Speed (estimates)", found["speed"]),
        *[_figures("A step's cycles, as a mean over all usable PEs", parts)] * bool(parts),
        _figures("Memory (bytes, over all PEs)", found["memory"]),
        _kernels(found["kernels"]),
        _weights(found["weights"]),
        list(verdicts),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)
