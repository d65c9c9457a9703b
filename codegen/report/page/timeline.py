"""Reads a trace from `waferc simulate --trace` into the rows of the page's timeline."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from codegen.fingerprint import TRACE_KEY
from codegen.report.formatting import printable
from wafer_model.errors import Error

MOST_SPANS = 100_000
_REMEDY = "Write one with `waferc simulate DIR --input IN.npz --trace FILE.json`"


def _spans(trace: Any) -> list[tuple[int, int, str, str, str, int]]:
    events = trace["traceEvents"]
    threads = {event["tid"]: str(event["args"]["name"]) for event in events if event["ph"] == "M"}
    spans = []
    for event in (event for event in events if event["ph"] == "X"):
        start, length, step = (int(event["args"][key]) for key in ("cycle", "cycles", "step"))
        names = threads[event["tid"]], str(event["name"]), str(event["args"]["layer"])
        spans.append((start, length, *names, step))
    return sorted(spans)


def read_timeline(path: Path, kernels: Collection[str], build: str) -> dict[str, Any]:
    """A span is [start, length, step, instruction, layer]; the last two index `words`."""
    try:
        trace = json.loads(path.read_bytes())
        spans, traced = _spans(trace), dict(trace.get("otherData", {})).get(TRACE_KEY)
    except OSError as error:
        raise Error(f"{path}: cannot read the trace ({error.strerror}). {_REMEDY}.") from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        raise Error(f"{path} is not a trace from waferc. {_REMEDY}.") from None
    if not spans:
        raise Error(f"{path}: the trace is empty. {_REMEDY}.")
    if strangers := sorted({span[2] for span in spans} - set(kernels)):
        raise Error(
            f"{path} is the trace of another artifact: this one has no kernel {strangers[0]!r}. "
            f"{_REMEDY}."
        )
    if traced not in (None, build):
        raise Error(f"{path} is the trace of another build than this artifact. {_REMEDY}.")
    words: dict[str, int] = {}
    rows: dict[str, list[list[int]]] = {name: [] for name in kernels}
    for start, length, kernel, *texts, step in spans[:MOST_SPANS]:
        numbers = [words.setdefault(printable(str(text)), len(words)) for text in texts]
        rows[kernel].append([start, length, step, *numbers])
    return {
        "rows": [{"name": printable(name), "spans": row} for name, row in rows.items() if row],
        "words": list(words),
        "left_out": max(len(spans) - MOST_SPANS, 0),
        "certain": traced is not None,
    }
