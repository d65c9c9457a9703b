"""Batches from an input_fn, and the position that lets a run resume."""

import functools
import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np

from estimator_api.loop.messages import describe_failure, log
from frontends.extras import comes_from
from frontends.trees import named_leaves
from wafer_model.errors import Error

NO_BATCHES = "input_fn: it gave no batches. Check its data and its batch size."


@dataclass(frozen=True)
class Batch:
    """Trees of NumPy arrays."""

    features: Any
    labels: Any = None
    # (worker, number) if a worker took the arrays straight to the system. These are then blanks.
    ticket: tuple[int, int] | None = None

    @property
    def tree(self) -> dict[str, Any]:
        return {"features": self.features, "labels": self.labels}

    @functools.cached_property
    def feeds(self) -> dict[str, np.ndarray]:
        # Most batches are two plain arrays, and walking a tree would show in every step's time.
        if type(self.features) is type(self.labels) is np.ndarray:
            return self.tree
        return named_leaves(self.tree)

    @functools.cached_property
    def size(self) -> int:
        return next((len(array) for array in self.feeds.values() if array.ndim), 1)

    @functools.cached_property
    def signature(self) -> tuple[Any, ...]:
        return tuple((name, array.shape, array.dtype) for name, array in self.feeds.items())

    def unlike(self, other: "Batch") -> str:
        """Its arrays whose name, shape or type the other batch lacks."""
        own = [x for x in self.signature if x not in other.signature] or self.signature
        return ", ".join(f"{name} {dtype}{list(shape)}" for name, shape, dtype in own)

    def digest(self) -> str:
        contents = b"".join(array.tobytes() for array in self.feeds.values())
        return hashlib.sha256(contents).hexdigest()[:16]


@dataclass(frozen=True)
class Position:
    """How far one pass over the input has come."""

    batches: int = 0
    # What tf.data shuffles this pass with.
    seed: int = 0
    # The digest of the pass's first batch. Another input starts differently.
    first_batch: str = ""
    # The batches from each shard, where workers read an input in shards.
    shards: Sequence[int] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shards", tuple(self.shards))


class InputSource(Protocol):
    """Where batches come from. After each batch, `position` is where to resume."""

    position: Position
    # Whether the batches come from tf.data, which hints at the model's framework.
    from_tensorflow: bool

    def batches(self, start: Position) -> Iterator[Batch]: ...


class InputError(Error):
    """The input failed. The steps already taken are sound."""


class LocalInput:
    """Runs input_fn in this process. It resumes by reading past the batches already used."""

    def __init__(self, open_dataset: Callable[[int], Any], with_labels: bool = True) -> None:
        self._open_dataset, self._with_labels = open_dataset, with_labels
        self.position = Position()
        self.from_tensorflow = False

    def batches(self, start: Position) -> Iterator[Batch]:
        batches = self.read(start.seed)
        first = next(batches, None)
        if first is None:
            raise InputError(NO_BATCHES)
        digest, skip = first.digest(), start.batches
        if skip and digest != start.first_batch:
            log.info("input_fn starts differently from the checkpoint's, so no batch is skipped")
            skip = 0
        self.position = Position(skip, start.seed, digest)
        for batch in itertools.islice(itertools.chain([first], batches), skip, None):
            self.position = Position(self.position.batches + 1, start.seed, digest)
            yield batch

    def read(self, seed: int) -> Iterator[Batch]:
        try:
            seeded = _seed_tensorflow(seed)
            dataset = None if seeded else self._open_dataset(seed)
            if seeded or _seed_tensorflow(seed):  # input_fn itself may have imported TensorFlow.
                from estimator_api.tf.inputs import open_input

                dataset = open_input(self._open_dataset, seed)
            self.from_tensorflow = comes_from(dataset, "tensorflow", "estimator_api")
            for item in _items(dataset):
                batch = self._batch(item)
                if batch.size:
                    yield batch
        except Exception as error:
            raise InputError(describe_failure("input_fn", error)) from error

    def _batch(self, item: Any) -> Batch:
        paired = isinstance(item, tuple | list) and not hasattr(item, "_fields")
        if paired and len(item) not in (1, 2):
            raise Error(
                f"a batch has {len(item)} parts. Give (features, labels); each may be a dict."
            )
        parts = (item if self._with_labels else item[:1]) if paired else [item]
        batch = Batch(*map(_as_arrays, parts))
        if not batch.feeds:
            raise Error("a batch holds no arrays. Give (features, labels).")
        for name, array in batch.feeds.items():
            if array.dtype.kind in "OUS":
                raise Error(f"{name} holds {array.dtype} values. Turn them into numbers first.")
        return batch


def _seed_tensorflow(seed: int) -> bool:
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.random.set_seed(seed)
    return tensorflow is not None


def _as_arrays(part: Any) -> Any:
    if type(part) is np.ndarray:
        return _native(part)
    return jax.tree.map(lambda x: _native(np.asarray(x)), part, is_leaf=_is_number_list)


def _native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _is_number_list(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, int | float | np.generic) or _is_number_list(item) for item in value
    )


def _items(dataset: Any) -> Iterable[Any]:
    if hasattr(dataset, "as_numpy_iterator"):
        return dataset.as_numpy_iterator()
    parts = dataset if isinstance(dataset, tuple) else [dataset]
    lone_batch = any(hasattr(part, "shape") or isinstance(part, Mapping) for part in parts)
    if lone_batch or not (isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")):
        raise Error(
            f"it returned a {type(dataset).__name__}. Return a tf.data.Dataset or an iterable of "
            "batches, such as [(features, labels)]."
        )
    return dataset
