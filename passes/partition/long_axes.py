"""Rewrites sums, sorts and convolutions that would need more of a tensor than a PE can hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects import nn
from dialects.nn import Builder, Value
from passes.simplify.rewriter import Rewriter
from wafer_model import isa
from wafer_model.isa.operation import ceil_div
from wafer_model.isa.short_sums import patch_equation
from wafer_model.program.kernel import WORD_BYTES
from wafer_model.target import Target

# An op on whole rows needs room for several, and for what its neighbours keep.
_ROWS_IN_MEMORY, _LEAST_BLOCK = 8, 4


def longest_axis(target: Target) -> int:
    words = (target.sram_bytes - target.runtime_bytes) // WORD_BYTES
    return max(words // _ROWS_IN_MEMORY, _LEAST_BLOCK)


def _is_long(operation: isa.Operation, operands: Sequence[isa.TensorSpec], longest: int) -> bool:
    """A convolution splits its window if that is longer than its result. Each PE then reads nearly
    all of the image, though with long strides a split of the result would share it out."""
    if isinstance(operation, isa.Conv):
        image, taps = operands[0].shape[1:-2], operands[1].shape[:-3]
        sizes = zip(image, operation.infer(*operands).shape[1:], taps, operation.strides)
        return math.prod(n for n, out, tap, stride in sizes if out < tap <= 2 * stride) > longest
    along = isinstance(operation, isa.Cumulative | isa.Argsort)
    return along and operands[0].shape[operation.axis] > longest


def has_long_axes(module: ModuleOp, longest: int) -> bool:
    ops = (op for op in module.ops if isinstance(op, nn.ComputeOp))
    return any(_is_long(op.record, list(map(nn.spec_of, op.operands)), longest) for op in ops)


def _by_patches(b: Builder, conv: isa.Conv, x: Value, w: Value) -> Value:
    settings = ((1, *each, 1, 1) for each in (w.shape[:-3], conv.strides, conv.dilations))
    taps = b.reshape(w, (math.prod(w.shape[:-3]), *w.shape[-3:]))
    product = isa.Contract(patch_equation(x.rank), half=conv.half, run=conv.run)
    return b.apply(product, b.apply(isa.Patches(*settings), x), taps)


@dataclass(frozen=True)
class BlockAxesPass(ModulePass):
    name = "block-axes"
    longest: int = 1024

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        def rule(b: Rewriter, operation: isa.Operation, operands: Sequence[Value]) -> Value | None:
            if not _is_long(operation, [x.spec for x in operands], self.longest):
                return None
            if isinstance(operation, isa.Conv):
                return _by_patches(b, operation, *operands)
            assert isinstance(operation, isa.Cumulative | isa.Argsort)
            (x,), axis = operands, operation.axis
            order = [*(a for a in range(x.rank) if a != axis), axis]
            rows = b.transpose(x, order)
            if isinstance(operation, isa.Argsort):
                rows = self._argsort(b, rows)
            else:
                wide = b.convert(rows, "float32" if x.dtype in isa.FLOATS else x.dtype)
                rows = b.convert(self._cumulative(b, wide, operation.combine), x.dtype)
            return b.transpose(rows, [order.index(a) for a in range(x.rank)])

        Rewriter(op).sweep(rule)

    def _blocks(self, b: Builder, x: Value, filler: float) -> Value:
        *batch, size = x.shape
        length = max(min(math.isqrt(size), self.longest // 2), 2)
        count = ceil_div(size, length)
        filled = b.pad(x, [0] * x.rank, [*[0] * len(batch), count * length - size], value=filler)
        return b.reshape(filled, (*batch, count, length))

    def _cumulative(self, b: Builder, x: Value, combine: isa.Combine) -> Value:
        """Each block on its own, and then with the total of the blocks before it."""
        if x.shape[-1] <= self.longest:
            return b.apply(isa.Cumulative(x.rank - 1, combine), x)
        blocks = self._blocks(b, x, start := isa.identity(combine, x.dtype))
        totals = self._cumulative(b, b.reduce(combine, blocks, [x.rank]), combine)
        others = [0] * (x.rank - 1)
        before = b.reshape(
            b.pad(totals, [*others, 1], [*others, -1], value=start), (*totals.shape, 1)
        )
        function = {"max": "or", "min": "and"}[combine] if x.dtype == "bool" else combine
        within = b.apply(isa.Cumulative(x.rank, combine), blocks)
        return _as_rows(b, b.map(function, before, within), x.shape)

    def _argsort(self, b: Builder, x: Value) -> Value:
        """Sorts each block, and finds each element's place among those of all the others."""
        blocks = self._blocks(
            b, x, math.nan if x.dtype in isa.FLOATS else isa.identity("min", x.dtype)
        )
        order = b.apply(isa.Argsort(x.rank), blocks)
        runs = b.apply(isa.Gather(x.rank), blocks, order)
        places = b.apply(isa.MergeRank(), runs, runs)
        positions = order + b.iota(blocks.shape, x.rank - 1) * blocks.shape[-1]
        empty = b.broadcast(b.scalar(0, "int32"), (*x.shape[:-1], math.prod(blocks.shape[-2:])))
        return _as_rows(
            b, b.apply(isa.Scatter(x.rank - 1, "set"), empty, places, positions), x.shape
        )


def _as_rows(b: Builder, blocks: Value, shape: isa.Shape) -> Value:
    rows = b.reshape(blocks, (*shape[:-1], blocks.spec.size // math.prod(shape[:-1])))
    return b.slice(rows, [0] * len(shape), shape)
