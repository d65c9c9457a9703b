"""What computes each op while a debugging tool runs a step, on whole tensors in NumPy.

nn modules, PE programs and the host's store all go through one Arithmetic. So the same op gives
the same bits at every level, and a subclass sees every value that any of them makes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dialects import nn
from wafer_model import isa
from wafer_model.program.kernel import Kernel

Arrays = Mapping[str, np.ndarray]


class Work(NamedTuple):
    """What makes a value: an op, an instruction of a kernel, or with no operation a leaf."""

    name: str
    layer: str = ""
    operation: isa.Operation | None = None
    op: nn.NnOp[Any] | None = None
    kernel: Kernel | None = None
    instruction: int = 0

    def __str__(self) -> str:
        text = f"{self.name} of layer {self.layer!r}" if self.layer else self.name
        at = (
            f" (kernel {self.kernel.name!r}, instruction {self.instruction})" if self.kernel else ""
        )
        return text + at


class Tensor(NamedTuple):
    array: np.ndarray
    note: Any = None


Tensors = dict[str, Tensor]


@dataclass
class Outcome:
    """A state has one value for each replica or kernel that keeps it."""

    outputs: Tensors = field(default_factory=dict)
    state: dict[str, list[Tensor]] = field(default_factory=dict)


class Arithmetic:
    def compute(self, work: Work, operands: Sequence[np.ndarray]) -> np.ndarray:
        assert work.operation is not None
        result = work.operation.infer(*map(isa.spec_of_array, operands))
        return isa.evaluate(work.operation, operands, result)

    def note(self, work: Work, operands: Sequence[Tensor], result: np.ndarray) -> Any:
        """Something to keep with the result, and to find on it where it is an operand."""

    def made(self, work: Work, result: Any, operands: Sequence[Tensor] = ()) -> Tensor:
        # NumPy's order of summation follows the layout in memory, so there is only one.
        array = np.asarray(result, order="C")
        return Tensor(array, self.note(work, operands, array))

    def apply(self, work: Work, operands: Sequence[Tensor]) -> Tensor:
        return self.made(work, self.compute(work, [x.array for x in operands]), operands)

    def on_host(
        self, call: nn.HostCall, layer: str, operands: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        from waferc.compiler.host_ops import run_host_op  # Loads onnx.

        results = run_host_op(call, [x.array for x in operands])
        return [self.made(Work(f"host op {call.op_type}", layer), x, operands) for x in results]


# Takes the inputs, and the states that do not start from their initial values.
Executable = Callable[[Arithmetic, Tensors, Arrays], Outcome]


def fed(arithmetic: Arithmetic, feeds: Arrays) -> Tensors:
    return {name: arithmetic.made(Work(f"input {name!r}"), x) for name, x in feeds.items()}
