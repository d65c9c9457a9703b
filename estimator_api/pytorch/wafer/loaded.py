"""One trace as a program, and the exchange of state between it and the script's tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from estimator_api.capture.steps import Arrays
from estimator_api.loop.inputs import Batch
from estimator_api.pytorch.context import Backend
from estimator_api.pytorch.wafer import watch
from estimator_api.pytorch.wafer.arguments import Call
from estimator_api.pytorch.wafer.recording import Recording
from frontends.stablehlo import narrowed
from frontends.torch.graph import example
from frontends.torch.importer import RANDOM_SEED, RANDOM_STEP, draws_random_numbers, import_graph
from frontends.torch.tensors import from_numpy, is_weight, to_numpy


class LoadedStep:
    """What the step only reads is a constant, unless the host is known to change it."""

    def __init__(self, backend: Backend, call: Call, options: Mapping[str, Any]) -> None:
        self._backend, self.call = backend, call
        # With sparsity the report follows the weights' zeros, so it needs them.
        self._no_weights = not (backend.is_e2e_execution or backend.sparsities)
        self.recording = Recording(backend, call)
        self._graph = graph = self.recording.graph
        self.mode, self.compile_options = call.title, options
        self.batch = Batch({name: np.broadcast_to(0, x.shape) for name, x in call.inputs.items()})
        self._state = {
            x.name: x.tensor for x in graph.held if x.update or x.tensor in backend.varying
        }
        self._constants = [x.tensor for x in graph.held if x.name not in self._state]
        self._constants += self.recording.specialized_on
        # Each tensor's contents when the program and the host last agreed.
        self._synced = {x: self._contents(x) for x in (*self._state.values(), *self._constants)}
        self._draws = draws_random_numbers(graph)
        self._random = self._random_key()
        self.runner: Any = None
        self.holds_the_state = False

    def _contents(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        unread = tensor.is_meta or (self._no_weights and is_weight(tensor))
        return tensor.shape, tensor.dtype, None if unread else to_numpy(tensor).tobytes()

    def _random_key(self) -> tuple[int, int]:
        return torch.initial_seed() % 2**32, self._backend.random_steps % 2**32

    def module(self, state: Arrays, rename: Callable[[str], str] = str) -> Any:
        return import_graph(self._graph, self._state, self._random, self._no_weights)

    def outdated(self) -> list[torch.Tensor]:
        """The tensors that have changed in a way that this program cannot follow."""
        if self.holds_the_state:
            return []
        watch.end()
        reshaped = [x for x in self._state.values() if (x.shape, x.dtype) != self._synced[x][:2]]
        return reshaped + [x for x in self._constants if self._contents(x) != self._synced[x]]

    def _send(self) -> None:
        changed = {}
        for name, tensor in self._state.items():
            if (now := self._contents(tensor)) != self._synced[tensor]:
                changed[name], self._synced[tensor] = to_numpy(tensor), now
        if changed:
            held = self.runner.get_state()
            self.runner.set_state(
                {name: narrowed(x, name) for name, x in changed.items() if name in held}
            )

    def _fetch(self) -> None:
        self.holds_the_state = False
        written = [x for x in self._graph.held if x.update]
        state = self.runner.get_state() if written else {}
        for held in written:
            held.tensor.data.copy_(from_numpy(state[held.name]))
            self._synced[held.tensor] = self._contents(held.tensor)

    def run(self, feeds: Arrays) -> dict[str, torch.Tensor]:
        shared = False
        if not self.holds_the_state:
            watch.end()
            self._send()
            shared = any(map(watch.has_other_views, self._synced))
            watch.begin(self._synced, self._fetch)
            self.holds_the_state = True
        if self._draws and (key := self._random_key()) != self._random:
            self.runner.set_state(dict(zip((RANDOM_SEED, RANDOM_STEP), map(np.uint32, key))))
        outputs = self.runner.run({port.name: feeds[port.name] for port in self.runner.inputs})
        self._backend.random_steps += self._draws
        self._random = self._random_key()
        if shared:
            watch.end()
        return {name: from_numpy(x) for name, x in outputs.items()}

    def blanks(self) -> dict[str, torch.Tensor]:
        """Outputs of a step that did not run: NaN, or 0 where the type has none."""
        examples = {name: example(node) for name, node in self._graph.outputs.items()}
        return {
            name: torch.full(x.shape, np.nan if x.is_floating_point() else 0, dtype=x.dtype)
            for name, x in examples.items()
        }
