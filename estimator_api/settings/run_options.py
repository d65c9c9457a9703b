"""The flags of a run script, merged with the `runconfig` section of params.yaml."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from estimator_api.config import CSRunConfig
from estimator_api.loop.messages import log
from estimator_api.optimizers import read_optimizer
from estimator_api.params import Section, checked, read_params, sections
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word, closest, suggestion

MODES = ("train", "eval", "predict", "eval_all", "train_and_eval", "validate_only", "compile_only")
_SECTIONS = (
    "runconfig",
    "optimizer",
    "model",
    "sparsity",
    "train_input",
    "eval_input",
    "predict_input",
)
_FLAGS = {
    "mode": f"one of {', '.join(MODES)}",
    "params": "the YAML file of parameters",
    "model_dir": "where checkpoints, events and results go",
    "compile_dir": "where compiles are kept (default: model_dir)",
    "cs_ip": "a system's HOST[:PORT]; 'local' or 0.0.0.0 for the wafer model (default: the host)",
    "target": "the wafer to compile for: wse2, wse3, WxH or a JSON file",
    "execution_mode": "auto, pipelined or streaming",
    "precision": "fp32 or mixed (default: as model.mixed_precision says)",
    "half": "the 16-bit format of mixed precision: fp16, bfloat16 or cbfloat16",
    "replicas": "how many copies of the model share each training batch, or auto",
    "steps": "train this many more steps",
    "max_steps": "train until this step",
    "eval_steps": "evaluate or predict this many batches",
    "checkpoint_path": "the checkpoint to evaluate, predict with, or warm-start from",
    "device": "cpu or gpu, for steps on the host",
    "cpus": "how many CPUs to use, or which: 4 or 0-3,8",
}
_SWITCHES = {
    "validate_only": "check that the mode's step fits the wafer, and stop",
    "compile_only": "compile the mode's step, and stop",
    "multireplica": "train copies of the model side by side, as many as the compiler finds best",
}
_SHORT = {"mode": "-m", "params": "-p", "model_dir": "-o"}


class RunOptions(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(protected_namespaces=(), coerce_numbers_to_str=True)

    mode: str = "train"
    model_dir: str = "model_dir"
    compile_dir: str | None = None
    cs_ip: str | None = None
    target: str | None = None
    execution_mode: str | None = None
    precision: str | None = None
    half: str | None = None
    replicas: str | None = None
    steps: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    eval_steps: PositiveInt | None = None
    checkpoint_path: str | None = None
    device: str | None = None
    cpus: str | None = None
    framework: str | None = None
    validate_only: bool = False
    compile_only: bool = False
    multireplica: bool = False
    tf_random_seed: NonNegativeInt | None = None
    save_summary_steps: NonNegativeInt = 100
    save_checkpoints_steps: NonNegativeInt | None = None
    save_checkpoints_secs: NonNegativeFloat = 600
    keep_checkpoint_max: NonNegativeInt = 5
    log_step_count_steps: NonNegativeInt = 100

    def config(self) -> CSRunConfig:
        options = self.model_dump(include={"target"}, exclude_defaults=True)
        shared = self.model_dump(include=set(vars(CSRunConfig())))
        return CSRunConfig(cs_config=options, **shared)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Flags override the runconfig section of the params file.",
        usage="%(prog)s [-m MODE] [-p FILE] [-o FOLDER] [--cs_ip ADDRESS] [options]",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, text in (_FLAGS | _SWITCHES).items():
        spellings = dict.fromkeys([_SHORT.get(name), f"--{name}", f"--{name.replace('_', '-')}"])
        action = "store_true" if name in _SWITCHES else "store"
        parser.add_argument(*filter(None, spellings), dest=name, action=action, help=text)
    return parser


def read_options(
    arguments: Sequence[str] | None, default_params: Path
) -> tuple[RunOptions, Section]:
    """The options, and the params with the options as their `runconfig`."""
    parser = _parser()
    parsed, unknown = parser.parse_known_args(arguments)
    if unknown:
        known = [f"--{name}" for name in _FLAGS | _SWITCHES]
        parser.error(f"{unknown[0]} is unknown. {suggestion(unknown[0].partition('=')[0], known)}")
    flags = vars(parsed)
    params = read_params(Path(flags.pop("params", default_params)).expanduser())
    for name in params.keys() - _SECTIONS:
        if (near := closest(name, _SECTIONS, cutoff=0.85)) and near not in params:
            hint = suggestion(name, _SECTIONS)
            raise Error(f"{params.place}: the section {name!r} is unknown. {hint}")
    if "optimizer" in params:
        read_optimizer(params["optimizer"])

    written = dict.get(params, "runconfig") or Section()
    checked(RunOptions, _known_keys(written), "runconfig")
    checked(RunOptions, flags, "command line")
    merged = dict(written)
    if flags.keys() & {"steps", "max_steps"}:
        merged |= {"steps": None, "max_steps": None}
    options = checked(RunOptions, _known_keys(merged | flags, quiet=True), "runconfig")
    mode = chosen_word(options.mode.replace("-", "_"), {mode: mode for mode in MODES}, "mode")
    options.mode = "train" if mode.endswith("_only") else mode
    options.validate_only |= mode == "validate_only"
    options.compile_only |= mode == "compile_only"
    params["runconfig"] = sections(merged | options.model_dump(), f"{params.place}: runconfig")
    return options, params


def _known_keys(section: Any, quiet: bool = False) -> Any:
    """Without the keys that are the user's own. One close to a known key stays, to be refused."""
    if not isinstance(section, dict):
        return section
    kept = Section({k: x for k, x in section.items() if closest(k, RunOptions.model_fields, 0.8)})
    kept.place = getattr(section, "place", "runconfig")
    for key in () if quiet else section.keys() - kept.keys():
        log.warning("%s: the run script does not use %r", kept.place, key)
    return kept
