"""Gives each factor of an axis its own axis, in the weights too, so no activation is reshaped.

A view that cuts or joins an axis moves words between PEs. Once heads are an axis of the weights,
reshapes, transposes and repeats only rename axes, and they disappear into the ops that follow.
"""

import itertools
import math
import string
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import Builder, Value, isa, spec_of
from passes.simplify.axes import Axes, rename
from passes.simplify.contractions import contract_loosely
from passes.simplify.factors import Factoring, Factors, sliced_axes

_MOST_AXES = 12


@dataclass(frozen=True)
class FactorAxes(ModulePass):
    """A state changes its shape too, though its elements keep their order."""

    name = "nn-factor-axes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        factor_axes(op)


def factor_axes(
    module: ModuleOp,
    skipped: Container[Operation] = (),
    reshapes_states: bool = True,
    least_block: int = 1,
) -> None:
    """The `skipped` ops run in their own shapes."""
    if any(isinstance(op, nn.ProblemOp) for op in module.ops):
        return
    rebuilt = _Rebuilder(Factors((op for op in module.ops if op not in skipped), least_block))
    for op in module.ops:
        of_state = isinstance(op, nn.StateOp | nn.UpdateOp)
        rebuilt.add(op, as_it_is=op in skipped or (of_state and not reshapes_states))
    module.body.detach_block(0)
    rebuilt.b.module.body.move_blocks(module.body)


def _flat(factoring: Iterable[Sequence[int]]) -> tuple[int, ...]:
    return tuple(itertools.chain(*factoring))


