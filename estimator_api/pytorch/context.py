"""The backend: where a script's steps run, and which models and optimizers take part."""

import contextlib
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from estimator_api.config import CSRunConfig
from estimator_api.loop.systems import LocalWafer
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word

if TYPE_CHECKING:
    from estimator_api.pytorch.sparse import SparsityAlgorithm
    from estimator_api.pytorch.utils.data.executor import DataExecutor
    from estimator_api.pytorch.wafer.recording import Recording

PathLike = str | os.PathLike[str]
_TYPES = {name: name for name in ("CSX", "CPU", "GPU")}


class Device(contextlib.nullcontext[None]):
    """Models may be built under it. They are built on the host either way."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.torch_device = torch.device(name)


class Backend:
    """`cs_config` and further keywords are options of `waferc.compile`, such as `target`."""

    def __init__(
        self,
        backend_type: str,
        artifact_dir: PathLike | None = None,
        compile_dir: PathLike | None = None,
        compile_only: bool = False,
        validate_only: bool = False,
        cluster_config: Any = None,
        cs_ip: str | None = None,
        cs_config: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.backend_type = chosen_word(backend_type, _TYPES, "backend")
        self.is_csx, self.is_cpu, self.is_gpu = (self.backend_type == name for name in _TYPES)
        if (compile_only or validate_only) and not self.is_csx:
            raise Error('backend: compile_only and validate_only need "CSX". Name that backend.')
        if self.is_gpu and not torch.cuda.is_available():
            raise Error('backend: PyTorch finds no GPU. Choose "CPU" or "CSX".')
        if getattr(cluster_config, "num_csx", 1) != 1:
            raise Error("cluster_config: a step runs on one wafer. Set num_csx to 1.")
        self.artifact_dir = Path(artifact_dir or "cerebras_logs").expanduser()
        self.compile_dir = Path(compile_dir).expanduser() if compile_dir else None
        self.compile_only, self.validate_only = compile_only, validate_only
        self.cluster_config = cluster_config
        self.config = CSRunConfig(cs_ip or "local", cs_config={**(cs_config or {}), **options})
        LocalWafer(self.artifact_dir, self.config.compile_options)  # Refuses an unknown option.
        self.device = Device("cuda" if self.is_gpu else "cpu")
        self.torch_device = self.device.torch_device

        self.models: list[torch.nn.Module] = []
        self.metrics: list[torch.nn.Module] = []
        self.sparsities: list[SparsityAlgorithm] = []
        self.optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self.executors: list[DataExecutor] = []
        self.recording: Recording | None = None
        # Tensors that the host changes between steps, and so no program may take as constants.
        self.varying: set[torch.Tensor] = set()
        # With PyTorch's seed, this count is the key of the wafer's random numbers.
        self.random_steps = 0
        self.resumed_random_state: torch.Tensor | None = None
        # For each traced function's name, its latest program; with validate_only, the verdict.
        self.programs: dict[str, Any] = {}

    @property
    def is_e2e_execution(self) -> bool:
        return not (self.compile_only or self.validate_only)

    @property
    def is_tracing(self) -> bool:
        return self.recording is not None

    def parameters(self) -> list[torch.Tensor]:
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        listed = [*(model.parameters() for model in self.models), *(x["params"] for x in groups)]
        return list({id(x): x for each in listed for x in each}.values())

    def prepare(self) -> None:
        """Does what had to wait until the script has built and loaded everything."""
        if self.resumed_random_state is not None:
            torch.set_rng_state(self.resumed_random_state)
            self.resumed_random_state = None
        for sparsity in self.sparsities:
            sparsity.initialize()


_current: list[Backend] = []


def backend(backend_type: str | None = None, *args: Any, **kwargs: Any) -> Backend:
    """Makes the backend "CSX", "CPU" or "GPU" the current one. Without a type, gives that."""
    if backend_type is None:
        return current_backend()
    _current[:] = [Backend(backend_type, *args, **kwargs)]
    return _current[0]


def backend_if_any() -> Backend | None:
    return _current[0] if _current else None


def current_backend(raise_exception: bool = True, raise_warning: bool = True) -> Any:
    if raise_exception and not _current:
        raise Error('there is no backend yet. Call cstorch.backend("CSX") or "CPU" first.')
    return backend_if_any()


def current_torch_device() -> torch.device:
    return _current[0].torch_device if _current else torch.device("cpu")


def current_executor() -> "DataExecutor":
    if not (executors := current_backend().executors):
        raise Error("no DataExecutor is running. Call this inside a loop over one.")
    return executors[-1]


def use_cs() -> bool:
    return bool(_current) and _current[0].is_csx
