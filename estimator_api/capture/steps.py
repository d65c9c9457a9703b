"""A model_fn captured for one mode and one shape of batch, whatever its framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np

from estimator_api.capture.hook_access import HookAccess
from estimator_api.loop.inputs import Batch
from estimator_api.metrics import metric_outputs
from estimator_api.spec import EstimatorSpec, ModeKeys
from frontends.stablehlo import Functions, Signature, import_stablehlo
from frontends.trees import named_leaves, with_leaves

GLOBAL_STEP = "global_step"
RANDOM_SEED = "random_seed"
# The output of a step that does not add one to the global step each time.
COUNTED_STEPS = "counted_steps"
_MOST_TABLE_ELEMENTS = 1024
Arrays = dict[str, np.ndarray]
# model_fn with its mode and params bound: (features, labels) -> spec.
BoundModel = Callable[[Any, Any], EstimatorSpec]


@dataclass(frozen=True)
class Variable:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    trainable: bool = False
    # A local variable, such as a metric's running total, is in no checkpoint.
    local: bool = False
    # A warm start leaves out the optimizer's slots and the seeds of random numbers.
    optimizer: bool = False
    random: bool = False
    # Loss scaling and sparsity add variables, which a checkpoint from before them may lack.
    added: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Runner(Protocol):
    """Runs one step after another and holds the state between them. A `Program` is one."""

    def run(self, feeds: Mapping[str, np.ndarray], /) -> Mapping[str, np.ndarray]: ...

    def get_state(self) -> Mapping[str, np.ndarray]: ...

    def set_state(self, state: Mapping[str, np.ndarray], /) -> None: ...


class Compilable(Protocol):
    """What a wafer needs of a step."""

    mode: str
    batch: Batch
    compile_options: Mapping[str, Any]

    def module(self, state: Arrays, rename: Callable[[str], str] = str) -> Any: ...


class Step(ABC):
    """A function (feeds, variables) -> (outputs, new values of the `written` variables).

    Outputs are named loss, predictions/..., metric/..., summary/..., host_call/... and watched/...
    """

    mode: str
    batch: Batch
    spec: EstimatorSpec
    variables: dict[str, Variable]
    # Options of the compiler for this step alone.
    compile_options: Mapping[str, Any] = MappingProxyType({})
    access: HookAccess = HookAccess()

    @abstractmethod
    def add_rule_variables(self) -> None:
        """Adds the state of loss scaling and sparsity, once the model's variables are known."""

    @abstractmethod
    def initialize(self, known: Arrays) -> Arrays:
        """Every variable's value: the known one, or else its initial one."""

    @abstractmethod
    def initial_values(self, names: Collection[str]) -> Arrays:
        """Runs the initializers of these variables of the model, and no others."""

    def without_weights(self) -> Arrays:
        """The state that a compile needs: integer constants, which may decide its structure."""
        tables = [
            name
            for name, variable in self.variables.items()
            if variable.dtype.kind in "biu" and math.prod(variable.shape) <= _MOST_TABLE_ELEMENTS
        ]
        return {} if self.mode == ModeKeys.TRAIN else self.initial_values(tables)

    @abstractmethod
    def lower(self) -> tuple[Functions, list[str], list[str]]:
        """The step's StableHLO, the names of its outputs, and the variables that it writes."""

    @abstractmethod
    def host_runner(self, state: Arrays, device: str | None) -> Runner:
        """Runs the step with the framework's own XLA."""

    def output_of(self, fetch: Any) -> str | None:
        """The output that gives a tensor which a hook holds."""
        return None

    def with_hook_tensors(self, watched: frozenset[str], fed: Arrays) -> "Step":
        """This step with the further outputs and inputs that its `access` has named."""
        return self

    def feeds(self, batch: Batch, fed: Arrays | None = None) -> Arrays:
        return batch.feeds

    def call_host(self, outputs: Mapping[str, np.ndarray]) -> Mapping[str, Any]:
        """Runs host_call on a step's outputs, and gives its metrics as outputs."""
        assert self.spec.host_call is not None
        function, arguments = self.spec.host_call
        metrics = apply(function, with_leaves(arguments, outputs, "host_call"))
        return metric_outputs(metrics) if isinstance(metrics, Mapping) else {}

    def module(self, state: Arrays, rename: Callable[[str], str] = str) -> Any:
        """The nn module. Outside training, what the step only reads is a constant.

        A variable that `state` lacks has no values.
        """
        functions, outputs, written = self.lower()
        held = self.variables if self.mode == ModeKeys.TRAIN else written
        signature = Signature(
            list(map(rename, self.feeds(self.batch))),
            list(map(rename, outputs)),
            weights={name: state.get(name) for name in self.variables},
            state=set(held),
            updates=written,
        )
        return import_stablehlo(functions, signature)


def apply(function: Callable[..., Any], arguments: Any) -> Any:
    if isinstance(arguments, Mapping):
        return function(**arguments)
    return function(*arguments) if isinstance(arguments, tuple | list) else function(arguments)


def spec_outputs(spec: EstimatorSpec, mode: str) -> dict[str, Any]:
    """The outputs that both frameworks name alike."""
    if mode == ModeKeys.PREDICT:
        return named_leaves(spec.predictions, "predictions")
    arguments = named_leaves(spec.host_call[1], "host_call") if spec.host_call else {}
    return {"loss": spec.loss, **arguments}
