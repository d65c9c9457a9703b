"""Where each axis of a model is really several, as a hidden size is heads times features.

Axes that ops pair up form a class. A reshape or a slice cuts a class, and the cut spreads through
every other reshape and slice that the class meets.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import networkx as nx
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.nn import isa, spec_of
from passes.simplify.axes import reshape_groups

_FEW_BLOCKS = 3
Axis = tuple[SSAValue, int]
# For each axis, the sizes of its factors from the outermost. An axis of size 1 has none.
Factoring = tuple[tuple[int, ...], ...]


def _nest(strides: Iterable[int]) -> bool:
    return all(outer % inner == 0 for inner, outer in itertools.pairwise(sorted(set(strides))))


def sliced_axes(cut: isa.Slice, shape: isa.Shape) -> list[int]:
    bounds = zip(cut.starts, cut.limits, cut.strides, shape)
    return [axis for axis, (*given, size) in enumerate(bounds) if given != [0, size, 1]]


def _size(axis: Axis) -> int:
    return spec_of(axis[0]).shape[axis[1]]


def _all_axes(value: SSAValue) -> list[Axis]:
    return [(value, axis) for axis in range(spec_of(value).rank)]


class Factors:
    """A cut is a stride within an axis. Slices do not cut one into many blocks under `least_block`,
    which would leave no factor long enough for a stretch of PEs."""

    def __init__(self, ops: Iterable[Operation], least_block: int = 1) -> None:
        self._least_block = least_block
        self._classes = nx.utils.UnionFind()
        self._whole: list[Axis] = []
        self._reshapes: list[tuple[list[Axis], list[Axis]]] = []
        # An axis, with those that are parts of it, and a number that divides all their bounds.
        self._parts: dict[Axis, list[Axis]] = defaultdict(list)
        self._blocks: dict[Axis, int] = defaultdict(int)
        for op in ops:
            if isinstance(op, nn.ComputeOp):
                self._visit(op.record, list(op.operands), op.result)
            elif isinstance(op, nn.UpdateOp):
                self._pair(_all_axes(op.state), _all_axes(op.value))
            elif isinstance(op, nn.CarryOp | nn.LastOp):
                for x in op.operands[isinstance(op, nn.CarryOp) :]:
                    self._pair(_all_axes(x), _all_axes(op.result))
        self._fixed = {self._classes[axis] for axis in self._whole}
        self._cuts: dict[Axis, set[int]] = defaultdict(set)
        while sum(itertools.starmap(self._through_reshape, self._reshapes)) + sum(
            map(self._through_parts, self._parts)
        ):
            pass

    def of(self, value: SSAValue) -> Factoring:
        return tuple(map(self._sizes, _all_axes(value)))

    def block(self, value: SSAValue, axis: int) -> int:
        """What divides the bounds of all slices of an axis, or of the parts that make it up.
        0 if the axis is not to be cut there."""
        block = self._blocks[value, axis]
        return block * (block >= self._least_block or _FEW_BLOCKS * block >= _size((value, axis)))

    def _sizes(self, axis: Axis) -> tuple[int, ...]:
        strides = sorted({1, _size(axis), *self._cuts[self._classes[axis]]}, reverse=True)
        return tuple(outer // inner for outer, inner in itertools.pairwise(strides))

    def _pair(self, ones: Iterable[Axis], others: Iterable[Axis]) -> None:
        for one, other in zip(ones, others):
            if _size(one) == _size(other) > 1:
                self._classes.union(one, other)

    def _part(self, whole: Axis, part: Axis, start: int) -> None:
        self._parts[whole].append(part)
        self._blocks[whole] = math.gcd(self._blocks[whole], start, _size(part), _size(whole))

    def _visit(self, operation: isa.Operation, operands: list[SSAValue], result: SSAValue) -> None:
        ins, out = list(map(_all_axes, operands)), _all_axes(result)
        match operation:
            case isa.Reshape(shape):
                for old, new in reshape_groups(spec_of(operands[0]).shape, shape):
                    sides = [ins[0][axis] for axis in old], [out[axis] for axis in new]
                    if len(old) == len(new) == 1:
                        self._pair(*sides)
                    else:
                        self._reshapes.append(sides)
            case isa.Transpose(perm):
                self._pair((ins[0][axis] for axis in perm), out)
            case isa.Slice(starts, _, strides):
                self._pair(ins[0], out)
                for axis in sliced_axes(operation, spec_of(operands[0]).shape):
                    self._part(ins[0][axis], out[axis], starts[axis] if strides[axis] == 1 else 1)
            case isa.Concat(axis):
                for part in ins:
                    self._pair(part, out)
                    self._part(out[axis], part[axis], 0)
            case isa.Contract():
                first: dict[str, Axis] = {}
                for letter, axis in zip("".join(operation.terms), itertools.chain(*ins, out)):
                    self._pair([first.setdefault(letter, axis)], [axis])
            case isa.Gather(batch=0) | isa.Scatter(batch=0):
                rows = out if isinstance(operation, isa.Gather) else ins[2]
                self._pair([*ins[1], *ins[0][1:]], rows)
                self._pair(ins[0], out if isinstance(operation, isa.Scatter) else ())
                self._whole += [ins[0][0], *ins[1]]
            case isa.Gather(batch=batch) | isa.Scatter(batch=batch):
                for axes in (*ins, out):
                    self._pair(axes[:batch], out)
                    self._whole += axes[batch:]
            case isa.Elementwise() | isa.Broadcast() | isa.Reduce() | isa.Reverse():
                for axes in ins:
                    self._pair(axes, out)
            case isa.Iota():
                pass
            case _:
                self._whole += itertools.chain(*ins, out)

    def _cut(self, axis: Axis, strides: Iterable[int]) -> bool:
        """Adds the strides that lie inside an axis, if they nest with its others."""
        root, size = self._classes[axis], _size(axis)
        new = {stride for stride in strides if 1 < stride < size} - self._cuts[root]
        if not new or root in self._fixed or not _nest({size, *new, *self._cuts[root]}):
            return False
        self._cuts[root] |= new
        return True

    def _through_reshape(self, *sides: Sequence[Axis]) -> bool:
        inner = {
            axis: math.prod(map(_size, side[number + 1 :]))
            for side in sides
            for number, axis in enumerate(side)
        }
        strides = {
            step * cut
            for axis, step in inner.items()
            for cut in (1, *self._cuts[self._classes[axis]])
        }
        cuts = (self._cut(axis, (n // step for n in strides)) for axis, step in inner.items())
        return _nest(strides) and sum(cuts) > 0

    def _through_parts(self, whole: Axis) -> bool:
        block, axes = self.block(*whole), [whole, *self._parts[whole]]
        if not block:
            return False
        known = functools.reduce(set.union, (self._cuts[self._classes[x]] for x in axes), {block})
        return sum(self._cut(x, (n for n in known if block % n == 0)) for x in axes) > 0
