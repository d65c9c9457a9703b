"""The fabric dialect: the target, the kernels' rectangles, and the routes between them."""

from dataclasses import dataclass
from typing import ClassVar

from pydantic import PositiveInt
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition
from xdsl.utils.exceptions import VerifyException

from dialects.syntax import RecordOp
from wafer_model.limits import MOST_FABRIC_SIDE
from wafer_model.loader.network import Route
from wafer_model.target import WSE2, Target


@irdl_op_definition
class TargetOp(RecordOp[Target]):
    """The constants in which the wafer differs from a WSE-2."""

    name = "fabric.target"
    RECORD: ClassVar[type] = Target


def target_of(module: ModuleOp) -> Target:
    return next((op.record for op in module.ops if isinstance(op, TargetOp)), WSE2)


@dataclass(frozen=True)
class Rectangle:
    name: str
    kind: str
    x: int
    y: int
    width: PositiveInt
    height: PositiveInt
    pitch: PositiveInt = 1


@irdl_op_definition
class RectangleOp(RecordOp[Rectangle]):
    name = "fabric.rect"
    RECORD: ClassVar[type] = Rectangle


@dataclass(frozen=True)
class Routes:
    """The router settings of one bus or collective: x, y, width, height, color, rx, tx, swap."""

    name: str
    rows: tuple[Route, ...]


@irdl_op_definition
class RoutesOp(RecordOp[Routes]):
    name = "fabric.routes"
    RECORD: ClassVar[type] = Routes

    def verify_(self) -> None:
        for row in self.record.rows:
            if not (0 < row.rx < 32 and 0 < row.tx < 32 and min(row.width, row.height) > 0):
                raise VerifyException(f"{list(row)} needs routers, and rx and tx masks of 1 to 31")
            if max(map(abs, row)) > MOST_FABRIC_SIDE:
                raise VerifyException(f"{list(row)} is outside any fabric")


@dataclass(frozen=True)
class Flow:
    """What the router chose for a transfer, and about how long it takes if nothing delays it."""

    name: str
    bus: str
    lanes: PositiveInt
    cycles: int


@irdl_op_definition
class FlowOp(RecordOp[Flow]):
    name = "fabric.flow"
    RECORD: ClassVar[type] = Flow


FABRIC = Dialect("fabric", [TargetOp, RectangleOp, RoutesOp, FlowOp])
