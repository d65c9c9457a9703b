"""Why a node cannot be imported, and the limits on what a model may declare."""

import math
from collections.abc import Sequence

MOST_ELEMENTS = 2**31 - 1  # PEs index with 32 bits.
MOST_RANK = 24
MOST_TABLE_ELEMENTS = 2**26  # Of an array that the import itself computes.
MOST_STEPS = 1024
MOST_NODES = 100_000
MOST_NESTING = 32


class Refusal(Exception):
    """The model is at fault. The importer adds the place and records a problem."""

    def __init__(self, cause: str, remedy: str = "Mend the model or export it again") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy


class Unsupported(Refusal):
    """The node is valid, but PEs cannot compute it; the host may."""

    def __init__(self, cause: str, remedy: str = "Use only what `waferc ops` lists") -> None:
        super().__init__(cause, remedy)


class NotConstant(Unsupported):
    """A value needed at compile time depends on these inputs or host ops."""

    def __init__(self, what: str, sources: Sequence[str]) -> None:
        super().__init__(
            f"{what} must be known at compile time, but depends on {', '.join(map(repr, sources))}",
            "Make it an initializer, or compute it from shapes alone",
        )
        self.sources = sources


class AlreadyReported(Exception):
    """The node cannot be imported because an earlier one could not."""


def require(holds: object, cause: str) -> None:
    if not holds:
        raise Refusal(cause)


def check_shape(shape: Sequence[int], most: int = MOST_ELEMENTS) -> None:
    if len(shape) > MOST_RANK:
        raise Refusal(f"{len(shape)} dimensions are past the limit of {MOST_RANK}")
    require(min(shape, default=0) >= 0, f"the shape {list(shape)} has a negative size")
    if math.prod(max(int(size), 1) for size in shape) > most:
        cause = f"the shape {list(shape)} is past the limit of {most:,} elements"
        raise Refusal(cause, "Use a smaller size, or split the tensor")


def check_table(*shape: int) -> None:
    check_shape(shape, MOST_TABLE_ELEMENTS)


def check_steps(count: int) -> None:
    if count > MOST_STEPS:
        cause = f"unrolling {count:,} steps is past the limit of {MOST_STEPS:,}"
        raise Unsupported(cause, "Run fewer steps in each call, and feed the state back")
