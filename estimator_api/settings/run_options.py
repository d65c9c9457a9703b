"""The flags of a run script, merged with the `runconfig` section of params.yaml."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from estimator_api.config import CSRunConfig
from estimator_api.loop.messages import log
from estimator_api.params import Section, checked, read_params, sections
from passes.options import OPTIONS
from wafer_model.errors import Error
from wafer_model.spelling import chosen_word, closest, suggestion
from waferc.cli.flags import Flag, parse_flags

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


def _flag(name: str, metavar: str, meaning: str, *short: str) -> dict[str, Flag]:
    return {name: Flag((*short, f"--{name}"), metavar, meaning)}


def _compile_flag(name: str, option: str, meaning: str = "") -> dict[str, Flag]:
    facts = OPTIONS[option].metadata
    return _flag(name, facts["metavar"], meaning or facts["help"])


_FLAGS = {
    **_flag("mode", "MODE", f"One of {', '.join(MODES)}.", "-m"),
    **_flag("params", "FILE", "The YAML file of parameters.", "-p"),
    **_flag("model_dir", "FOLDER", "Where checkpoints, events and results go.", "-o"),
    **_flag("compile_dir", "FOLDER", "Where compiles are kept (default: model_dir)."),
    **_flag(
        "cs_ip", "HOST[:PORT]", "A system; local or 0.0.0.0 is the wafer model (default: the host)."
    ),
    **_flag("target", "wse2|wse3|WxH|FILE.json", "The wafer to compile for."),
    **_compile_flag("execution_mode", "mode"),
    **_compile_flag("precision", "precision", "Default: as model.mixed_precision says."),
    **_compile_flag("half", "half"),
    **_compile_flag("replicas", "replicas", "Copies that share each training batch."),
    **_flag("steps", "N", "Train this many more steps."),
    **_flag("max_steps", "N", "Train until this step."),
    **_flag("eval_steps", "N", "Evaluate or predict this many batches."),
    **_flag("checkpoint_path", "PATH", "What to evaluate, predict with, or warm-start from."),
    **_flag("device", "cpu|gpu", "For steps on the host."),
    **_flag("cpus", "N|LIST", "How many CPUs to use, or which: 4 or 0-3,8."),
    **_flag("validate_only", "", "Check that the mode's step fits the wafer, and stop."),
    **_flag("compile_only", "", "Compile the mode's step, and stop."),
    **_flag("multireplica", "", "Train as many copies side by side as the compiler finds best."),
}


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
    # 0 is all, like None.
    eval_steps: NonNegativeInt | None = None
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


def _given_flags(arguments: Sequence[str] | None) -> dict[str, Any]:
    """Of a repeated flag, the last counts."""
    words = sys.argv[1:] if arguments is None else arguments
    purpose = "Flags override the runconfig section of the params file."
    given, _ = parse_flags(words, _FLAGS, Path(sys.argv[0]).name, purpose)
    return {name: value if value is True else value[-1] for name, value in given.items()}


def read_options(
    arguments: Sequence[str] | None, default_params: Path
) -> tuple[RunOptions, Section]:
    """The options, and the params with the options as their `runconfig`."""
    flags = _given_flags(arguments)
    params = read_params(Path(flags.pop("params", default_params)).expanduser())
    for name in params.keys() - _SECTIONS:
        if (near := closest(name, _SECTIONS, cutoff=0.85)) and near not in params:
            hint = suggestion(name, _SECTIONS)
            raise Error(f"{params.place}: the section {name!r} is unknown. {hint}")

    written = dict.get(params, "runconfig") or Section()
    checked(RunOptions, _known_keys(written), "runconfig")
    checked(RunOptions, flags, "command line")
    merged = dict(written)
    if flags.keys() & {"steps", "max_steps"}:
        merged |= {"steps": None, "max_steps": None}
    options = checked(RunOptions, _known_keys(merged | flags, quiet=True), "runconfig")
    mode = chosen_word(options.mode.replace("-", "_"), {mode: mode for mode in MODES}, "mode")
    options.mode = "train" if mode.endswith("_only") else mode
    options.eval_steps = options.eval_steps or None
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
