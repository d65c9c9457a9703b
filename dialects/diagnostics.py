"""Problems found in a model, reported together."""

from collections.abc import Sequence
from dataclasses import dataclass

from wafer_model import limits
from wafer_model.errors import CHECK, Error, ShapeError

__all__ = ["CHECK", "Error", "Problem", "ShapeError", "ValidationError", "limits"]

_MOST_SHOWN = 20


@dataclass(frozen=True)
class Problem:
    place: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}. {self.remedy}."


class ValidationError(Error):
    """The model cannot be compiled; `problems` holds every reason."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        lines = [str(problem) for problem in self.problems[:_MOST_SHOWN]]
        if len(self.problems) > _MOST_SHOWN:
            lines.append(f"and {len(self.problems) - _MOST_SHOWN} more")
        heading = [f"the model has {len(self.problems)} problems:"] if len(lines) > 1 else []
        super().__init__("\n  ".join(heading + lines))


def first_lines(error: object, count: int = 2) -> str:
    """As much of a framework's error as one of ours can quote."""
    return " ".join(str(error).strip().splitlines()[:count])[:400]
