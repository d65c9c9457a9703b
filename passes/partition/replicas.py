"""Replicas: copies of the model that each take a share of the batch.

The batch is followed from the inputs through each op's rule. Where an op reduces over it, be that
a gradient, a batch norm or a mean, the replicas combine their partial results, so every op keeps
its meaning. Where it cannot be followed, each replica gathers the whole tensor.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.transforms.dead_code_elimination import region_dce

from dialects import nn
from dialects.diagnostics import Error
from dialects.nn import Value
from passes.analysis.graph import COPY
from passes.partition.cutting import (
    Cut,
    OpCuts,
    apply_part,
    sliced,
    split_by_operand,
    split_by_result,
)
from wafer_model import isa


def batch_of(module: ModuleOp) -> int:
    """A step on an empty input counts as one sample, as does a step on scalars."""
    shapes = (nn.spec_of(op.result).shape for op in module.ops if isinstance(op, nn.InputOp))
    return next((shape[0] for shape in shapes if shape), 1) or 1


@dataclass(frozen=True)
class ReplicatePass(ModulePass):
    """`batch` is the first dimension of the inputs to share; 0 takes that of the first input."""

    name = "replicate"
    count: int = 2
    batch: int = 0

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        batch = self.batch or batch_of(op)
        if batch % self.count:
            raise Error(
                f"replicas: {self.count} replicas cannot share a batch of {batch}. "
                "Use a count that divides the batch."
            )
        built = _Replicas(op, self.count, batch).module
        region_dce(built.body)
        op.body.erase_block(0, safe_erase=False)
        built.body.move_blocks(op.body)


def _axes(split: OpCuts | None) -> list[int | None] | None:
    """The result's axis and then each operand's, if every share is one stretch of its axis."""
    cuts = [split.result, *split.operands] if split else []
    if not cuts or any(cut and cut.outer > 1 for cut in cuts):
        return None
    return [cut and cut.axis for cut in cuts]


class _Replicas(nn.Builder):
    def __init__(self, module: ModuleOp, count: int, batch: int) -> None:
        super().__init__()
        self.count, self.batch, self.replica = count, batch, 0
        # The axis along which replicas share a value, and for each value and axis their parts.
        self.shared: dict[SSAValue, int] = {}
        self.parts: dict[tuple[SSAValue, int | None, int], Value] = {}
        self.fed: set[SSAValue] = set()
        for op in module.ops:
            if isinstance(op, nn.HostOp):
                raise Error(f"replicas: {op.layer!r} runs on the host. Compile with one replica.")
            if isinstance(op, nn.NnOp):
                self.layer = op.layer
                self._visit(op)
            else:
                self.module.body.block.add_op(op.clone())

    def _add(self, op: nn.NnOp[Any]) -> list[Value]:
        op.replica = self.replica
        return super()._add(op)

    def _each(self) -> Iterator[int]:
        """Makes each replica in turn the one that new ops belong to."""
        for replica in range(self.count):
            self.replica = replica
            yield replica

    def _span(self, size: int) -> range:
        share = size // self.count
        return range(self.replica * share, (self.replica + 1) * share)

    def _part(self, value: SSAValue, axis: int | None) -> Value:
        """The present replica's share of a value along an axis, or with None all of it."""
        key = (value, axis, self.replica)
        if key not in self.parts:
            if axis is None:
                axis = self.shared[value]
                found = self.concat([self.parts[value, axis, r] for r in range(self.count)], axis)
            else:
                found = self._made_alone(value, axis)
            self.parts[key] = found
        return self.parts[key]

    def _made_alone(self, value: SSAValue, axis: int) -> Value:
        """Such as a dropout mask: each replica computes only its share."""
        op, span = value.owner, self._span(nn.spec_of(value).shape[axis])
        if isinstance(op, nn.ComputeOp) and value not in self.fed:
            axes = _axes(split_by_result(op, Cut(axis), self.count))
            if axes:
                operands = list(map(self._part, op.operands, axes[1:]))
                return apply_part(self, op.record, operands, axis, span)
        return sliced(self, self._part(value, None), axis, span)

    def _visit(self, op: nn.NnOp[Any]) -> None:
        if isinstance(op, nn.InputOp) or self.fed.intersection(op.operands):
            self.fed.update(op.results)
        if isinstance(op, nn.InputOp):
            whole = self.input(op.record.name, nn.spec_of(op.result), op.record.declared)
            self.parts |= {(op.result, None, r): whole for r in range(self.count)}
            if whole.shape[:1] == (self.batch,):
                self.shared[op.result] = 0
                for r in self._each():
                    self.parts[op.result, 0, r] = sliced(self, whole, 0, self._span(self.batch))
        elif isinstance(op, nn.OutputOp):
            self.replica = 0
            self.output(op.record.name, self._part(op.operands[0], None), op.record.declared)
        elif isinstance(op, nn.UpdateOp):
            for _ in self._each():
                self.update(*(self._part(operand, None) for operand in op.operands))
        elif isinstance(op, nn.DataOp):
            for r in self._each():
                (self.parts[op.result, None, r],) = self._add(op.clone())
        elif isinstance(op, nn.ComputeOp) and not self._share(op):
            for r in self._each():
                operands = (self._part(operand, None) for operand in op.operands)
                self.parts[op.result, None, r] = self.apply(op.record, *operands)

    def _share(self, op: nn.ComputeOp) -> bool:
        """Cuts an op along the batch, if its operands lead to one loop that can be cut."""
        operation, result = op.record, nn.spec_of(op.result)
        specs, given = list(map(nn.spec_of, op.operands)), list(map(self.shared.get, op.operands))
        found = {
            split_by_operand(op, number, Cut(axis), self.count)
            for number, axis in enumerate(given)
            if axis is not None
        }
        if len(found) != 1 or not (split := found.pop()) or not (cut_axes := _axes(split)):
            return False
        axis, *axes = cut_axes
        if isinstance(operation, isa.Scatter) and axis is None:
            return operation == isa.Scatter(0, "add") and axes[1] == 0 and self._share_scatter(op)
        size = next(x.shape[a] for x, a in zip([result, *specs], [axis, *axes]) if a is not None)
        parts = [
            apply_part(
                self, operation, list(map(self._part, op.operands, axes)), axis, self._span(size)
            )
            for _ in self._each()
        ]
        if axis is None:
            parts = self._combined(parts, split.combine)
        else:
            self.shared[op.result] = axis
        self.parts |= {(op.result, axis, r): part for r, part in enumerate(parts)}
        return True

    def _share_scatter(self, op: nn.ComputeOp) -> bool:
        """An embedding's gradient: the first replica adds to the table, and the others to zeros."""
        table, *batched = op.operands
        spec, parts = nn.spec_of(table), []
        for r in self._each():
            start = (
                self.broadcast(self.scalar(0, spec.dtype), spec.shape)
                if r
                else self._part(table, None)
            )
            parts.append(self.apply(op.record, start, *(self._part(x, 0) for x in batched)))
        self.parts |= {(op.result, None, r): x for r, x in enumerate(self._combined(parts, "add"))}
        return True

    def _combined(self, parts: list[Value], combine: str) -> list[Value]:
        """Up a tree to replica 0 and back down, so that every replica gets the very same bits."""
        strides = [2**level for level in range((self.count - 1).bit_length())]
        pairs = [(r, r + s) for s in strides for r in range(0, self.count - s, 2 * s)]
        for self.replica, other in pairs:
            parts[self.replica] = self.map(combine, parts[self.replica], parts[other])
        for other, self.replica in reversed(pairs):
            parts[self.replica] = self.apply(COPY, parts[other])
        return parts
