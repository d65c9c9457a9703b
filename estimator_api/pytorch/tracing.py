"""`compile` and `trace`: which model and which function go to the wafer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from estimator_api.pytorch import context
from estimator_api.pytorch.wafer.programs import Programs
from wafer_model.errors import Error


def trace(step_fn: Callable[..., Any]) -> Callable[..., Any]:
    """On the wafer, the body is traced once for an executor, and each call runs its program."""

    @functools.wraps(step_fn)
    def step(*args: Any, **kwargs: Any) -> Any:
        backend = context.current_backend()
        if backend.recording:
            return step_fn(*args, **kwargs)
        backend.prepare()
        if not backend.is_csx:
            return step_fn(*args, **kwargs)
        if backend.executors:
            return backend.executors[-1].programs.call(step_fn, args, kwargs)
        with contextlib.closing(Programs(backend, {})) as programs:
            return programs.call(step_fn, args, kwargs)

    return step


class CompiledModel:
    """Has the module's own attributes. Called outside a traced function, it is traced alone."""

    def __init__(self, module: torch.nn.Module, backend: context.Backend) -> None:
        self._module, self._backend, self.device = module, backend, backend.torch_device
        self._forward = trace(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        backend, learns = self._backend, self._module.training and torch.is_grad_enabled()
        if backend is not context.current_backend():
            raise Error("this model was compiled for an earlier backend. Compile it again.")
        if backend.is_csx and learns and not backend.recording:
            raise Error(
                "a model in training mode is called outside a traced function, so its gradients "
                "would be lost. Put @cstorch.trace on the step, or call model.eval()."
            )
        return self._forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._module, name)


def compile(model: torch.nn.Module, backend: context.Backend | str | None = None) -> CompiledModel:
    """Without any backend, the CPU's is made."""
    if not isinstance(model, torch.nn.Module):
        raise Error(f"compile: a {type(model).__name__} is no model. Give a torch.nn.Module.")
    if isinstance(backend, str):
        backend = context.backend(backend)
    current = context.backend_if_any() or context.backend("CPU")
    if backend not in (None, current):
        raise Error("compile: a later backend has replaced this one. Give the current one.")
    if current.is_gpu:
        model.to(current.torch_device)
    if model not in current.models:
        current.models.append(model)
    return CompiledModel(model, current)
