"""The loop over steps."""

import collections
import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any

from estimator_api.loop.messages import log
from estimator_api.pytorch.backends import csx
from estimator_api.pytorch.context import Backend, current_backend
from estimator_api.pytorch.utils.data import workers
from estimator_api.pytorch.utils.data.loader import DataLoader
from estimator_api.pytorch.wafer.programs import Programs
from frontends.torch.nesting import map_leaves
from passes.options import parse_option
from wafer_model.errors import Error


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Real) or float(value) % 1 or float(value) < least:
        raise Error(f"DataExecutor: {name} is {value!r}. Give a whole number of {least} or more.")
    return int(float(value))


class DataExecutor:
    """Gives `num_steps` batches, starting the loader again where it ends.

    Closures run after every `activation_steps` steps, and after checkpoint steps and the last one.
    """

    def __init__(
        self,
        dataloader: DataLoader,
        num_steps: int | None = None,
        checkpoint_steps: int | None = None,
        activation_steps: int | None = None,
        profiler_activities: Any = None,
        micro_batch_size: int | str | None = "auto",
    ) -> None:
        if not isinstance(dataloader, DataLoader):
            raise Error(
                f"DataExecutor: a {type(dataloader).__name__} is given as the loader. Wrap the "
                "function that makes it in cstorch.utils.data.DataLoader."
            )
        if profiler_activities:
            raise Error("DataExecutor: there is no profiler. Read the report in artifact_dir.")
        self.dataloader = dataloader
        self.backend: Backend = current_backend()
        if not self.backend.is_e2e_execution:
            num_steps = 1
        elif num_steps is None:
            if not hasattr(dataloader.dataloader, "__len__"):
                raise Error("DataExecutor: the input has no length. Give num_steps.")
            num_steps = len(dataloader)
        self.num_steps = _count("num_steps", num_steps, 1)
        self._checkpoint_steps = _count("checkpoint_steps", checkpoint_steps or 0, 0)
        self._activation_steps = _count("activation_steps", activation_steps or 1, 1)
        sizes = (
            parse_option("micro_batch", micro_batch_size, "DataExecutor: micro_batch_size"),
            parse_option("micro_batch", csx.performance.micro_batch_size, "micro_batch_size"),
        )
        self._options = next(({"micro_batch": x} for x in sizes if x != "auto"), {})
        self.artifact_dir = self.backend.artifact_dir
        self.closures: collections.deque[Callable[[], Any]] = collections.deque()
        self.iteration = 0

    def __len__(self) -> int:
        return self.num_steps

    @property
    def user_iteration(self) -> int:
        return self.iteration + 1

    @property
    def is_initial_step(self) -> bool:
        return self.iteration == 0

    @property
    def on_final_iteration(self) -> bool:
        return self.user_iteration == self.num_steps

    def _every(self, steps: int) -> bool:
        return bool(steps) and (self.user_iteration % steps == 0 or self.on_final_iteration)

    @property
    def is_checkpoint_step(self) -> bool:
        return self._every(self._checkpoint_steps)

    @functools.cached_property
    def programs(self) -> Programs:
        return Programs(self.backend, self._options)

    def __iter__(self) -> Iterator[Any]:
        workers.begin()
        backend, batches = self.backend, self.dataloader.cycle()
        backend.prepare()
        backend.executors.append(self)
        try:
            with contextlib.closing(batches):
                for iteration, batch in zip(range(self.num_steps), batches):
                    self.iteration = iteration
                    yield map_leaves(lambda _, x: x.cuda(), batch) if backend.is_gpu else batch
                    self._run_closures()
        finally:
            backend.executors.remove(self)
            if self.closures and self.is_checkpoint_step:
                log.warning("The loop was left in a checkpoint step, before its closures ran.")
            self.closures.clear()
            if programs := vars(self).pop("programs", None):
                programs.close()

    def _run_closures(self) -> None:
        due = self._every(self._activation_steps) or self.is_checkpoint_step
        while self.closures and due and self.backend.is_e2e_execution:
            self.closures.popleft()()
        self.closures.clear()
