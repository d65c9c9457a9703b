"""ONNX tensors, which may be wider than what PEs hold."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from dialects import nn
from dialects.diagnostics import Problem
from dialects.nn import Value, isa
from frontends.onnx.errors import NotConstant, check_shape, check_table
from frontends.refusals import AlreadyReported, Refusal, Unsupported
from frontends.tensor_ops import NARROWER
from frontends.turns import TurnBuilder

DType = np.dtype[Any]


@dataclass(eq=False)
class Tensor:
    """Has the model's own `dtype`. A constant keeps its exact `array` until a PE needs it.

    A constant without values has its shape in `absent`.
    """

    dtype: DType
    value: Value | None = None
    array: np.ndarray | None = None
    name: str = ""
    absent: isa.Shape | None = None

    @classmethod
    def of(cls, array: Any, name: str = "") -> "Tensor":
        array = np.asarray(array)
        return cls(array.dtype, array=array, name=name)

    @property
    def shape(self) -> isa.Shape:
        if self.absent is not None:
            return self.absent
        return self.value.shape if self.value else np.shape(self.array)  # pyright: ignore

    @property
    def is_constant(self) -> bool:
        return self.value is None or self.value.weight is not None

    @property
    def constant(self) -> np.ndarray | None:
        if self.array is None and self.value and self.value.constant is not None:
            self.array = self.value.constant.astype(self.dtype, copy=False)
        return self.array


# What a name in a graph can stand for: a tensor, a sequence of them, or an empty optional.
Item = Tensor | list[Tensor] | None


def numpy_type(code: int) -> DType:
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise Refusal(f"{code} is not an ONNX element type") from None


def held_type(dtype: DType) -> str:
    """The type in which PEs hold values of `dtype`."""
    name = NARROWER.get(dtype.name, dtype.name)
    if name not in isa.DTYPES:
        shown = "string" if dtype.kind in "OUS" else name
        remedy = "Export with float, bool, or integer types of 8 bits or more"
        raise Unsupported(f"PEs hold no {shown} values", remedy)
    return name


def narrow(array: np.ndarray) -> np.ndarray:
    held = isa.DTYPES[held_type(array.dtype)]
    if held == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrowed = array.astype(held)
    lost = np.isinf(narrowed) & np.isfinite(array) if held.kind == "f" else narrowed != array
    if lost.any():
        cause = f"the {array.dtype} value {array[lost][0]} does not fit in the {held} that PEs hold"
        raise Unsupported(cause, f"Keep values within the range of {held}")
    return narrowed


class TensorBuilder(TurnBuilder):
    """Moves tensors to and from nn values, and refuses sizes past the limits."""

    def __init__(self) -> None:
        super().__init__()
        self._stand_ins: set[SSAValue] = set()
        self._warned = False
        self._problems: dict[Problem, Operation | None] = {}

    @property
    def problem_count(self) -> int:
        """Not counting those of drafts that were taken back."""
        return sum(bool(op and op.parent) for op in self._problems.values())

    def problem(self, problem: Problem) -> None:
        if not ((earlier := self._problems.get(problem)) and earlier.parent):
            super().problem(problem)
            self._problems[problem] = self.module.body.block.last_op

    def fold(self, operation: isa.Operation, *operands: Value) -> Value | None:
        shape = operation.infer(*(x.spec for x in operands)).shape
        check_shape(shape)
        if isinstance(operation, isa.Pad) and operands[0].weight:
            check_table(*shape)
        return super().fold(operation, *operands)

    def held(self, dtype: DType) -> str:
        if dtype == np.float64 and not self._warned:
            self._warned = True
            message = "the model uses float64, which PEs do not hold; it is computed in float32"
            warnings.warn(message, stacklevel=2)
        return held_type(dtype)

    def value(self, tensor: Tensor) -> Value:
        if tensor.value is None:
            dtype, array = self.held(tensor.dtype), tensor.array
            data = isa.TensorSpec(tensor.shape, dtype) if array is None else narrow(array)
            tensor.value = self.constant(data, tensor.name)
        return tensor.value

    def tensor(self, value: Value, dtype: DType | None = None) -> Tensor:
        dtype = isa.DTYPES[value.dtype] if dtype is None else dtype
        return Tensor(dtype, self.convert(value, self.held(dtype)))

    def stand_in(self, shape: isa.Shape, dtype: DType) -> Tensor:
        """Takes the place of a refused node's result, so that later nodes are still checked."""
        check_shape(shape)
        spec = isa.TensorSpec(shape, held_type(dtype))
        value = self.input(f"<refused {len(self._stand_ins)}>", spec)
        self._stand_ins.add(value.ssa)
        return Tensor(dtype, value)

    def known(self, tensor: Tensor, what: str) -> np.ndarray:
        """The elements of a tensor that must not depend on the inputs."""
        if (array := tensor.constant) is not None:
            return array
        needed = _ancestors(self.value(tensor).ssa)
        ops = [op for op in self.module.ops if op in needed]
        if any(result in self._stand_ins for op in ops for result in op.results):
            raise AlreadyReported
        sources = [op.record.name for op in ops if isinstance(op, nn.InputOp)]
        sources = sources or [op.layer for op in ops if isinstance(op, nn.HostOp)]
        if sources := sources or ["a loop's turn" for op in ops if op in self.open_scans]:
            raise NotConstant(what, sources)
        for op in ops:
            if isinstance(op, nn.ConstantOp) and not op.weight.has_values:
                cause = f"{what} needs the values of {op.record.name!r}, which are external"
                raise Refusal(cause, "Keep the data file, or save small tensors in the model")
            if isinstance(op, nn.ComputeOp):
                check_table(*nn.spec_of(op.result).shape)
        copies: dict[SSAValue, SSAValue] = {}
        alone = [op.clone(copies) for op in ops]
        alone.append(nn.OutputOp(nn.Boundary(what), [copies[self.value(tensor).ssa]]))
        return nn.interpret(ModuleOp(alone), {}).outputs[what].astype(tensor.dtype)


def _ancestors(value: SSAValue) -> set[Operation]:
    found: set[Operation] = set()
    pending = [value.owner]
    while pending:
        if isinstance(op := pending.pop(), Operation) and op not in found:
            found.add(op)
            pending.extend(operand.owner for operand in op.operands)
            if isinstance(op, nn.CarryOp):
                pending += [x.operation for x in op.out.uses if isinstance(x.operation, nn.LastOp)]
    return found
