"""Batches from an input function, pass after pass, and the position that lets a run resume."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Protocol, runtime_checkable

import torch

from estimator_api.loop.inputs import NO_BATCHES
from estimator_api.pytorch.utils.data import workers
from wafer_model.errors import Error


@runtime_checkable
class RestartableDataLoader(Protocol):
    """An input that keeps its own position."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    def aggregate_state_dict(self, worker_states: list[dict[str, Any]]) -> dict[str, Any]: ...

    def deaggregate_state_dict(self, aggregated_state_dict: dict[str, Any]) -> dict[str, Any]: ...


class DataLoader:
    """`input_fn(*args, **kwargs)` gives the batches: a PyTorch DataLoader, or any iterable."""

    def __init__(self, input_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if not callable(input_fn):
            raise Error(
                f"DataLoader: a {type(input_fn).__name__} is no function. Give one that returns "
                "the batches."
            )
        self._open = functools.partial(input_fn, *args, **kwargs)
        self._number = workers.register(self._source)
        # How many batches this pass has given, and the random state that it began with.
        self._position: dict[str, Any] = {"batches": 0, "random": []}
        self._resuming = False

    @functools.cached_property
    def dataloader(self) -> Any:
        found = self._open()
        if not (isinstance(found, Iterable) or hasattr(found, "__getitem__")):
            raise Error(f"input_fn: it returned a {type(found).__name__}. Return the batches.")
        return found

    def _source(self) -> Any:
        """What a new pass reads. An iterator serves only one."""
        source = self.dataloader
        if isinstance(source, Iterator) and not self.is_restartable:
            del self.dataloader
        return source

    @property
    def is_restartable(self) -> bool:
        return isinstance(self.dataloader, RestartableDataLoader)

    def __len__(self) -> int:
        return len(self.dataloader)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source())

    def state_dict(self) -> dict[str, Any]:
        if self.is_restartable:
            return self.dataloader.aggregate_state_dict([self.dataloader.state_dict()])
        return dict(self._position)

    def load_state_dict(self, state_dict: dict[str, Any], strict: bool = True) -> None:
        """The next executor goes on from there."""
        if self.is_restartable:
            self.dataloader.load_state_dict(self.dataloader.deaggregate_state_dict(state_dict))
        elif state_dict.keys() == self._position.keys():
            self._position, self._resuming = dict(state_dict), bool(state_dict["batches"])
        else:
            raise Error("DataLoader: this state is another loader's. Give that of state_dict().")

    def _generators(self) -> list[torch.Generator]:
        owners = self.dataloader, getattr(self.dataloader, "sampler", None)
        own = (getattr(owner, "generator", None) for owner in owners)
        return [torch.default_generator, *(x for x in own if isinstance(x, torch.Generator))]

    def _read(self, skip: int) -> Iterator[Any]:
        if not self.is_restartable and workers.can_read(self._number):
            return workers.read(self._number, self._source(), skip)
        return itertools.islice(self, skip, None)

    def _resumed(self) -> Iterator[Any]:
        """Shuffles as the interrupted pass did, and reads past the batches that it used."""
        self._resuming, now = False, torch.get_rng_state()
        for generator, state in zip(self._generators(), self._position["random"]):
            generator.set_state(state)
        batches = self._read(self._position["batches"] - 1)
        next(batches, None)
        torch.set_rng_state(now)
        return batches

    def cycle(self) -> Generator[Any, None, None]:
        while True:
            # A restartable input may have been loaded at its very end.
            may_be_empty = self._resuming or (self.is_restartable and not self._position["random"])
            if self._resuming:
                batches = self._resumed()
            else:
                self._position = {
                    "batches": 0,
                    "random": [x.get_state() for x in self._generators()],
                }
                batches = self._read(0)
            for batch in batches:
                self._position["batches"] += 1
                yield batch
            if not (self._position["batches"] or may_be_empty):
                raise Error(NO_BATCHES)
