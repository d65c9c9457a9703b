"""Runs a Python function once on tensors without values, and gives its Core ATen graph."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any, cast
from unittest import mock

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules import module as module_hooks
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from dialects.diagnostics import Error, first_lines
from frontends.torch.graph import Graph, ancestors
from frontends.torch.ops import decompositions
from frontends.torch.ops.composites import grouped_attention, pre_autograd_decompositions, real_stft
from frontends.torch.recorder import USE_WHERE, Recorder, TracedFunction, is_traced, users_line
from frontends.torch.slots import Slots
from frontends.torch.state import find_updates, name_tensors, refuse_if_read_again

_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def capture(title: str, step: TracedFunction, slots: Slots, training: bool = False) -> Graph:
    """Whatever `slots` knows of is left as it was, and so is every tensor."""
    graph = Graph(title)
    for name, tensor in slots.tensors():
        if torch.nn.parameter.is_lazy(tensor):
            raise Error(f"{title}: {name} has no shape yet. Call the module once, then compile it.")
    gradients = [(x, x.grad) for _, x in slots.tensors() if x.is_leaf and x.grad is not None]

    def record() -> None:
        with FunctionalTensorMode():
            recorder = Recorder(graph, slots, training)
            with recorder, _Rewrites(), _following_modules(recorder):
                outputs = step(recorder)
                graph.outputs = {name: recorder.node_of(x) for name, x in outputs.items()}
                leftovers = find_updates(recorder)
                name_tensors(recorder)
                refuse_if_read_again(leftovers, step, recorder)

    try:
        with _plain_kernels():
            trace = make_fx(record, decompositions(), "fake", _allow_non_fake_inputs=True)
            constants = trace()
    except Error:
        raise
    except Exception as error:
        raise _explained(title, error) from error
    finally:
        slots.restore()
        for held in graph.held:
            if held.tensor.is_leaf and is_traced(held.tensor.grad):
                held.tensor.grad = None
        for tensor, gradient in gradients:
            tensor.grad = gradient
    nodes = set(ancestors(graph.results))
    for node in nodes:
        if node.op == "get_attr":
            node.meta["val"] = getattr(constants, str(node.target))
    graph.held = [held for held in graph.held if held.update or held.node in nodes]
    return graph


def _explained(title: str, error: Exception) -> Error:
    line = users_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    place = f"{title}, at {line}" if line else title
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        return Error(
            f"{place}: Python branches on a tensor's value, or reads it, and a compiled step "
            f"cannot. {USE_WHERE}."
        )
    if isinstance(error, DynamicOutputShapeException):
        return Error(f"{place}: a shape in {error.func} depends on data. {USE_WHERE}.")
    return Error(
        f"{place}: PyTorch cannot trace it: {type(error).__name__}: {first_lines(error)}\nCheck "
        "that it runs on these inputs, and that it computes with tensors alone."
    )


@contextlib.contextmanager
def _plain_kernels() -> Iterator[None]:
    """Turns off the fused kernels of a CPU, and the shortcuts that libraries take on real data."""
    with (
        # The forward of flash attention decomposes, and then no longer suits its backward.
        sdpa_kernel(SDPBackend.MATH),
        mock.patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),  # pyright: ignore[reportArgumentType]
        torch.inference_mode(False),
        # It would log a traceback for each error that is then raised.
        mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        # Otherwise the gradient of a write through a view is written with as_strided.
        torch.autograd.grad_mode._force_original_view_tracking(True),
        enable_python_dispatcher(),
        pre_autograd_decompositions(),
    ):
        yield


class _Rewrites(TorchFunctionMode):
    """Rewrites the calls that would reach past the trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == cast(Any, torch.Tensor.data).__set__:
            # `weight.data = x` would replace the real tensor's memory, so it becomes a copy.
            target, value = args
            if (target.shape, target.dtype) != (value.shape, value.dtype):
                raise ValueError("assigning to .data changes a tensor's shape or type")
            target.data.copy_(value.detach())
            return None
        kwargs, keyword = (
            dict(kwargs or {}),
            _FACTORS.get(getattr(func, "__name__", "").rstrip("_")),
        )
        if func is torch.nn.functional.scaled_dot_product_attention and kwargs.get("enable_gqa"):
            return grouped_attention(*args, **kwargs)
        is_real_stft = func is torch.stft and kwargs.get("return_complex") is False
        if is_real_stft and not kwargs.get("align_to_window"):
            return real_stft(*args, **kwargs)
        if len(args) > 1 and torch.is_tensor(kwargs.get(keyword)):
            # An optimizer passes a learning rate there, which PyTorch would read into Python.
            args = args[0], args[1] * kwargs.pop(keyword), *args[2:]
        return func(*args, **kwargs)


@contextlib.contextmanager
def _following_modules(recorder: Recorder) -> Iterator[None]:
    slots, exits, borrowed = recorder.slots, [], set()

    def enter(module: torch.nn.Module, _: Any) -> None:
        if module not in slots:
            slots.add_module(module, type(module).__name__)
            if not module.state_dict():
                borrowed.add(module)
        # A function in the form of a module belongs to the layer that calls it.
        caller = recorder.layers[-1] if module in borrowed and recorder.layers else ""
        recorder.layers.append(caller or slots.paths[id(module)])
        averages = isinstance(module, _BatchNorm) and module.momentum is None
        tracks = averages and module.training and module.track_running_stats
        exits.append(_begin_cumulative_average(module) if tracks else None)

    def leave(*_: Any) -> None:
        if finish := exits.pop():
            finish()
        recorder.layers.pop()

    with (
        module_hooks.register_module_forward_pre_hook(enter),
        module_hooks.register_module_forward_hook(leave, always_call=True),
    ):
        yield


def _begin_cumulative_average(norm: Any) -> Callable[[], None]:
    """Without a momentum, batch norm would read its count of batches into Python."""
    before = norm.running_mean.clone(), norm.running_var.clone()
    norm.momentum = 1.0

    def finish() -> None:
        norm.momentum = None
        for old, new in zip(before, (norm.running_mean, norm.running_var)):
            new.data.copy_(old + (new - old) / norm.num_batches_tracked)

    return finish
