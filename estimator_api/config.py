"""Where an estimator runs, and how often it saves and logs."""

import dataclasses
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from estimator_api.capture.loss_scaling import read_loss_scaling
from estimator_api.cluster.task import current_task
from estimator_api.loop.messages import log
from estimator_api.settings.vendor import translated
from passes.options import parse_option
from wafer_model.errors import Error
from wafer_model.spelling import suggestion

_CHOICES = {"framework": ("jax", "tensorflow"), "device": ("cpu", "gpu")}
_COUNTS = (
    "save_summary_steps", "save_checkpoints_steps", "save_checkpoints_secs", "keep_checkpoint_max",
    "log_step_count_steps", "tf_random_seed", "keep_checkpoint_every_n_hours",
)  # fmt: skip
_UNUSED = {
    "device_fn": "Choose with device='cpu' or 'gpu'",
    "eval_distribute": "Evaluation runs on one device",
    "protocol": "Tasks talk as csrun_wse has them",
    "session_config": "Limit the host's threads with cpus=N",
    "train_distribute": "For copies of the model on the wafer, use CSRunConfig(replicas=N)",
}


@dataclass
class RunConfig:
    """An interval of 0 or None turns that thing off; `keep_checkpoint_max` 0 or None keeps all."""

    model_dir: str | os.PathLike[str] | None = None
    # Seeds initial values, dropout and tf.data's shuffling. None is seed 0.
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_steps: int | None = None
    # Applies only where save_checkpoints_steps is not set.
    save_checkpoints_secs: float | None = 600
    keep_checkpoint_max: int | None = 5
    log_step_count_steps: int | None = 100
    framework: str | None = None
    # For steps that run on the host. None takes a GPU if there is one.
    device: str | None = None
    # How many CPUs the process may use, or which: 4, "0-3,8".
    cpus: int | str | None = None
    # A number, "dynamic", "tf_dynamic", or a dict of the keys that params.yaml has for it.
    loss_scaling: float | str | Mapping[str, Any] | None = None
    # Beside the newest, keeps the oldest checkpoint and one for each such span after it.
    keep_checkpoint_every_n_hours: float | None = None
    # TensorFlow's own. Each is warned of unless it is None.
    train_distribute: Any = None
    eval_distribute: Any = None
    device_fn: Any = None
    session_config: Any = None
    protocol: Any = None

    def __post_init__(self) -> None:
        for name, remedy in _UNUSED.items():
            if getattr(self, name) is not None:
                log.warning("%s is not used. %s.", name, remedy)
                setattr(self, name, None)
        read_loss_scaling(self.loss_scaling, "loss_scaling")
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise Error(f"{name}: {value!r} is no count. Give a number of 0 or more, or None.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is None:
                continue
            word = {"tf": "tensorflow", "cuda": "gpu"}.get(str(value).lower(), str(value).lower())
            if word not in choices:
                raise Error(f"{name}: {value!r} is unknown. {suggestion(value, choices)}")
            setattr(self, name, word)

    @property
    def seed(self) -> int:
        return int(self.tf_random_seed or 0) % 2**31

    @property
    def task_id(self) -> int:
        return task.index if (task := current_task()) else 0

    @property
    def is_chief(self) -> bool:
        return self.task_id == 0

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclass(init=False)
class CSRunConfig(RunConfig):
    """`cs_config` and `stack_params` both hold options of `waferc.compile`, such as `target`."""

    cs_ip: str | None = None
    system_name: str | None = None
    cs_config: Mapping[str, Any] | None = None
    stack_params: Mapping[str, Any] | None = None
    # These two are by default what the `model` section of params says.
    precision: str | None = None
    half: str | None = None
    execution_mode: str | None = None
    # For training: a count, or "auto", which is also what `multireplica` asks for.
    replicas: int | str | None = None
    multireplica: bool = False

    def __init__(
        self,
        cs_ip: str | None = None,
        system_name: str | None = None,
        cs_config: Mapping[str, Any] | None = None,
        stack_params: Mapping[str, Any] | None = None,
        *,
        precision: str | None = None,
        half: str | None = None,
        execution_mode: str | None = None,
        replicas: int | str | None = None,
        multireplica: bool = False,
        **run_config: Any,
    ) -> None:
        known = [field.name for field in dataclasses.fields(self)]
        for name in run_config.keys() - known:
            raise Error(f"CSRunConfig: {name!r} is no argument. {suggestion(name, known)}")
        if cs_ip and system_name:
            raise Error("CSRunConfig: cs_ip and system_name both name a system. Give one of them.")
        super().__init__(**run_config)
        self.cs_ip, self.system_name = cs_ip, system_name
        self.cs_config, self.stack_params = cs_config, stack_params
        self.precision = _option("precision", precision)
        self.half = _option("half", half)
        self.execution_mode = _option("mode", execution_mode, "execution_mode")
        self.replicas = _option("replicas", replicas)
        self.multireplica = multireplica
        if unused := translated(stack_params, cs_config)[1]:
            log.warning("Not used, being settings of the vendor's compiler: %s", ", ".join(unused))

    @property
    def address(self) -> str | None:
        return self.cs_ip or self.system_name or None

    @property
    def compile_options(self) -> dict[str, Any]:
        named = {"precision": self.precision, "half": self.half, "mode": self.execution_mode}
        given = {option: value for option, value in named.items() if value}
        options = translated(self.stack_params, self.cs_config)[0] | given
        options.pop("multireplica", None)
        return options

    @property
    def training_replicas(self) -> int | str | None:
        options = translated(self.stack_params, self.cs_config)[0]
        several = self.multireplica or options.get("multireplica")
        found = self.replicas or options.get("replicas", "auto" if several else None)
        return _option("replicas", found)


def _option(name: str, value: Any, place: str | None = None) -> Any:
    return None if value is None else parse_option(name, value, place)


def as_cs_config(config: RunConfig | None) -> CSRunConfig:
    if config is not None and not isinstance(config, RunConfig):
        raise Error(f"config: a {type(config).__name__} is no RunConfig. Pass a CSRunConfig.")
    return config if isinstance(config, CSRunConfig) else CSRunConfig(**vars(config or RunConfig()))
