"""Traces one call of a step: its gradients, its optimizers and what it leaves for the host."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from estimator_api.pytorch.context import Backend
from estimator_api.pytorch.wafer import stock_optimizers
from estimator_api.pytorch.wafer.arguments import Call, is_leaf, outer_variables
from estimator_api.pytorch.wafer.outer_state import OuterState
from frontends.torch.capture import capture
from frontends.torch.nesting import leaves, map_leaves
from frontends.torch.recorder import Recorder, is_traced
from frontends.torch.slots import Slots
from wafer_model.errors import Error

_NUMBERS = {torch.SymFloat: torch.float32, torch.SymInt: torch.int64, torch.SymBool: torch.bool}
Tensors = Mapping[str, torch.Tensor]
HostCall = tuple[Callable[..., Any], Any, Any]


@dataclass(frozen=True, slots=True)
class _Output:
    """Stands where the step had a traced tensor."""

    name: str
    # Whether the step had taken the number out of it, with `item`.
    is_number: bool = False


def _is_value(x: Any) -> bool:
    return isinstance(x, (torch.Tensor, *_NUMBERS))


def _filled(template: Any, outputs: Tensors, stop: Callable[[Any], bool]) -> Any:
    def fill(_: str, x: Any) -> Any:
        if not isinstance(x, _Output):
            return x
        return outputs[x.name].item() if x.is_number else outputs[x.name]

    return map_leaves(fill, template, "", lambda x: isinstance(x, _Output) or stop(x))


class Recording:
    """`graph` takes the call's inputs, the gradients from earlier calls, and learning rates."""

    def __init__(self, backend: Backend, call: Call) -> None:
        self._backend, self._call, self.title = backend, call, call.title
        self.calls: list[HostCall] = []
        # The parameter groups whose rate is a Python number, by the input that it feeds.
        self._rates: dict[str, dict[str, Any]] = {}
        self._fed_gradients: dict[str, torch.Tensor] = {}
        self._left_gradients: dict[torch.Tensor, _Output | None] = {}
        self._written_inputs: dict[str, _Output] = {}
        self._modes: dict[torch.nn.Module, bool] = {}
        self._cleared: set[torch.Tensor] = set()
        self._stepped: set[torch.Tensor] = set()
        self._scheduled: set[Any] = set()
        self._undamped: list[dict[str, Any]] = []
        self._rate_inputs: dict[int, torch.Tensor] = {}
        self._outputs: dict[str, torch.Tensor] = {}
        self._result: Any = None
        self._traced = False
        # Set where the step is right only for its first call.
        self.once = False
        self._slots, self._names = Slots(), {}
        self._add_models()
        for optimizer in list(backend.optimizers):
            self._add_optimizer(optimizer)
        outer, backend.recording = outer_variables(call.function), self
        self._outer_state = OuterState([*outer.values(), *call.objects], self._slots.holds)
        try:
            self.graph = capture(self.title, self._record, self._slots, training=True)
        finally:
            backend.recording = None
            self._outer_state.remove_traced()
        self.once |= self._outer_state.is_growing
        for name, value in outer_variables(call.function).items():
            if is_traced(value) and value is not outer.get(name):
                raise Error(
                    f"{self.title}: it assigns a tensor to the outer variable {name}, which only "
                    "the trace would do. Return the tensor, or write it in place with copy_."
                )
        self._outer = {name: x for name, x in outer.items() if torch.is_tensor(x)}
        self._gradients = self._gradient_states()
        self._set_modes()
        self._slots.renew()

    def _add_models(self) -> None:
        for number, model in enumerate(self._backend.models):
            self._slots.add_module(model, f"model_{number}" if number else "")
        for metric in self._backend.metrics:
            self._slots.add_module(metric, str(metric.name))
        for name, tensor in self._slots.tensors():
            self._names.setdefault(tensor, name)

    def _name_of(self, parameter: torch.Tensor) -> str:
        return self._names.setdefault(parameter, f"parameter_{len(self._names)}")

    def _add_optimizer(self, optimizer: Any) -> None:
        self._backend.optimizers[optimizer] = None
        self._slots.add("optimizer", optimizer.state)
        self._slots.add("optimizer", optimizer.param_groups)
        for number, group in enumerate(optimizer.param_groups):
            self._slots.add(f"optimizer.{number}", group)
        for parameter, state in optimizer.state.items():
            self._slots.add(self._name_of(parameter), state)

    def _gradient_states(self) -> list[tuple[int, bool, bool]]:
        return [(id(x), x.requires_grad, x.grad is None) for x in self._backend.parameters()]

    def _set_modes(self) -> None:
        for module, training in self._modes.items():
            module.training = training

    def is_current(self) -> bool:
        """Whether the Python objects that the trace went through are as they were."""
        outer = outer_variables(self._call.function)
        if any(outer.get(name) is not x for name, x in self._outer.items()):
            return False
        rates = {id(group) for group in self._rates.values()}
        for change in self._slots.rebindings():
            if type(change.old) is type(change.new) is float:
                is_fed = id(change.container) in rates and change.name.endswith(".lr")
                if is_fed or change.old == change.new:
                    continue
            return False
        return self._outer_state.is_current() and self._gradient_states() == self._gradients

    def _keep(self, root: str, tree: Any, stop: Callable[[Any], bool] = is_leaf) -> Any:
        """Makes the traced tensors in a tree outputs of the step."""

        def note(path: str, x: Any) -> Any:
            if dtype := _NUMBERS.get(type(x)):
                self._outputs[path] = torch.scalar_tensor(x, dtype=dtype)
                return _Output(path, is_number=True)
            if not is_traced(x):
                return x
            self._outputs[path] = x
            return _Output(path)

        return map_leaves(note, tree, root, stop)

    def _record(self, recorder: Recorder) -> Tensors:
        self._recorder = recorder
        inputs = {k: recorder.input(k, x.shape, x.dtype) for k, x in self._call.inputs.items()}
        if self._traced:
            # The capture goes through a step twice, if the first time left tensors behind.
            with mock.patch.object(self, "calls", []), self._watching_optimizers():
                self._scheduled.clear()
                again = leaves(self._call.with_inputs(inputs), "output")
                again |= leaves(self.calls, "closure", is_leaf)
            return {name: x for name, x in again.items() if is_traced(x)}
        self._traced, starts = True, {name: recorder.node_of(x) for name, x in inputs.items()}
        for parameter in self._backend.parameters():
            if parameter.grad is not None:
                name = f"gradient/{self._name_of(parameter)}"
                self._fed_gradients[name] = parameter
                parameter.grad = recorder.input(name, parameter.shape, parameter.dtype)
        modes = {x: x.training for model in self._backend.models for x in model.modules()}
        with self._watching_optimizers():
            result = self._call.with_inputs(inputs)
        self._modes = {x: x.training for x, before in modes.items() if x.training != before}
        self.calls += [(assign, (x,), {}) for assign, x in self._outer_state.collect(recorder)]
        self._result = self._keep("output", result, _is_value)
        self.calls = [
            (function, *self._keep(f"closure_{number}", arguments))
            for number, (function, *arguments) in enumerate(self.calls)
        ]
        for name, x in inputs.items():
            if recorder.node_of(x) is not starts[name]:
                self._written_inputs[name] = self._keep(f"written/{name}", x)
        self._keep_gradients(recorder)
        # Tensors whose values Python has read, and which the graph therefore need not name.
        self.specialized_on = [held.tensor for held in recorder.specialized_on]
        return self._outputs

    def _keep_gradients(self, recorder: Recorder) -> None:
        """Gradients come back to the host, but for those that the step clears and then applies."""
        used = [held.tensor for held in recorder.graph.held if held.tensor.is_leaf]
        for parameter in dict.fromkeys([*self._backend.parameters(), *used]):
            spent = parameter in self._cleared and parameter in self._stepped
            name = f"new_gradient/{self._name_of(parameter)}"
            if parameter.grad is None or is_traced(parameter.grad):
                self._left_gradients[parameter] = (
                    None if spent else self._keep(name, parameter.grad)
                )

    @contextlib.contextmanager
    def _watching_optimizers(self) -> Iterator[None]:
        def noting(zero_grad: Any, parameters_of: Any) -> Any:
            def clear(owner: Any, *args: Any, **kwargs: Any) -> None:
                self._cleared.update(parameters := list(parameters_of(owner)))
                self._stepped.difference_update(parameters)
                zero_grad(owner, *args, **kwargs)

            return clear

        def deferred(step: Any) -> Any:
            def defer(scheduler: Any, *args: Any, **kwargs: Any) -> None:
                self._scheduled.add(scheduler.optimizer)
                self.calls.append((functools.partial(step, scheduler), args, kwargs))

            return defer

        owners = {
            torch.optim.Optimizer: stock_optimizers.parameters_of,
            torch.nn.Module: torch.nn.Module.parameters,
        }
        with contextlib.ExitStack() as stack:
            for kind, parameters_of in owners.items():
                clear = noting(kind.zero_grad, parameters_of)
                stack.enter_context(mock.patch.object(kind, "zero_grad", clear))
            # PyTorch's schedulers compute in Python, so they run on the host between steps.
            for kind in stock_optimizers.scheduler_classes():
                stack.enter_context(mock.patch.object(kind, "step", deferred(kind.step)))
            stack.enter_context(register_optimizer_step_pre_hook(self._before))
            stack.enter_context(register_optimizer_step_post_hook(self._after))
            yield

    def make_state(self, optimizer: Any) -> None:
        """PyTorch's optimizers make their state in their first step, and a program needs it now."""
        self._undamped += stock_optimizers.make_state(optimizer)
        self._slots.renew(optimizer.state, *optimizer.state.values())
        self._add_optimizer(optimizer)

    def _before(self, optimizer: Any, *_: Any) -> None:
        if optimizer in self._scheduled:
            raise Error(
                f"{self.title}: it steps a scheduler before its optimizer. Swap the two calls."
            )
        self.make_state(optimizer)
        self._stepped.update(stock_optimizers.parameters_of(optimizer))
        self._settings = [dict(group) for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group |= {key: False for key in ("foreach", "fused", "capturable") if key in group}
            if type(group.get("lr")) is float:
                group["lr"] = self._rate_input(group)
            if group.get("dampening") and any(group is x for x in self._undamped):
                group["dampening"], self.once = 0, True

    def _rate_input(self, group: dict[str, Any]) -> torch.Tensor:
        if id(group) not in self._rate_inputs:
            self._rates[name := f"learning_rate_{len(self._rates)}"] = group
            self._rate_inputs[id(group)] = self._recorder.input(name, (), torch.float32)
        return self._rate_inputs[id(group)]

    def _after(self, optimizer: Any, *_: Any) -> None:
        for group, settings in zip(optimizer.param_groups, self._settings):
            group |= settings

    def feeds(self) -> dict[str, torch.Tensor]:
        """The inputs besides the call's own."""
        rates = {
            name: torch.tensor(group["lr"], dtype=torch.float32)
            for name, group in self._rates.items()
        }
        gradients: Any = {name: x.grad for name, x in self._fed_gradients.items()}
        return rates | gradients

    def finish(self, call: Call, outputs: Tensors) -> Any:
        """Does on the host what the step's Python did, and gives its result."""
        for parameter, output in self._left_gradients.items():
            parameter.grad = output and outputs[output.name]
        for name, output in self._written_inputs.items():
            call.inputs[name].detach().copy_(outputs[output.name])
        self._set_modes()
        for function, *arguments in self.calls:
            args, kwargs = _filled(arguments, outputs, is_leaf)
            function(*args, **kwargs)
        return self.result(outputs)

    def result(self, outputs: Tensors) -> Any:
        return _filled(self._result, outputs, torch.is_tensor)
