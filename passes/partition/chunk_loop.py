"""Computes some values of a module in a loop, a chunk of one axis in each turn.

Each value is wanted in a form: whole, as a chunk, or as this chunk's term of a sum. The forms of
the loop's results give those of their operands, and so on back to what is taken from outside. Loops
that lie on the way are copied into the new one.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.nn import Value
from dialects.nn.loops import Loops
from dialects.nn.recomputed import recomputed
from passes.partition.cutting import Cut, OpCuts, apply_part, sliced, split_by_result
from passes.partition.editing import Inserter, is_zeros, last_of
from wafer_model import isa

# None is the whole value. A `Combine` is the term that a chunk gives to such a reduction.
Form = Cut | Literal["add", "mul", "max", "min"] | None
Forms = tuple[Form, ...]


class Chunks(NamedTuple):
    """The axis has `units` equal pieces, and each turn takes `size` of them."""

    units: int
    size: int = 1


@dataclass(frozen=True)
class Region:
    """`results` are the values to compute, and `terms` the operands' forms for each op that gives a
    term. Ops in `inside` are run on chunks, and other values are cut from their wholes. The new
    loop lies in those of `within`. The values in `again` have been computed by an earlier one."""

    results: Mapping[SSAValue, Form]
    terms: Mapping[Operation, Forms]
    inside: Container[object]
    chunks: Chunks
    within: frozenset[nn.ScanOp] = frozenset()
    again: Container[SSAValue] = ()


def forms_of(op: nn.ComputeOp, split: OpCuts) -> tuple[Form, Forms]:
    """The result's and the operands'. A scatter's table is one more term of its sum."""
    if split.result is None and isinstance(op.record, isa.Scatter):
        return split.combine, (split.combine, *split.operands[1:])
    return split.result or split.combine, split.operands


def _operand_forms(region: Region, loops: Loops, value: SSAValue, form: Form) -> Forms | None:
    """None if the value is not computed in this form, but taken from its whole."""
    op = value.owner
    if not isinstance(op, nn.NnOp):
        return None
    if isinstance(form, str):
        return region.terms.get(op)
    if form is None:
        return (None,) * len(op.operands) if loops.changes_with(op) - region.within else None
    if op not in region.inside:
        return None
    if isinstance(op, nn.ComputeOp):
        split = split_by_result(op, form, region.chunks.units)
        return split and split.operands
    if isinstance(op, nn.CarryOp):
        return None, form
    return (form, form) if isinstance(op, nn.LastOp) else None


# For each value and form that the loop needs: its operands' forms, if the loop computes it.
Demands = dict[SSAValue, dict[Form, Forms | None]]


def demands(region: Region, loops: Loops) -> Demands:
    found: Demands = {}
    waiting: list[tuple[SSAValue, Form]] = list(region.results.items())
    while waiting:
        value, form = waiting.pop()
        if form in found.setdefault(value, {}):
            continue
        op, forms = value.owner, _operand_forms(region, loops, value, form)
        found[value][form] = forms
        if forms is None:
            waiting += [(value, None)]
        elif isinstance(op, Operation):
            waiting.extend(zip(op.operands, forms))
            if isinstance(op, nn.CarryOp):
                waiting.append((last_of(op).value, form))
    return found


