"""How a step is compiled and its update is made, from a config, a call and the params."""

from collections.abc import Mapping
from typing import Any

from estimator_api import sparse
from estimator_api.capture.loss_scaling import loss_scaling_of, read_loss_scaling
from estimator_api.capture.update_rules import UpdateRules
from estimator_api.config import CSRunConfig
from estimator_api.settings.compiling import read_precision, replicas_for
from estimator_api.spec import ModeKeys
from passes.options import parse_option

_INPUT_SECTIONS = {
    ModeKeys.TRAIN: "train_input",
    ModeKeys.EVAL: "eval_input",
    ModeKeys.PREDICT: "predict_input",
}


def _section(params: Any, name: str) -> Any:
    # Not `get`, which would warn of a user's own key with a similar name.
    return params[name] if isinstance(params, Mapping) and name in params else None


def update_rules(config: CSRunConfig, params: Any, sparsifier: Any) -> UpdateRules:
    """The config and the call win over the params. A plain function needs no masks."""
    if config.loss_scaling is None:
        scaling = loss_scaling_of(_section(params, "optimizer"))
    else:
        scaling = read_loss_scaling(config.loss_scaling, "loss_scaling")
    if sparsifier is None:
        sparsifier = _section(params, "sparsity") or None
    masks = None if sparsifier is None or callable(sparsifier) else sparse.configure(sparsifier)
    return UpdateRules(scaling, masks, bool(_section(_section(params, "model"), "use_vsl")))


def step_options(
    config: CSRunConfig, params: Any, mode: str, batch_size: int, first_batch: bool
) -> dict[str, Any]:
    """What one step's compile takes beyond the config's options."""
    from_params: dict[str, Any] = read_precision(_section(params, "model"))
    section = _INPUT_SECTIONS[mode]
    if isinstance(given := _section(params, section), Mapping) and "micro_batch_size" in given:
        place = f"{section}: micro_batch_size"
        from_params["micro_batch"] = parse_option("micro_batch", given["micro_batch_size"], place)
    options: dict[str, Any] = {
        name: value for name, value in from_params.items() if name not in config.compile_options
    }
    precision = (options | config.compile_options).get("precision", "fp32")
    if parse_option("precision", precision) != "mixed":
        # Params name a 16-bit format whether or not they use it, which deserves no warning.
        options.pop("half", None)
    if mode == ModeKeys.TRAIN and (replicas := config.training_replicas):
        options["replicas"] = replicas_for(replicas, batch_size, first_batch)
    return options
