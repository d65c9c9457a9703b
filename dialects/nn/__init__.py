"""The nn dialect: a model as tensor operations with static shapes."""

from dialects.nn.builder import Builder, Operand, Value
from dialects.nn.interpreter import apply_jax, interpret
from dialects.nn.ops import (
    NN,
    Boundary,
    CarryOp,
    ComputeOp,
    ConstantOp,
    DataOp,
    HostCall,
    HostOp,
    InputOp,
    LastOp,
    Named,
    NnOp,
    OutputOp,
    ProblemOp,
    Scan,
    ScanOp,
    StateOp,
    UpdateOp,
    compute_op,
)
from dialects.nn.types import spec_of
from dialects.nn.weights import Weight
from wafer_model import isa
from wafer_model.isa import TensorSpec

__all__ = [
    "NN", "Boundary", "Builder", "CarryOp", "ComputeOp", "ConstantOp", "DataOp", "HostCall",
    "HostOp", "InputOp", "LastOp", "Named", "NnOp", "Operand", "OutputOp", "ProblemOp", "Scan",
    "ScanOp", "StateOp", "TensorSpec", "UpdateOp", "Value", "Weight", "apply_jax", "compute_op",
    "interpret", "isa", "spec_of",
]  # fmt: skip
