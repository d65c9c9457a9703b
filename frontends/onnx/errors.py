"""Checks of what a model may declare, and of what must be known at compile time."""

from collections.abc import Sequence

from dialects.diagnostics import limits
from frontends.refusals import Refusal, Unsupported


class NotConstant(Unsupported):
    """A value needed at compile time depends on these inputs or host ops."""

    def __init__(self, what: str, sources: Sequence[str]) -> None:
        super().__init__(
            f"{what} must be known at compile time, but depends on {', '.join(map(repr, sources))}",
            f"Give it a value with --bind {sources[0]}=VALUE, or compute it from shapes alone",
        )
        self.sources = sources


def require(holds: object, cause: str) -> None:
    if not holds:
        raise Refusal(cause)


def check_shape(shape: Sequence[int], most: int = limits.MOST_ELEMENTS) -> None:
    require(min(shape, default=0) >= 0, f"the shape {list(shape)} has a negative size")
    if cause := limits.shape_excess(shape, most):
        raise Refusal(cause, "Use a smaller size, or split the tensor")


def check_table(*shape: int) -> None:
    check_shape(shape, limits.MOST_TABLE_ELEMENTS)


def check_steps(count: int) -> None:
    if count > limits.MOST_LOOP_TURNS:
        cause = f"unrolling {count:,} steps is past the limit of {limits.MOST_LOOP_TURNS:,}"
        raise Unsupported(cause, "Run fewer steps in each call, and feed the state back")