def run_in_chunks(
    region: Region, loops: Loops, over: Literal["micro_batches", "chunks"]
) -> dict[SSAValue, SSAValue]:
    """Adds the loop, and gives the values that may replace the region's results.

    Units that do not fill a turn are computed by a copy of the body after the loop.
    """
    needed, (units, size) = demands(region, loops), region.chunks
    ops = [op for op in loops.ops if op.results and _is_needed(op, needed)]
    last = next(op for op in reversed(ops) if op.results[0] in region.results)
    assert last.next_op is not None
    b = Inserter(last.next_op)
    with b.in_layer(over.replace("_", "-")):
        turn = b.scan(units // size, over)
    results = _Body(b, region, needed, range(size), turn).results(ops)
    if rest := units % size:
        others = _Body(b, region, needed, range(units - rest, units), None).results(ops)
        for value, form in region.results.items():
            b.layer, pair = _layer(value), (results[value], others[value])
            if isinstance(form, Cut):
                results[value] = b.concat(pair, form.axis + 1)
            else:
                results[value] = b.map(str(form), *pair)
    whole: dict[SSAValue, SSAValue] = {}
    for value, result in results.items():
        b.layer = _layer(value)
        whole[value] = b.reshape(result, nn.spec_of(value).shape).ssa
    return whole


def _is_needed(op: Operation, needed: Demands) -> bool:
    return op.results[0] in needed or (isinstance(op, nn.LastOp) and op.carry in needed)


def _layer(value: SSAValue) -> str:
    return value.owner.layer if isinstance(value.owner, nn.NnOp) else ""


def _with_axis(shape: isa.Shape, axis: int, *sizes: int) -> isa.Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class _Body:
    """The ops for the units of `span`, or with a `turn` for each such span in order."""

    def __init__(
        self, b: Inserter, region: Region, needed: Demands, span: range, turn: Value | None
    ) -> None:
        self.b, self.region, self.needed, self.span, self.turn = b, region, needed, span, turn
        self.units = region.chunks.units
        self.count = self.units // len(span)
        self.made: dict[tuple[SSAValue, Form], Value] = {}

    def results(self, ops: list[Operation]) -> dict[SSAValue, Value]:
        """A cut result has `outer` as an axis of its own, before the cut one."""
        found: dict[SSAValue, Value] = {}
        for op in ops:
            value = op.results[0]
            layer = _layer(value)
            self.b.layer = recomputed(layer) if value in self.region.again else layer
            if isinstance(op, nn.LastOp):
                for form, forms in self.needed.get(op.carry, {}).items():
                    if forms is not None:
                        carry, handed = (self._get(x, form) for x in op.operands)
                        self.made[value, form] = self.b.last(carry, handed)
            else:
                for form, forms in self.needed[value].items():
                    if forms is not None:
                        self.made[value, form] = self._copy(op, form, forms)
            if form := self.region.results.get(value):
                found[value] = self._collected(self._get(value, form), form)
        return found

    def _get(self, value: SSAValue, form: Form) -> Value:
        if (value, form) not in self.made:
            if form is None:
                return self.b.of(value)
            whole = self._get(value, None)
            taken = self._chunk(whole, form) if isinstance(form, Cut) else self._term(whole, form)
            self.made[value, form] = taken
        return self.made[value, form]

    def _copy(self, op: Operation, form: Form, forms: Forms) -> Value:
        b, operands = self.b, list(map(self._get, op.operands, forms))
        if isinstance(op, nn.ScanOp):
            return b.scan(op.record.count, op.record.over)
        if isinstance(op, nn.CarryOp):
            return b.carry(*operands)
        assert isinstance(op, nn.ComputeOp)
        operation, pairs = op.record, zip([op.result, *op.operands], [form, *forms])
        value, cut = next(((x, c) for x, c in pairs if isinstance(c, Cut)), (op.result, None))
        if cut is None or (isinstance(operation, isa.Scatter) and isinstance(form, str)):
            return b.apply(operation, *operands)
        if isinstance(operation, isa.Iota) and operation.axis == cut.axis and cut.outer > 1:
            line = [size if axis == cut.axis else 1 for axis, size in enumerate(operation.shape)]
            part = self._chunk(b.iota(line, cut.axis, operation.dtype), cut)
            return b.broadcast(part, _with_axis(operation.shape, cut.axis, part.shape[cut.axis]))
        unit = nn.spec_of(value).shape[cut.axis] // self.units
        span = range(self.span.start * unit, self.span.stop * unit)
        counts = isinstance(operation, isa.Iota | isa.Gather | isa.Scatter)
        start = self.turn * len(span) if self.turn and counts else None
        return apply_part(b, operation, operands, cut.axis if cut is form else None, span, start)

    def _chunk(self, whole: Value, cut: Cut) -> Value:
        b, shape, (axis, outer) = self.b, whole.shape, cut
        unit = shape[axis] // outer // self.units
        length = unit * len(self.span)
        x = b.reshape(whole, _with_axis(shape, axis, outer, unit * self.units))
        if self.turn is None:
            x = sliced(b, x, axis + 1, range(self.span.start * unit, self.span.stop * unit))
        else:
            x = sliced(b, x, axis + 1, range(self.count * length))
            part = _with_axis(shape, axis, outer * length)
            if math.prod(shape[:axis]) * outer > 1:
                x = b.reshape(
                    x, _with_axis(shape, axis, *[outer] * (outer > 1), self.count, length)
                )
                turns = axis + (outer > 1)
                x = b.transpose(x, [turns, *range(turns), *range(turns + 1, x.rank)])
            x = b.item(b.reshape(x, (self.count, *part)), self.turn)
        return b.reshape(x, _with_axis(shape, axis, outer * length))

    def _term(self, whole: Value, combine: isa.Combine) -> Value:
        """A value that is the same for all chunks enters their sum once, with the first."""
        if combine in ("max", "min") or (combine == "add" and is_zeros(whole.ssa)):
            return whole
        neutral = isa.identity(combine, whole.dtype)
        if self.turn is None:
            return self.b.filled(neutral, whole.spec)
        return self.b.map("select", self.b.map("eq", self.turn, 0), whole, neutral)

    def _collected(self, part: Value, form: Cut | isa.Combine) -> Value:
        b, turn = self.b, self.turn
        if not isinstance(form, Cut):
            if turn is None:
                return part
            if form == "add":
                return b.total(turn, part)
            carry = b.carry(turn, b.filled(isa.identity(form, part.dtype), part.spec))
            return b.last(carry, b.map(form, carry, part))
        shape, (axis, outer) = part.shape, form
        length = shape[axis] // outer
        if turn is None:
            return b.reshape(part, _with_axis(shape, axis, outer, length))
        x = b.stack(turn, part)
        if math.prod(shape[:axis]) * outer > 1:
            x = b.reshape(x, (self.count, *_with_axis(shape, axis, *[outer] * (outer > 1), length)))
            before = axis + (outer > 1)
            x = b.transpose(x, [*range(1, before + 1), 0, *range(before + 1, x.rank)])
        return b.reshape(x, _with_axis(shape, axis, outer, self.count * length))
