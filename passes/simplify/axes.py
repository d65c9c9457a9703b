"""Views that only rename axes: transposes, and reshapes that add or drop axes of size 1."""

from collections.abc import Sequence
from typing import NamedTuple

from dialects.nn import Builder, Value, isa

Axes = tuple[int | None, ...]


class Renaming(NamedTuple):
    """A view of `source`. Its axis i is the source's `axes[i]`, or a new one of size 1."""

    source: Value
    axes: Axes

    @property
    def reorders(self) -> bool:
        long = [axis for axis in self.axes if axis is not None and self.source.shape[axis] > 1]
        return long != sorted(long)

    def inward(self, per_axis: Sequence[int], missing: int) -> tuple[int, ...]:
        """Restates one number for each axis of the view as one for each axis of the source."""
        known = dict(zip(self.axes, per_axis))
        return tuple(known.get(axis, missing) for axis in range(self.source.rank))

    def undo(self, b: Builder, x: Value) -> Value:
        """`x`, which has the view's axes, with the source's."""
        position = {axis: index for index, axis in enumerate(self.axes)}
        return rename(b, x, tuple(position.get(axis) for axis in range(self.source.rank)))


def long_axes(shape: isa.Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def renamed_axes(operation: isa.Operation | None, operand: isa.Shape) -> Axes | None:
    if isinstance(operation, isa.Transpose):
        return operation.perm
    if not isinstance(operation, isa.Reshape):
        return None
    if [n for n in operand if n != 1] != [n for n in operation.shape if n != 1]:
        return None
    long = iter(long_axes(operand))
    units = (axis for axis, size in enumerate(operand) if size == 1)
    return tuple(next(units if size == 1 else long, None) for size in operation.shape)


def peel(x: Value) -> Renaming:
    """Looks through the renamings that give `x`; merged views have at most two."""
    found = Renaming(x, tuple(range(x.rank)))
    for _ in range(2):
        operation, operands = found.source.producer
        inner = renamed_axes(operation, operands[0].shape) if operands else None
        if inner is None:
            break
        found = Renaming(operands[0], compose(inner, found.axes))
    return found


def compose(inner: Axes, outer: Axes) -> Axes:
    return tuple(None if axis is None else inner[axis] for axis in outer)


def rename(b: Builder, x: Value, axes: Axes) -> Value:
    """Builds a renaming in its normal form: a transpose if one is needed, then a reshape."""
    shape = [1 if axis is None else x.shape[axis] for axis in axes]
    if Renaming(x, axes).reorders:
        kept = [axis for axis in axes if axis is not None]
        x = b.transpose(x, kept + [axis for axis in range(x.rank) if axis not in kept])
    return b.reshape(x, shape)


def reshape_groups(before: isa.Shape, after: isa.Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of long axes that hold the same elements on both sides of a reshape."""
    groups = []
    left, right = long_axes(before), long_axes(after)
    while left:
        group = [left.pop(0)], [right.pop(0)]
        have, want = before[group[0][0]], after[group[1][0]]
        while have != want:
            if have < want:
                group[0].append(left.pop(0))
                have *= before[group[0][-1]]
            else:
                group[1].append(right.pop(0))
                want *= after[group[1][-1]]
        groups.append(group)
    return groups


def carry_stretch(small: isa.Shape, before: isa.Shape, after: isa.Shape) -> isa.Shape | None:
    """`small` stretches to `before`. Gives the shape in which it stretches to `after`, if any."""
    shape = list(after)
    for old, new in reshape_groups(before, after):
        stretched = {small[axis] == 1 for axis in old}
        if len(stretched) > 1:
            return None
        if stretched == {True}:
            for axis in new:
                shape[axis] = 1
    return tuple(shape)
