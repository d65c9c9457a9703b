"""The model that a tool works on, with the settings and inputs that a snapshot brings along."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wafer_model.errors import Error
from wafer_model.target import WSE2
from waferc.compiler.job import Job, Source
from waferc.compiler.models import import_model
from waferc.compiler.snapshot import is_snapshot, read_snapshot

_OF_IMPORT = ("example_inputs", "dims", "shapes", "bind", "weights", "state", "no_weights")


class Subject(NamedTuple):
    job: Job
    source: Source
    feeds: Mapping[str, np.ndarray]


def subject_of(model: Any, options: Mapping[str, Any], examples: Any = None) -> Subject:
    """`options` are keywords of `waferc.compile`, and win over a snapshot's own.

    `examples` give the inputs' sizes if no option does.
    """
    job, feeds = Job(WSE2), {}
    if unknown := sorted(set(options) - {*_OF_IMPORT, *vars(job)}):
        raise Error(f"{unknown[0]} is no option here. Use {', '.join([*vars(job), *_OF_IMPORT])}.")
    if isinstance(model, str | os.PathLike) and is_snapshot(Path(model)):
        snapshot = read_snapshot(Path(model))
        job, feeds, model = snapshot.job, snapshot.feeds, snapshot.model()
    given = {key: value for key, value in options.items() if key not in _OF_IMPORT}
    if options.get("example_inputs") is None and not (options.get("dims") or options.get("shapes")):
        options = {**options, "example_inputs": examples}
    source = functools.partial(import_model, model, *map(options.get, _OF_IMPORT))
    return Subject(job.updated(given), source, feeds)
