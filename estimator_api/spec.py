"""What a model_fn returns."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from estimator_api.loop.messages import log
from wafer_model.errors import Error
from wafer_model.spelling import suggestion


class ModeKeys:
    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


def mode_named(name: str) -> str:
    modes = {"train": ModeKeys.TRAIN, "eval": ModeKeys.EVAL}
    modes |= dict.fromkeys(("predict", "infer"), ModeKeys.PREDICT)
    if str(name).lower() not in modes:
        raise Error(f"mode: {name!r} is no mode. {suggestion(name, modes)}")
    return modes[name.lower()]


@dataclass(frozen=True, eq=False)
class EstimatorSpec:
    """`train_op` is an optax optimizer in JAX, and what `minimize` returns in TensorFlow."""

    mode: str
    predictions: Any = None
    loss: Any = None
    train_op: Any = None
    eval_metric_ops: Mapping[str, Any] | None = None
    _: KW_ONLY
    training_hooks: Sequence[Any] | None = None
    training_chief_hooks: Sequence[Any] | None = None
    evaluation_hooks: Sequence[Any] | None = None
    prediction_hooks: Sequence[Any] | None = None
    # A tf.compat.v1.train.Scaffold, for its ways to initialize.
    scaffold: Any = None
    # Only a SavedModel has these; export_artifact gives the predictions.
    export_outputs: Mapping[str, Any] | None = None
    # (function, arguments): the step computes the arguments, then the host calls the function.
    host_call: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if self.host_call and self.eval_metric_ops:
            raise Error("the spec has both host_call and eval_metric_ops. Give one of them.")
        object.__setattr__(self, "host_call", checked_host_call(self.host_call))

    def _replace(self, **changes: Any) -> "EstimatorSpec":
        """TensorFlow's spec is a named tuple."""
        return EstimatorSpec(**vars(self) | changes)

    def hooks(self, mode: str) -> list[Any]:
        if mode == ModeKeys.TRAIN:
            return [*(self.training_hooks or ()), *(self.training_chief_hooks or ())]
        return list(
            (self.evaluation_hooks if mode == ModeKeys.EVAL else self.prediction_hooks) or ()
        )


class CSEstimatorSpec(EstimatorSpec):
    def __new__(cls, mode: str = "", host_call: Any = None, **fields: Any) -> Self:
        """The vendor's was a named tuple, so subclasses pass their arguments on from here."""
        return super().__new__(cls)

    def __init__(self, mode: str, host_call: Any = None, **fields: Any) -> None:
        super().__init__(mode, host_call=host_call, **fields)


def checked_host_call(host_call: Any) -> tuple[Any, Any] | None:
    if not host_call:
        return None
    pair = isinstance(host_call, tuple | list) and len(host_call) in (2, 3)
    if not pair or not callable(host_call[0]):
        raise Error("host_call is no pair. Give (function, [arguments]).")
    if len(host_call) == 3 and host_call[2]:
        log.warning("host_call: its third part is not used; the function gets the second")
    return host_call[0], host_call[1]


def checked_spec(spec: object, mode: str) -> EstimatorSpec:
    if not isinstance(spec, EstimatorSpec):
        raise Error(f"it returned a {type(spec).__name__}. Return an EstimatorSpec.")
    needed = {ModeKeys.TRAIN: ("loss", "train_op"), ModeKeys.EVAL: ("loss",)}
    for field in needed.get(mode, ("predictions",)):
        if getattr(spec, field) is None:
            raise Error(f"its spec has no {field} in mode {mode!r}. Pass {field}=...")
    shape = tuple(getattr(spec.loss, "shape", ()))
    if mode != ModeKeys.PREDICT and any(size != 1 for size in shape):
        raise Error(f"its loss has shape {list(shape)}. Reduce it to one number, with a mean.")
    return spec
