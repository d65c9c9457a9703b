"""A step's first state: from a checkpoint, from warm-start values, or fresh."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from estimator_api.capture.steps import GLOBAL_STEP, Arrays, Step
from estimator_api.loop.messages import describe_failure, log
from estimator_api.sparse.masks import is_mask_state
from estimator_api.storage import checkpoints
from estimator_api.storage.checkpoints import Checkpoint
from wafer_model.errors import Error
from wafer_model.spelling import suggestion


@dataclass(frozen=True)
class WarmStartSettings:
    """The model's variables whose names match come along, moving statistics included."""

    ckpt_to_initialize_from: str | os.PathLike[str]
    # One regular expression or several, each matched from the start of a name.
    vars_to_warm_start: str | Sequence[str] | None = ".*"
    var_name_to_prev_var_name: Mapping[str, str] | None = None
    # Whether the optimizer's slots and the global step may match too.
    include_optimizer: bool = False


WarmStart = Mapping[str, Any] | WarmStartSettings | str | os.PathLike[str]


def restored_state(step: Step, checkpoint: Checkpoint) -> Arrays:
    saved = checkpoint.variables
    # The seed is made when first needed, so dropout can be turned on in the middle of a run.
    needed = [name for name, v in step.variables.items() if not (v.local or v.random or v.added)]
    if missing := [name for name in needed if name not in saved]:
        raise Error(
            f"{checkpoint.path}: it lacks {len(missing)} of the model's variables, such as "
            f"{missing[0]!r}. After changing the model or the optimizer, use a new model_dir with "
            "warm_start_from."
        )
    known = {name: value for name, value in saved.items() if name in step.variables}
    stale = [name for name in saved if is_mask_state(name) and name not in known]
    if stale and step.mode == "train":
        log.warning("%s: this run does not keep %r, so it is dropped", checkpoint.path, stale[0])
        saved = {name: value for name, value in saved.items() if name not in stale}
    return saved | _initialize(step, known, str(checkpoint.path))


def fresh_state(step: Step, source: WarmStart | None) -> Arrays:
    if source is None:
        return _initialize(step, {}, "")
    if isinstance(source, Mapping):
        known = {name: value for name, value in source.items() if name in step.variables}
        # Other modes have fewer variables than training has.
        for name in source.keys() - known.keys() if step.mode == "train" else ():
            hint = suggestion(name, step.variables)
            raise Error(f"warm_start_from: the model has no variable {name!r}. {hint}")
    elif isinstance(source, WarmStartSettings):
        known = _from_checkpoint(step, source)
    elif isinstance(source, str | os.PathLike):
        known = _from_checkpoint(step, WarmStartSettings(source))
    else:
        kind = type(source).__name__
        raise Error(f"warm_start_from: a {kind} holds no weights. Give a dict or a checkpoint.")
    log.info("Warm start sets %d variables", len(known))
    return _initialize(step, known, "warm_start_from")


def _from_checkpoint(step: Step, settings: WarmStartSettings) -> Arrays:
    saved = checkpoints.locate(settings.ckpt_to_initialize_from).variables
    wanted, renamed = settings.vars_to_warm_start, settings.var_name_to_prev_var_name or {}
    if wanted is None:  # As in TensorFlow: only those that are named.
        wanted = [f"{re.escape(name)}$" for name in renamed]
    try:
        patterns = [re.compile(text) for text in ([wanted] if isinstance(wanted, str) else wanted)]
    except re.error as error:
        raise Error(f"vars_to_warm_start: {error}. Give regular expressions.") from None
    for name in renamed.values():
        if name not in saved:
            raise Error(
                f"warm_start_from: the checkpoint has no {name!r}. {suggestion(name, saved)}"
            )
    chosen = [
        name
        for name, variable in step.variables.items()
        if not (variable.local or variable.random)
        and (settings.include_optimizer or not (variable.optimizer or name == GLOBAL_STEP))
        # TensorFlow's names end in ":0", and patterns written for it may count on that.
        and any(pattern.match(name) or pattern.match(f"{name}:0") for pattern in patterns)
    ]
    known = {name: saved[old] for name in chosen if (old := renamed.get(name, name)) in saved}
    if not known:
        raise Error(
            f"warm_start_from: no variable that matches {wanted!r} is in both the model and the "
            f"checkpoint, which holds {', '.join(list(saved)[:5])}. Change the pattern, or map "
            "names with var_name_to_prev_var_name."
        )
    if fresh := [name for name in chosen if name not in known]:
        log.warning("Not in the warm-start checkpoint, so left fresh: %s", ", ".join(fresh))
    return known


def _initialize(step: Step, known: Mapping[str, Any], source: str) -> Arrays:
    values = {}
    for name, value in known.items():
        variable = step.variables[name]
        if np.shape(value) != variable.shape:
            raise Error(
                f"{source}: {name!r} has shape {list(np.shape(value))}, and the model's is "
                f"{list(variable.shape)}. Match the model's sizes, or start in a new model_dir "
                "and warm-start only the variables that fit."
            )
        values[name] = np.array(value, variable.dtype)
    try:
        return step.initialize(values)
    except Exception as error:
        raise Error(describe_failure("initializer", error)) from error
