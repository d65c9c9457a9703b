"""Pairs the constants and states of two artifacts, and measures how far each pair is apart."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from codegen.report.page.listing import shape_text
from wafer_model.artifact.contents import Artifact
from wafer_model.isa.halves import Half, decode
from wafer_model.program.instructions import Compute
from wafer_model.program.kernel import Kernel
from wafer_model.program.tiles import from_tiles
from wafer_model.runtime.store import CODE, OVERLAYS, STATE_PREFIX

Weights = dict[str, np.ndarray]
# Each artifact's 16-bit format.
Halves = tuple[Half | None, Half | None]


def _users(kernel: Kernel) -> dict[str, str]:
    """The first layer to read each buffer."""
    steps = (step for step in reversed(kernel.program) if isinstance(step, Compute))
    return {name: step.layer for step in steps for name in step.inputs}


def weights_of(artifact: Artifact, state: Mapping[str, np.ndarray]) -> Weights:
    """States go by their names. Constants have only numbers, so they go by layer and shape."""
    found: Weights = {}
    constants: list[tuple[str, np.ndarray]] = []
    for phase in artifact.phases:
        users, seen = [_users(kernel) for kernel in phase.kernels], set()
        for key, buffer in phase.buffers("constant", "state"):
            if buffer.source not in seen and not phase.weightless:
                seen.add(buffer.source)
                value = from_tiles(phase.tiles[key], buffer.shape, buffer.layout)
                if buffer.kind == "state":
                    found[buffer.source] = value
                else:
                    user = users[key[0]].get(buffer.name) or phase.kernels[key[0]].name
                    constants.append((user, value))
    for name, value in artifact.stored.items():
        if name.startswith(STATE_PREFIX):
            found[name.removeprefix(STATE_PREFIX)] = value
        elif name not in (CODE, OVERLAYS):
            constants.append((f"store/{name}", value))
    counts: Counter[str] = Counter()
    for user, value in constants:
        counts[label := f"{user} [{shape_text(value.shape)}]"] += 1
        found[label + f" #{counts[label]}" * (counts[label] > 1)] = value
    return found | dict(state)


def _fingerprint(value: np.ndarray) -> bytes:
    return hashlib.sha256(value.dtype.name.encode() + value.tobytes()).digest()


def _change(name: str, a: np.ndarray, b: np.ndarray, halves: Halves) -> dict[str, Any]:
    """`largest_change` is None if the shapes differ, or a value is finite in only one."""
    values, types, largest = [], [], None
    for value, half in zip((a, b), halves):
        # Mixed precision keeps 16-bit floats as their bits.
        half = half if value.dtype == np.uint16 else None
        values.append((decode(value, half) if half else value).astype(np.float64))
        types.append(f"{shape_text(value.shape)} {half or value.dtype.name}")
    if a.shape == b.shape:
        x, y = values
        differ = (x != y) & ~(np.isnan(x) & np.isnan(y))
        largest = float(np.abs(x[differ] - y[differ]).max(initial=0))
    finite = largest is not None and np.isfinite(largest)
    return {
        "name": name,
        "a": types[0],
        "b": types[1],
        "largest_change": largest if finite else None,
    }


def _size(change: float | None) -> float:
    return np.inf if change is None else change


def _items(value: np.ndarray) -> set[bytes]:
    return {_fingerprint(item) for item in value} if value.ndim > 1 else {_fingerprint(value)}


def _unmatched(ours: Weights, theirs: Weights) -> list[str]:
    """A weight that has only moved, to the store or into a loop's stack, is known by its bytes."""
    known = {key for value in theirs.values() for key in (_fingerprint(value), *_items(value))}
    return [
        name
        for name, value in ours.items()
        if _fingerprint(value) not in known and not _items(value) <= known
    ]


def compare_weights(a: Weights, b: Weights, halves: Halves) -> dict[str, Any]:
    paired = [name for name in a if name in b]
    changed = [
        _change(name, a[name], b[name], halves)
        for name in paired
        if a[name].shape != b[name].shape or _fingerprint(a[name]) != _fingerprint(b[name])
    ]
    rest = [{name: x[name] for name in x if name not in paired} for x in (a, b)]
    only_a, only_b = _unmatched(*rest), _unmatched(*rest[::-1])
    return {
        "bytes": [sum(value.nbytes for value in side.values()) for side in (a, b)],
        "same": len(a) - len(changed) - len(only_a),
        "changed": sorted(changed, key=lambda entry: -_size(entry["largest_change"])),
        "only_a": only_a,
        "only_b": only_b,
    }
