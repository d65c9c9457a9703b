"""What an artifact holds, apart from how it is stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import pydantic

from wafer_model import isa
from wafer_model.errors import Error
from wafer_model.limits import (
    MOST_IR_ELEMENTS,
    MOST_WAFERS,
    shape_excess,
)
from wafer_model.loader.phase import Phase
from wafer_model.runtime.store import NO_STORE, StorePlan
from wafer_model.target import Target


@dataclass(frozen=True)
class Port:
    """An input or output. `declared` is the model's dtype where the wafer holds a narrower one."""

    name: str
    shape: isa.Shape
    dtype: str
    declared: str | None = None

    def __post_init__(self) -> None:
        if excess := shape_excess(self.shape, MOST_IR_ELEMENTS):
            raise Error(f"{self.name!r}: {excess}")


@dataclass(frozen=True)
class HostStep:
    """An op that the driver runs on the host before phase `before`, on tensors named here."""

    before: int
    layer: str
    op_type: str
    reason: str
    model: str
    inputs: tuple[str, ...]
    outputs: tuple[Port, ...]


@dataclass(frozen=True)
class Interface:
    """`results` names the tensor in the host's memory that each output is read from.

    `absent` are the store's tensors that were compiled from their shapes alone. The report takes
    the share `assumed_sparsity` of them for zeros.
    """

    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    results: tuple[str, ...] = ()
    host_steps: tuple[HostStep, ...] = ()
    store: StorePlan = NO_STORE
    absent: tuple[Port, ...] = ()
    wafers: Annotated[int, pydantic.Field(ge=1, le=MOST_WAFERS)] = 1
    assumed_sparsity: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0

    @property
    def chained(self) -> bool:
        """Whether each phase has a wafer of its own."""
        return self.wafers > 1 and not self.store.joins

    @property
    def sharers(self) -> int:
        """How many wafers run each phase, each on its share of the batch."""
        return 1 if self.chained else self.wafers


@dataclass(frozen=True)
class Artifact:
    target: Target
    interface: Interface
    phases: tuple[Phase, ...]
    report: dict[str, Any]
    report_text: str
    stored: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def has_weights(self) -> bool:
        return not self.interface.absent and not any(phase.weightless for phase in self.phases)

    def require_weights(self) -> None:
        if not self.has_weights:
            raise Error(
                "the program was compiled without its weights, so it has a report and cannot "
                "run. Compile the model again with its weights."
            )
