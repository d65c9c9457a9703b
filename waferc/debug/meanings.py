"""What the IR computes at each level, and the rounding that mixed precision is meant to add."""

import functools
from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from codegen.emit import emit_phase
from dialects.pe import read_kernels
from passes.analysis.graph import read_graph
from passes.manager.legality import LOWERED, check_legal, flow_order, level_of
from passes.partition.precision import MixedPrecisionPass
from wafer_model import isa
from wafer_model.isa.halves import decode, encode
from wafer_model.isa.operation import COMBINERS, Tile
from wafer_model.program.instructions import Compute
from wafer_model.program.layout import box_at, box_shape
from waferc.debug.arithmetic import Arithmetic, Executable, Work
from waferc.debug.execution import run_module
from waferc.debug.programs import Programs


def executable(module: ModuleOp, stage_name: str) -> Executable:
    """The module as it stands now. Raises an Error if it is illegal after that stage."""
    loaded = check_legal(module, stage_name, emit_phase)
    if level_of(module, stage_name) < LOWERED:
        return functools.partial(run_module, module.clone())
    kernels, weights = read_kernels(module)
    resident = {
        (k, buffer.name): weights[buffer.source].values()
        for k, kernel in enumerate(kernels)
        for buffer in kernel.buffers
        if buffer.resident
    }
    if loaded:
        return Programs.of(loaded, resident)
    return Programs(kernels, *flow_order(kernels), resident)


def _rounded(x: np.ndarray, half: isa.Half | None) -> np.ndarray:
    with np.errstate(over="ignore"):
        return decode(encode(x, half), half) if half and x.dtype == np.float32 else x


class HalfProducts(Arithmetic):
    """What `mixed-precision` has to give: products round their operands."""

    def __init__(self, step: MixedPrecisionPass) -> None:
        self._step = step

    def compute(self, work: Work, operands: Sequence[np.ndarray]) -> np.ndarray:
        if isinstance(work.operation, isa.Product) and operands[0].dtype == np.float32:
            with np.errstate(over="ignore"):
                operands = [encode(x, self._step.half) for x in operands]
            work = work._replace(operation=self._step.halved(work.operation))
        return super().compute(work, operands)


class HalfFlows(Arithmetic):
    """What `lower` has to give in mixed precision: activations round between groups."""

    def __init__(self) -> None:
        self._halves: dict[Operation, list[isa.Half | None]] = {}

    def compute(self, work: Work, operands: Sequence[np.ndarray]) -> np.ndarray:
        if work.op is None or work.op.parent is None:
            return super().compute(work, operands)
        if not self._halves and isinstance(module := work.op.get_toplevel_object(), ModuleOp):
            self._halves = {
                node.op: [edge.root.narrowed_for(node) for edge in node.edges]
                for node in read_graph(module)
            }
        if halves := self._halves.get(work.op):
            operands = list(map(_rounded, operands, halves))
        return super().compute(work, operands)


class InXla(Arithmetic):
    """Each op alone, as the fast engine computes it."""

    def compute(self, work: Work, operands: Sequence[np.ndarray]) -> np.ndarray:
        from wafer_model.isa.xla import lower

        assert work.operation is not None
        return np.asarray(lower(work.operation, *operands))


class InTiles(Arithmetic):
    """Each instruction alone, a tile at a time, which shows an op whose rule is wrong."""

    def compute(self, work: Work, operands: Sequence[np.ndarray]) -> np.ndarray:
        kernel = work.kernel
        if not (kernel and isinstance(step := kernel.program[work.instruction], Compute)):
            return super().compute(work, operands)
        output, *inputs = buffers = [kernel.by_name[x] for x in (step.output, *step.inputs)]
        rule = step.operation.rule([b.spec for b in inputs], output.spec)
        result, seen = np.zeros(output.shape, isa.DTYPES[output.dtype]), set()
        for turn, y, x in np.ndindex(max(b.turns for b in buffers) or 1, *kernel.grid):
            box, *boxes = (box_at(b.shape, b.layout, x, y, turn) for b in buffers)
            if (share := repr((box, boxes))) in seen or 0 in box_shape(box):
                continue
            origins = (tuple(span.start for span in b) for b in (box, boxes[0] if boxes else box))
            tiles = [operand[(*part, ...)] for operand, part in zip(operands, boxes)]
            again = repr(box) in seen
            if again and rule.ordered:
                tiles[0], again = result[(*box, ...)], False
            tile = isa.evaluate(step.operation, tiles, output.spec, Tile(box_shape(box), *origins))
            result[box] = COMBINERS[rule.combine](result[box], tile) if again else tile
            seen |= {share, repr(box)}
        return result
