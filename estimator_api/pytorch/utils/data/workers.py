"""Under `csrun_wse`, the other tasks read the batches for the chief.

For a PyTorch DataLoader the chief samples, and each worker fetches its share of the batches. Any
other input is read by every worker, which keeps its share. The order is that of a single task.
"""

import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from torch.utils import data

from estimator_api.cluster.roles import chief_of, worker_of
from estimator_api.cluster.shards import MergedInput
from estimator_api.cluster.task import Task, current_task
from estimator_api.loop.input_function import InputContext, InputFunction
from estimator_api.loop.inputs import Position
from estimator_api.loop.messages import log
from estimator_api.spec import ModeKeys
from frontends.torch.tensors import from_numpy, to_numpy
from wafer_model.files import write_atomically

# All tasks run one script, so they number the loaders alike until the workers begin to serve.
_sources: list[Callable[[], Any]] = []
_serving: list[Task] = []


def register(source: Callable[[], Any]) -> int | None:
    """The loader's number, if workers know it too."""
    if _serving or not current_task():
        return None
    _sources.append(source)
    return len(_sources) - 1


def begin() -> None:
    """In a worker, serves all of the chief's passes and exits."""
    if _serving or not (task := current_task()):
        return
    _serving.append(task)
    if not task.index:
        chief_of(task)
        return
    functions = {
        f"{kind.__name__} {number}": InputFunction(
            functools.partial(kind, number), ModeKeys.EVAL, {}
        )
        for number in range(len(_sources))
        for kind in (_share, _whole)
    }
    try:
        worker_of(task).follow_to_the_end(functions)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def can_read(number: int | None) -> bool:
    if _serving and not (number is not None and chief_of(_serving[0]).followed):
        log.info("The workers lack this loader or are busy with another, so the chief reads it")
        return False
    return bool(_serving)


def read(number: Any, source: Any, skip: int) -> Iterator[Any]:
    chief = chief_of(_serving[0])
    if sampled := _is_sampled(source):
        # PyTorch's own iterator draws the same random numbers as it would in a single task.
        indices = data.DataLoader(
            _Indices(),
            None,
            sampler=source.batch_sampler,
            collate_fn=list,
            generator=source.generator,
        )
        batches = [np.asarray(batch).tolist() for batch in indices][skip:]
        if not batches:
            return
        write_atomically(_indices_file(number), json.dumps(batches).encode())
    with torch.random.fork_rng([], enabled=sampled):
        seed = int(torch.randint(2**31, ()))
    kind, chief.followed = _share if sampled else _whole, False
    merged = MergedInput(chief.streams, chief.workers, f"{kind.__name__} {number}", sampled)
    try:
        for count, batch in enumerate(merged.batches(Position(0, seed))):
            if sampled or count >= skip:
                yield jax.tree.map(from_numpy, batch.features)
    finally:
        chief.followed = True


class _Indices(data.Dataset[Any]):
    def __getitem__(self, index: Any) -> Any:
        return index


def _is_sampled(source: Any) -> bool:
    if not isinstance(source, data.DataLoader) or isinstance(source.dataset, data.IterableDataset):
        return False
    return isinstance(source.batch_sampler, Sized) and isinstance(source.sampler, Sized)


def _indices_file(number: int) -> Path:
    return _serving[0].folder / f"indices-{number}.json"


def _share(number: int, input_context: InputContext) -> Iterator[Any]:
    source, batches = _sources[number](), json.loads(_indices_file(number).read_bytes())
    # Otherwise all workers would augment their samples with the same random numbers.
    torch.manual_seed(input_context.seed + input_context.index)
    own = data.DataLoader(
        source.dataset,
        batch_sampler=batches[input_context.index :: input_context.count],
        collate_fn=source.collate_fn,
        num_workers=source.num_workers,
        worker_init_fn=source.worker_init_fn,
    )
    return ((_as_arrays(batch),) for batch in own)


def _whole(number: int) -> Iterator[Any]:
    return ((_as_arrays(batch),) for batch in _sources[number]())


def _as_arrays(tree: Any) -> Any:
    def converted(x: Any) -> Any:
        if isinstance(x, Mapping):
            return {key: _as_arrays(part) for key, part in x.items()}
        return to_numpy(x) if torch.is_tensor(x) else x

    return jax.tree.map(converted, tree, is_leaf=lambda x: isinstance(x, Mapping))
