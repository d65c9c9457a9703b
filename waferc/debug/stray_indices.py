"""Finds the indices of a gather or a scatter that are out of range, for the NaN trap.

JAX and TensorFlow move such an index to the table's edge, so the importer puts a `max` and a `min`
before the lookup. What those two changed is followed to it.
"""

from typing import NamedTuple

import numpy as np

from wafer_model import isa

# Importers ask for row -1 on purpose, to read zeros or to write nothing.
_NO_ROW = -1


class Moved(NamedTuple):
    """Which elements of an index a clamp has changed, and one of them as it was."""

    where: np.ndarray
    example: int
    by: str


def moved(
    operation: isa.Operation,
    operands: list[np.ndarray],
    notes: list[Moved | None],
    result: np.ndarray,
) -> Moved | None:
    if result.dtype != np.int32 or not operands:
        return None
    name, earlier = operation.name, next(filter(None, notes), None)
    if name in ("max", "min") and isinstance(operation, isa.Map):
        # A model's own clamp comes before the importer's, which then forgets it.
        earlier = earlier if name == "min" and earlier and earlier.by == "max" else None
        changed = operands[0] != result
        if changed.any():
            example = int(np.broadcast_to(operands[0], result.shape)[changed][0])
            return Moved(changed | (earlier.where if earlier else False), example, name)
        return earlier and earlier._replace(by=name)
    if earlier and (name in ("add", "mul", "copy") or isinstance(operation, isa.Broadcast)):
        masks = [np.broadcast_to(note.where, result.shape) for note in notes if note]
        return earlier._replace(where=np.logical_or.reduce(masks))
    if earlier and isinstance(operation, isa.View):
        spec = isa.TensorSpec(result.shape, "bool")
        return earlier._replace(where=isa.evaluate(operation, [earlier.where], spec))
    return None


def strays(
    operation: isa.Gather | isa.Scatter, operands: list[np.ndarray], clamp: Moved | None
) -> tuple[np.ndarray, str] | None:
    """Which indices are out of range, and words for them."""
    table, indices, *updates = operands
    where = (indices >= table.shape[operation.batch]) | (indices < _NO_ROW)
    example = indices[where][0] if where.any() else clamp and clamp.example
    where = where | (clamp.where if clamp else False)
    if isinstance(operation, isa.Scatter) and operation.combine == "add":
        # The gradient of a masked lookup adds zeros.
        where = where & updates[0].reshape(*indices.shape, -1).any(-1)
    if not where.any():
        return None
    rows = table.shape[operation.batch]
    return (
        where,
        f"has {int(where.sum()):,} index(es) out of range for {rows:,} rows, such as {example}",
    )
