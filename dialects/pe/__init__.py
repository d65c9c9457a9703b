"""The pe dialect: one program for each kernel, run by all its PEs."""

from xdsl.ir import Dialect

from dialects.pe.buffers import BufferOp, TilesType, WindowOp
from dialects.pe.instructions import INSTRUCTION_OPS, OperationAttr
from dialects.pe.program import DeclareFlowOp, ProgramOp, Weights, read_kernels, write_kernels

__all__ = [
    "PE", "BufferOp", "DeclareFlowOp", "ProgramOp", "Weights", "read_kernels", "write_kernels",
]  # fmt: skip

PE = Dialect(
    "pe",
    [ProgramOp, DeclareFlowOp, BufferOp, WindowOp, *INSTRUCTION_OPS.values()],
    [TilesType, OperationAttr],
)