def _spans(factoring: Factoring) -> list[range]:
    """For each axis, the numbers of its factors."""
    bounds = itertools.accumulate(map(len, factoring), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


class _Factored(NamedTuple):
    """A tensor with these factors. Each is an axis of `value`, or None if it only repeats."""

    value: Value
    sizes: tuple[int, ...]
    axes: Axes

    def arranged(self, order: Sequence[int | None]) -> Value:
        """With an axis for each of these factors. None, or a repeat, has size 1."""
        axes = tuple(None if factor is None else self.axes[factor] for factor in order)
        return rename(self.value.builder, self.value, axes)

    def dense(self, order: Sequence[int | None]) -> Value:
        shape = [1 if factor is None else self.sizes[factor] for factor in order]
        return self.value.builder.broadcast(
            self.arranged(order) if self.value.rank else self.value, shape
        )

    @property
    def order(self) -> list[int | None]:
        """The factor on each axis of the value."""
        return [self.axes.index(a) if a in self.axes else None for a in range(self.value.rank)]

    def stretched(self, factors: Iterable[int]) -> "_Factored":
        """With these factors as axes of the value."""
        wanted = {*factors, *self.order} - {None}
        if wanted <= set(self.order):
            return self
        order = [factor for factor in range(len(self.sizes)) if factor in wanted]
        return _in_order(self.dense(order), self.sizes, order)


def _in_order(value: Value, sizes: Sequence[int], order: Sequence[int | None]) -> _Factored:
    axes = (order.index(factor) if factor in order else None for factor in range(len(sizes)))
    return _Factored(value, tuple(sizes), tuple(axes))


def _as_it_lies(value: Value) -> _Factored:
    long = [axis for axis, size in enumerate(value.shape) if size != 1]
    return _Factored(value, tuple(value.shape[axis] for axis in long), tuple(long))


def _common_order(operands: Sequence[_Factored]) -> list[int | None]:
    """That of an operand with all the factors, if there is one. Constants can follow for free."""
    present = {factor for x in operands for factor in x.order if factor is not None}
    whole = [x for x in operands if present <= set(x.order)]
    if not whole:
        return [*sorted(present)]
    return max(whole, key=lambda x: (x.value.weight is None, -x.value.rank)).order


class _Rebuilder:
    def __init__(self, factors: Factors) -> None:
        self.b, self._factors = Builder(), factors
        self._known: dict[SSAValue, _Factored] = {}
        self._states: dict[SSAValue, Value] = {}

    def add(self, op: Operation, as_it_is: bool) -> None:
        b = self.b
        b.layer = op.layer if isinstance(op, nn.NnOp) else ""
        if as_it_is:
            self._copy(op)
        elif isinstance(op, nn.ComputeOp):
            self._known[op.result] = self._compute(op) or _as_it_lies(
                b.apply(op.record, *map(self._whole, op.operands))
            )
        elif isinstance(op, nn.StateOp):
            weight = _reshaped(op.weight, self._state_shape(op.result))
            self._states[op.result] = b.state(op.record.name, weight)
            self._known[op.result] = _as_it_lies(self._states[op.result])
        elif isinstance(op, nn.UpdateOp):
            state = self._states[op.state]
            b.update(state, self._shaped(op.value, state.shape))
        elif isinstance(op, nn.CarryOp):
            first = self._shaped(op.first, self._state_shape(op.result))
            self._states[op.result] = b.carry(self._whole(op.turn), first)
            self._known[op.result] = _as_it_lies(self._states[op.result])
        elif isinstance(op, nn.LastOp):
            carry = self._states[op.carry]
            self._known[op.result] = _as_it_lies(b.last(carry, self._shaped(op.value, carry.shape)))
        else:
            self._copy(op)

    def _copy(self, op: Operation) -> None:
        twin = op.clone({x: self._whole(x).ssa for x in op.operands})
        self.b.module.body.block.add_op(twin)
        for old, new in zip(op.results, twin.results):
            self._known[old] = _as_it_lies(Value(self.b, new, spec_of(new)))

    def _state_shape(self, state: SSAValue) -> isa.Shape:
        """A first axis of size 1 stays, since a lookup may need it."""
        return (1,) * (spec_of(state).shape[:1] == (1,)) + _flat(self._factors.of(state))

    def _shaped(self, old: SSAValue, shape: Sequence[int]) -> Value:
        x = self._known[old]
        if not x.value.rank:
            return self.b.broadcast(x.value, shape)
        if x.axes == _as_it_lies(x.value).axes:
            return self.b.reshape(x.value, shape)
        return self.b.reshape(x.dense(range(len(x.sizes))), shape)

    def _whole(self, old: SSAValue) -> Value:
        return self._shaped(old, spec_of(old).shape)

    def _get(self, old: SSAValue, sizes: tuple[int, ...]) -> _Factored:
        x = self._known[old]
        if x.sizes == sizes:
            return x
        if x.value.spec.size == 1:
            return _Factored(x.value, sizes, (None,) * len(sizes))
        return _as_it_lies(self._shaped(old, sizes))

    def _operand(self, old: SSAValue, factoring: Factoring) -> _Factored:
        """Stretched to a tensor with these factors."""
        shape = spec_of(old).shape or (1,) * len(factoring)
        x = self._get(old, _flat(sizes for sizes, n in zip(factoring, shape) if n != 1))
        own = iter(x.axes)
        axes = (None if n == 1 else next(own) for sizes, n in zip(factoring, shape) for _ in sizes)
        return _Factored(x.value, _flat(factoring), tuple(axes))

    def _compute(self, op: nn.ComputeOp) -> _Factored | None:
        """None for an op that has to run in its own shapes."""
        operation, operands = op.record, list(op.operands)
        out = self._factors.of(op.result)
        ranks = (len(_flat(self._factors.of(x))) for x in (*operands, op.result))
        if max(ranks) > _MOST_AXES or any(not spec_of(x).size for x in (*operands, op.result)):
            return None
        match operation:
            case isa.Reshape():
                return self._get(operands[0], _flat(out))
            case isa.Broadcast():
                return self._operand(operands[0], out)
            case isa.Transpose(perm):
                before = tuple(out[perm.index(axis)] for axis in range(len(perm)))
                x, spans = self._get(operands[0], _flat(before)), _spans(before)
                axes = tuple(x.axes[factor] for axis in perm for factor in spans[axis])
                return _Factored(x.value, _flat(out), axes)
            case isa.Elementwise():
                return self._elementwise(operation, [self._operand(x, out) for x in operands])
            case isa.Reduce() | isa.Reverse():
                return self._along(operation, operands[0])
            case isa.Contract():
                return self._contract(operation, operands)
            case isa.Slice():
                return self._slice(operation, operands[0])
            case isa.Concat(axis):
                return self._concat(axis, operands, op.result)
            case isa.Gather(batch=0) | isa.Scatter(batch=0):
                return self._lookup(operation, operands)
            case isa.Gather() | isa.Scatter():
                return self._batched_lookup(operation, operands)
        return None

    def _elementwise(self, operation: isa.Operation, operands: list[_Factored]) -> _Factored:
        order = _common_order(operands)
        values = [x.arranged(order) if x.value.rank else x.value for x in operands]
        return _in_order(self.b.apply(operation, *values), operands[0].sizes, order)

    def _along(self, operation: isa.Reduce | isa.Reverse, old: SSAValue) -> _Factored:
        factoring = self._factors.of(old)
        named = [factor for axis in operation.axes for factor in _spans(factoring)[axis]]
        x = self._get(old, _flat(factoring)).stretched(named)
        axes = tuple(axis for axis, factor in enumerate(x.order) if factor in named)
        value = self.b.apply(replace(operation, axes=axes), x.value)
        gone = named if isinstance(operation, isa.Reduce) else ()
        kept = [factor for factor in range(len(x.sizes)) if factor not in gone]
        return _Factored(value, tuple(x.sizes[f] for f in kept), tuple(x.axes[f] for f in kept))

    def _contract(self, operation: isa.Contract, operands: list[SSAValue]) -> _Factored | None:
        if operation.half:
            return None
        *terms, out = operation.terms
        sizes = dict(zip("".join(terms), itertools.chain(*map(self._factors.of, operands))))
        unused = iter(string.ascii_letters)
        letters = {old: [next(unused) for _ in factors] for old, factors in sizes.items()}
        made = [letter for old in out for letter in letters[old]]
        values, new_terms = [], []
        for term, old in zip(terms, operands):
            own = [letter for name in term for letter in letters[name]]
            x = self._get(old, _flat(sizes[name] for name in term))
            x = x.stretched(factor for factor, letter in enumerate(own) if letter not in made)
            order = [factor for factor in x.order if factor is not None]
            values.append(x.arranged(order))
            new_terms.append("".join(own[factor] for factor in order))
        present = [n for n, letter in enumerate(made) if letter in "".join(new_terms)]
        product = contract_loosely(self.b, values, new_terms, "".join(made[n] for n in present))
        return _in_order(product, _flat(sizes[name] for name in out), present)

    def _in_blocks(self, whole: SSAValue, axis: int) -> tuple[Factoring, int]:
        """Factors in which the axis begins with a count of blocks, and the size of a block."""
        factoring, block = self._factors.of(whole), self._factors.block(whole, axis)
        inner = factoring[axis]
        while math.prod(inner) > block:
            inner = inner[1:]
        inner = inner if math.prod(inner) == block else (block,)
        own = (spec_of(whole).shape[axis] // block, *inner)
        return (*factoring[:axis], own, *factoring[axis + 1 :]), block

    def _slice(self, cut: isa.Slice, old: SSAValue) -> _Factored | None:
        if len(axes := sliced_axes(cut, spec_of(old).shape)) != 1:
            return None
        (axis,) = axes
        if not self._factors.block(old, axis):
            return None
        factoring, block = self._in_blocks(old, axis)
        outer = _spans(factoring)[axis][0]
        x = self._get(old, _flat(factoring)).stretched([outer])
        if (along := x.axes[outer]) is None or x.sizes[outer] == 1:
            return None
        starts, limits, strides = [0] * x.value.rank, list(x.value.shape), [1] * x.value.rank
        starts[along], limits[along] = cut.starts[axis] // block, cut.limits[axis] // block
        strides[along] = cut.strides[axis]
        value = self.b.slice(x.value, starts, limits, strides)
        kept = [(value.shape[along] if a == along else n, a) for n, a in zip(x.sizes, x.axes)]
        kept = [(n, a) for n, a in kept if n > 1]
        return _Factored(value, tuple(n for n, _ in kept), tuple(a for _, a in kept))

    def _concat(self, axis: int, operands: list[SSAValue], result: SSAValue) -> _Factored | None:
        if len(operands) == 1 or not self._factors.block(result, axis):
            return None
        factoring, block = self._in_blocks(result, axis)
        sizes, outer, parts = _flat(factoring), _spans(factoring)[axis][0], []
        for old in operands:
            count = spec_of(old).shape[axis] // block
            own = (*sizes[:outer], count, *sizes[outer + 1 :])
            x = self._get(old, tuple(n for n in own if n > 1))
            axes = x.axes if count > 1 else (*x.axes[:outer], None, *x.axes[outer:])
            parts.append(_Factored(x.value, own, axes))
        if len(set(operands)) == 1 and parts[0].sizes[outer] == 1:
            return parts[0]._replace(sizes=sizes)
        order = range(len(sizes))
        return _as_it_lies(self.b.concat([x.dense(order) for x in parts], outer))

    def _lookup(self, operation: isa.Operation, operands: list[SSAValue]) -> _Factored:
        """A state's rows stay as they lie, so that the write can be made in place."""
        table, indices = operands[:2]
        rows = self._states.get(table) or self._shaped(
            table, (spec_of(table).shape[0], *_flat(self._factors.of(table)[1:]))
        )
        index = self._shaped(indices, _flat(self._factors.of(indices)))
        updates = [self._shaped(x, index.shape + rows.shape[1:]) for x in operands[2:]]
        return _as_it_lies(self.b.apply(operation, rows, index, *updates))

    def _batched_lookup(
        self, lookup: isa.Gather | isa.Scatter, operands: list[SSAValue]
    ) -> _Factored:
        """Only the batch is factored, as when a loss picks each token's logit."""
        batch = _flat(self._factors.of(operands[0])[: lookup.batch])
        values = (self._shaped(x, batch + spec_of(x).shape[lookup.batch :]) for x in operands)
        return _as_it_lies(self.b.apply(replace(lookup, batch=len(batch)), *values))


def _reshaped(weight: nn.Weight, shape: isa.Shape) -> nn.Weight:
    array = weight.array
    values = None if array is None else np.reshape(array, shape)
    return nn.Weight(isa.TensorSpec(shape, weight.spec.dtype), values, opaque=weight.opaque)
