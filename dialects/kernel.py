"""The kernel dialect: which nn ops are fused, and how each fused group is tiled."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Data, Dialect, Operation
from xdsl.irdl import irdl_attr_definition, irdl_op_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from dialects.syntax import RecordOp, parse_checked, print_plain
from wafer_model.isa import Half
from wafer_model.program.kernel import WORD_BYTES
from wafer_model.program.layout import AXES, Axis, Split, even_split
from wafer_model.records import from_plain, to_plain
from wafer_model.target import Target

WHOLE = -1
# The stored tensor that stands for streamed code.
CODE = "store:code"


@dataclass(frozen=True)
class Site:
    """An op's group, and for each of its loops the group's dimension that it follows, or WHOLE."""

    group: str
    dims: tuple[int, ...]


@irdl_attr_definition
class SiteAttr(Data[Site]):
    name = "kernel.site"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Site:
        with parser.in_angle_brackets():
            return parse_checked(parser, lambda plain: from_plain(Site, plain))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            print_plain(printer, to_plain(self.data))


def site_of(op: Operation) -> Site | None:
    attribute = op.attributes.get("site")
    return attribute.data if isinstance(attribute, SiteAttr) else None


@dataclass(frozen=True)
class Group:
    """Ops that share one tiling: a layer with its epilogue, and in training its gradients too."""

    name: str
    kind: str


@irdl_op_definition
class GroupOp(RecordOp[Group]):
    name = "kernel.group"
    RECORD: ClassVar[type] = Group


Factors = tuple[tuple[int, PositiveInt], ...]


@dataclass(frozen=True)
class Tiling:
    """Puts a group in a kernel. Each axis lists (dimension, parts), the fastest changing first."""

    group: str
    kernel: str
    x: Factors = ()
    y: Factors = ()

    def splits(self, site: Site, loops: tuple[int, ...]) -> list[Split | None]:
        """How each loop of an op splits."""
        found: dict[int, tuple[Axis, int, int]] = {}
        for axis, factors in zip(AXES, (self.x, self.y)):
            stride = 1
            for dim, parts in factors:
                if parts > 1:
                    found[dim] = (axis, parts, stride)
                stride *= parts
        spots: list[Any] = [found.get(dim) for dim in site.dims]
        return [s and even_split(s[0], s[1], size, s[2]) for s, size in zip(spots, loops)]


@irdl_op_definition
class TilingOp(RecordOp[Tiling]):
    name = "kernel.tiling"
    RECORD: ClassVar[type] = Tiling

    def verify_(self) -> None:
        dims = [dim for dim, _ in self.record.x + self.record.y]
        if len(set(dims)) < len(dims) or min(dims, default=0) < 0:
            raise VerifyException("kernel.tiling needs distinct dimensions of 0 or more")


@dataclass(frozen=True)
class Execution:
    """With `half`, large flows are 16-bit. With an `overlay` the weights stream: all groups take
    one rectangle in turn, and its code comes that many instructions at a time. The inputs named in
    `streamed` are weights."""

    half: Half | None = None
    overlay: NonNegativeInt = 0
    streamed: tuple[str, ...] = ()

    @property
    def streaming(self) -> bool:
        return self.overlay > 0

    def code_words(self, target: Target) -> int:
        return max(-(-self.overlay * target.instruction_bytes // WORD_BYTES), 1)


@irdl_op_definition
class ExecutionOp(RecordOp[Execution]):
    name = "kernel.execution"
    RECORD: ClassVar[type] = Execution


def execution_of(module: ModuleOp) -> Execution:
    return next((op.record for op in module.ops if isinstance(op, ExecutionOp)), Execution())


KERNEL = Dialect("kernel", [ExecutionOp, GroupOp, TilingOp], [SiteAttr])
