"""Which of a module's layers stand for all of them."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from passes.partition.repeats.periods import LEAST_TURNS

# The first layers may be unlike the others.
_MOST_ODD_LAYERS = 3


class Sample(NamedTuple):
    """The first `traced` of `layers`. The `rest` repeat those, in whole periods."""

    layers: torch.nn.ModuleList
    period: int
    traced: int
    rest: list[torch.nn.Module]

    @contextmanager
    def alone(self) -> Iterator[None]:
        del self.layers[self.traced :]
        try:
            yield
        finally:
            self.layers.extend(self.rest)


def _facts(layer: torch.nn.Module) -> dict[str, Hashable]:
    """All that could change a layer's ops. Floats are data, and cannot."""
    found: dict[str, Hashable] = {}
    for path, part in layer.named_modules():
        found[path] = type(part)
        settings = ((k, x) for k, x in vars(part).items() if isinstance(x, int | str | None))
        found |= {f"{path}:{key}": value for key, value in settings if key != "training"}
    tensors = (*layer.named_parameters(), *layer.named_buffers())
    return found | {name: (x.shape, x.dtype, x.requires_grad) for name, x in tensors}


def _kinds(layers: torch.nn.ModuleList, config: Any) -> list[Hashable]:
    count, facts = len(layers), list(map(_facts, layers))
    keys = dict.fromkeys(key for found in facts for key in found)
    columns = [[found.get(key) for found in facts] for key in keys]
    # Such as `layer_types`.
    lists = (x for x in vars(config).values() if isinstance(x, list | tuple) and len(x) == count)
    columns += [
        [repr(x) for x in found if not isinstance(x, float)] or [""] * count for found in lists
    ]
    numberings = (list(range(first, first + count)) for first in (0, 1))
    for numbering in numberings:
        columns = [column for column in columns if column != numbering]
    return list(zip(*columns))


def sample_of(module: Any) -> Sample | None:
    """None if the layers do not repeat, or are too few to gain by it."""
    config = module.config.get_text_config()
    count = getattr(config, "num_hidden_layers", 0)
    lists = [x for x in module.modules() if isinstance(x, torch.nn.ModuleList) and len(x) == count]
    inner = {id(x) for found in lists[:1] for x in found.modules()}
    if not lists or any(id(x) not in inner for x in lists):
        return None
    kinds = _kinds(lists[0], config)
    for period in range(1, count // LEAST_TURNS + 1):
        for odd in range(_MOST_ODD_LAYERS + 1):
            # One more period lets an end layer differ, as one without an input gradient does.
            traced = odd + (LEAST_TURNS + 1) * period + (count - odd) % period
            if traced <= count and kinds[odd + period :] == kinds[odd:-period]:
                return Sample(lists[0], period, traced, list(lists[0])[traced:])
    return None
