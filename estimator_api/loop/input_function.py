"""A user's input_fn with its arguments, and the context that tells it which shard to read."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from estimator_api.capture.calling import call_with
from estimator_api.loop.inputs import LocalInput
from estimator_api.spec import ModeKeys
from wafer_model.errors import Error


@dataclass(frozen=True)
class InputContext:
    """Read shard `index` of `count`. Every worker gets the same `seed`, to shuffle alike."""

    index: int = 0
    count: int = 1
    seed: int = 0

    # The names that tf.distribute.InputContext gives them.
    @property
    def input_pipeline_id(self) -> int:
        return self.index

    @property
    def num_input_pipelines(self) -> int:
        return self.count


@dataclass(frozen=True)
class InputFunction:
    function: Callable[..., Any]
    mode: str
    arguments: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            kind = type(self.function).__name__
            raise Error(f"input_fn: a {kind} is no function. Give one that returns the batches.")

    @property
    def takes_context(self) -> bool:
        return "input_context" in inspect.signature(self.function).parameters

    def source(self, index: int = 0, count: int = 1) -> LocalInput:
        """Reads one shard in this process; by default, everything."""

        def open_dataset(seed: int) -> Any:
            context = {"input_context": InputContext(index, count, seed)}
            return call_with(
                self.function, **self.arguments, **context if self.takes_context else {}
            )

        return LocalInput(open_dataset, self.mode != ModeKeys.PREDICT)
