"""Builds nn modules with NumPy's conventions, folding what is known at compile time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from dialects.diagnostics import Problem, ShapeError, limits
from dialects.nn import ops
from dialects.nn.types import spec_of
from dialects.nn.weights import Weight, folded
from wafer_model import isa
from wafer_model.isa import DTYPES, Shape, TensorSpec

# A fold that outgrows its operands, and this, would store what the PEs can compute.
MOST_FOLDED_ELEMENTS = 1024


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor under construction. `==` is identity; compare elements with `map("eq", ...)`."""

    builder: "Builder"
    ssa: SSAValue
    spec: TensorSpec

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    @property
    def rank(self) -> int:
        return self.spec.rank

    @property
    def weight(self) -> Weight | None:
        """Set for every constant, even one without values. Passes go by this."""
        owner = self.ssa.owner
        return owner.weight if isinstance(owner, ops.ConstantOp) else None

    @property
    def constant(self) -> np.ndarray | None:
        """The elements, if they are known at compile time."""
        return self.weight.array if self.weight else None

    @property
    def producer(self) -> tuple[isa.Operation | None, list["Value"]]:
        """The operation that computes this value, and its operands."""
        owner = self.ssa.owner
        if not isinstance(owner, ops.ComputeOp):
            return None, []
        return owner.record, [Value(self.builder, ssa, spec_of(ssa)) for ssa in owner.operands]

    def __add__(self, other: "Operand") -> "Value":
        return self.builder.map("add", self, other)

    def __radd__(self, other: float) -> "Value":
        return self.builder.map("add", other, self)

    def __sub__(self, other: "Operand") -> "Value":
        return self.builder.map("sub", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.builder.map("sub", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self.builder.map("mul", self, other)

    def __rmul__(self, other: float) -> "Value":
        return self.builder.map("mul", other, self)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.builder.map("div", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.builder.map("div", other, self)

    def __neg__(self) -> "Value":
        return self.builder.map("neg", self)


Operand = Value | float


class Builder:
    """Appends ops to `module`. No choice here depends on a float's value, for floats are data."""

    def __init__(self, module: ModuleOp | None = None) -> None:
        self.module = module or ModuleOp([])
        self.layer = ""
        self._previous: Any = None

    @contextmanager
    def in_layer(self, name: str) -> Iterator[None]:
        outer, self.layer = self.layer, name
        try:
            yield
        finally:
            self.layer = outer

    @contextmanager
    def after(self, op: Any) -> Iterator[None]:
        """Adds ops there instead of at the end. Their order decides how long each value lives."""
        outer, self._previous = self._previous, op
        try:
            yield
        finally:
            self._previous = outer

    def of(self, ssa: SSAValue) -> Value:
        return Value(self, ssa, spec_of(ssa))

    def _add(self, op: ops.NnOp[Any]) -> list[Value]:
        if self._previous is None:
            self.module.body.block.add_op(op)
        else:
            self.module.body.block.insert_op_after(op, self._previous)
            self._previous = op
        return list(map(self.of, op.results))

    def _data(self, kind: type[ops.DataOp], array: Any, name: str) -> Value:
        """A TensorSpec in place of the array gives a weight without values."""
        if isinstance(array, Weight):
            weight = array
        elif isinstance(array, TensorSpec):
            weight = Weight(array, None)
        else:
            weight = Weight(isa.spec_of_array(array := np.asarray(array)), array)
        if weight.spec.dtype not in DTYPES:
            raise ShapeError(f"PEs hold no {weight.spec.dtype} values")
        return self._add(kind(ops.Named(name), (), [weight.spec], self.layer, weight))[0]

    def input(self, name: str, spec: TensorSpec, declared: str | None = None) -> Value:
        return self._add(ops.InputOp(ops.Boundary(name, declared), (), [spec]))[0]

    def output(self, name: str, value: Value, declared: str | None = None) -> None:
        self._add(ops.OutputOp(ops.Boundary(name, declared), [value.ssa]))

    def constant(self, array: Any, name: str = "") -> Value:
        return self._data(ops.ConstantOp, array, name)

    def scalar(self, number: float, dtype: str) -> Value:
        return self.constant(np.array(number).astype(DTYPES[dtype]))

    def state(self, name: str, initial: Any) -> Value:
        return self._data(ops.StateOp, initial, name)

    def update(self, state: Value, value: Value) -> None:
        self._add(ops.UpdateOp(ops.Named(), [state.ssa, value.ssa]))

    def scan(self, count: int, over: Any = None) -> Value:
        """Begins a loop, and gives its turn. What depends on that, or on a carry, is in it."""
        return self._add(ops.ScanOp(ops.Scan(count, over), (), [ops.TURN], self.layer))[0]

    def carry(self, turn: Value, first: Value) -> Value:
        """Each carry needs one `last`."""
        return self._add(ops.CarryOp(ops.Named(), [turn.ssa, first.ssa], [first.spec], self.layer))[
            0
        ]

    def last(self, carry: Value, value: Value) -> Value:
        """Hands a value to the next turn. After the loop, the result is the last such value."""
        return self._add(ops.LastOp(ops.Named(), [carry.ssa, value.ssa], [value.spec], self.layer))[
            0
        ]

    def item(self, stack: Value, index: Value) -> Value:
        """stack[index], for an int32 scalar."""
        return self.apply(isa.Gather(0), stack, index)

    def _zeros(self, shape: Sequence[int], dtype: str) -> Value:
        return self.broadcast(self.scalar(0, dtype), shape)

    def stack(self, turn: Value, value: Value, index: Value | None = None) -> Value:
        """After the loop: each turn's value, along a new first axis, at `index` or the turn."""
        scan = turn.ssa.owner
        assert isinstance(scan, ops.ScanOp)
        carry = self.carry(turn, self._zeros((scan.record.count, *value.shape), value.dtype))
        return self.last(carry, self.apply(isa.Scatter(0, "set"), carry, index or turn, value))

    def total(self, turn: Value, value: Value) -> Value:
        """After the loop: the sum of each turn's value."""
        carry = self.carry(turn, self._zeros(value.shape, value.dtype))
        return self.last(carry, carry + value)

    def host(
        self, call: ops.HostCall, operands: Sequence[Value], results: Sequence[TensorSpec]
    ) -> list[Value]:
        return self._add(ops.HostOp(call, [x.ssa for x in operands], results, self.layer))

    def problem(self, problem: Problem) -> None:
        self.module.body.block.add_op(ops.ProblemOp(problem))

    def apply(self, operation: isa.Operation, *operands: Value) -> Value:
        """Adds one operation, or its result where constants or emptiness decide it."""
        if known := self.fold(operation, *operands):
            return known
        return self._add(ops.compute_op(operation, [x.ssa for x in operands], self.layer))[0]

    def fold(self, operation: isa.Operation, *operands: Value) -> Value | None:
        """An operation's result, if no PE has to compute it."""
        result = operation.infer(*(x.spec for x in operands))
        if result.size == 0:
            return self.constant(np.zeros(result.shape, DTYPES[result.dtype]))
        if any(x.spec.size == 0 for x in operands):
            return self._apply_to_empty(operation, operands, result)
        if operands and result == operands[0].spec and _keeps_operand(operation, operands):
            return operands[0]
        weights = [x.weight for x in operands if x.weight]
        room = max(MOST_FOLDED_ELEMENTS, sum(weight.spec.size for weight in weights))
        if isinstance(operation, isa.Pad):
            room += limits.MOST_TABLE_ELEMENTS
        if len(weights) == len(operands) and result.size <= room:
            return self.constant(folded(operation, weights, result), _weight_name(operands))
        return None

    def _apply_to_empty(
        self, operation: isa.Operation, operands: Sequence[Value], result: TensorSpec
    ) -> Value:
        if isinstance(operation, isa.Concat):
            return self.apply(operation, *(x for x in operands if x.spec.size))
        if isinstance(operation, isa.Scatter):
            return operands[0]
        zeros = [np.zeros(x.shape, DTYPES[x.dtype]) for x in operands]
        return self.constant(isa.evaluate(operation, zeros, result))

    def map(self, function: str, *operands: Operand) -> Value:
        """An elementwise function, broadcasting as NumPy does; numbers take the tensors' type."""
        typed = operands[1:] if function == "select" else operands
        dtype = next((x.dtype for x in typed if isinstance(x, Value)), "float32")
        values = [x if isinstance(x, Value) else self.scalar(x, dtype) for x in operands]
        rank = max(x.rank for x in values)
        return self.apply(isa.Map(function), *(self._with_rank(x, rank) for x in values))

    def _with_rank(self, x: Value, rank: int) -> Value:
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape) if x.rank else x

    def convert(self, x: Value, dtype: str) -> Value:
        return self.apply(isa.Convert(dtype), x)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.apply(isa.Reshape(_ints(shape)), x)

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        return self.apply(isa.Transpose(_ints(perm)), x)

    def broadcast(self, x: Value, shape: Sequence[int]) -> Value:
        return self.apply(isa.Broadcast(_ints(shape)), self._with_rank(x, len(shape)))

    def slice(
        self,
        x: Value,
        starts: Sequence[int],
        limits: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> Value:
        return self.apply(
            isa.Slice(_ints(starts), _ints(limits), _ints(strides or [1] * x.rank)), x
        )

    def pad(
        self,
        x: Value,
        low: Sequence[int],
        high: Sequence[int],
        interior: Sequence[int] | None = None,
        value: float = 0.0,
    ) -> Value:
        """Negative `low` and `high` amounts crop."""
        before, after = (_ints([max(amount, 0) for amount in side]) for side in (low, high))
        x = self.apply(isa.Pad(before, after, _ints(interior or [0] * x.rank), float(value)), x)
        limits = [size + min(amount, 0) for size, amount in zip(x.shape, high)]
        return self.slice(x, [max(-amount, 0) for amount in low], limits)

    def reduce(
        self, combine: isa.Combine, x: Value, axes: Sequence[int], keepdims: bool = False
    ) -> Value:
        reduced = self.apply(isa.Reduce(combine, _ints(sorted(axes))), x)
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        return reduced if keepdims else self.reshape(reduced, kept)

    def iota(self, shape: Sequence[int], axis: int, dtype: str = "int32") -> Value:
        return self.apply(isa.Iota(_ints(shape), axis, dtype))

    def concat(self, operands: Sequence[Value], axis: int) -> Value:
        return self.apply(isa.Concat(axis), *operands)

    def contract(self, equation: str, x: Value, y: Value) -> Value:
        return self.apply(isa.Contract(equation), x, y)


def _ints(numbers: Sequence[int]) -> Shape:
    return tuple(map(int, numbers))


def _keeps_operand(operation: isa.Operation, operands: Sequence[Value]) -> bool:
    """Whether an operation whose result has its first operand's type returns just that."""
    if isinstance(operation, isa.Transpose):
        return list(operation.perm) == sorted(operation.perm)
    if isinstance(operation, isa.Reverse):
        return all(operands[0].shape[axis] == 1 for axis in operation.axes)
    kinds = (isa.View, isa.Broadcast, isa.Convert, isa.Bitcast, isa.Reduce, isa.Concat)
    return isinstance(operation, kinds)


def _weight_name(operands: Sequence[Value]) -> str:
    """A folded weight keeps the name of its largest part."""
    largest = max(operands, key=lambda x: x.spec.size, default=None)
    owner = largest.ssa.owner if largest else None
    return owner.record.name if isinstance(owner, ops.ConstantOp) else ""
