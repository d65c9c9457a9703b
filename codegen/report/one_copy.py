"""The arithmetic of a model before replicas or wafers share its batch.

Each replica has constants of its own, so the programs do not show all that replicas repeat.
"""

import math

from xdsl.dialects.builtin import ModuleOp

from codegen.report.arithmetic import Total, computes, without_start_up
from dialects import nn
from dialects.nn.loops import Loops
from wafer_model import isa
from wafer_model.target import Target


def one_copy(model: ModuleOp, target: Target) -> Total:
    ideal, products, others = without_start_up(target), 0, 0
    loops = Loops(model.ops)
    for op in (op for op in model.ops if isinstance(op, nn.ComputeOp)):
        shapes, result = [nn.spec_of(x).shape for x in op.operands], nn.spec_of(op.result).shape
        if isinstance(operation := op.record, isa.Product):
            products += loops.times(op) * math.prod(operation.dimensions(shapes, result))
        elif computes(operation):
            others += loops.times(op) * int(operation.cycles(ideal, shapes, result))
    return Total(products, others)
