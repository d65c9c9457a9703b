"""One seed's model, fabric and settings."""

import importlib
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import ModuleOp

import waferc
from benchmarks.fuzz.cases import Case, Dice
from benchmarks.fuzz.fabrics import fabric_for
from dialects import nn
from passes.pipeline import run_passes
from passes.simplify import SIMPLIFY
from waferc.compiler.models import import_model

# Each family's module, which is imported only once a seed needs it.
FAMILIES = {
    "onnx": "onnx_graphs",
    **dict.fromkeys(("function", "training", "layers", "state"), "jax_graphs"),
    **dict.fromkeys(("non_finite", "network"), "jax_graphs"),
    "torch": "torch_graphs",
    "tensorflow": "tensorflow_graphs",
}
ROTA = (
    *("onnx", "training", "layers", "function", "onnx", "state", "torch", "non_finite"),
    *("onnx", "network", "layers", "tensorflow", "onnx", "training", "torch", "function"),
    *("onnx", "state", "layers", "onnx"),
)
# Each format holds every whole number up to this one. Partial sums in fp32 need a margin.
_WHOLE_UP_TO, _MOST_PEAK = {"bfloat16": 2**8, "cbfloat16": 2**10, "fp16": 2**11}, 2**20


@dataclass(frozen=True)
class Trial:
    """The two steps run on `engines` in turn, from the saved artifact if `reloads`.

    Validation is checked against every refusal, and against a compile if the trial `validates`.
    """

    family: str
    case: Case
    module: ModuleOp
    target: waferc.Target
    settings: dict[str, Any]
    search: dict[str, int]
    engines: list[str]
    reloads: bool
    validates: bool

    def __str__(self) -> str:
        feeds = {name: x.shape for name, x in self.case.steps[0].feeds.items()}
        return (
            f"{self.family}: {' '.join(self.case.ops)}\nfeeds {feeds}\n"
            f"target {self.target.model_dump_json(exclude_defaults=True)}\n"
            f"settings {self.settings | self.search}, engines {self.engines}"
        )


def _sharing(dice: Dice, case: Case, hosted: bool) -> dict[str, Any]:
    """How copies, wafers or turns share the work. Only one with `samples` is sure to allow it."""
    batch = case.samples or len(next(iter(case.steps[0].feeds.values())))
    counts = [n for n in (2, 3, 4, 5) if batch % n == 0]
    settings: dict[str, Any] = {"mode": dice.pick(("auto", "pipelined", "streaming"))}
    if hosted:
        return settings | {"allow_host": True}
    if dice.chance(0.15):
        return {"replicas": dice.pick([*counts * 3, "auto"])}
    likely = 0.4 if case.samples else 0.08
    if settings["mode"] != "streaming" and dice.chance(0.15):
        settings["wafers"] = dice.pick((2, 2, 3))
    elif settings["mode"] == "streaming" and counts and dice.chance(likely):
        settings["wafers"] = dice.pick(counts)
    if batch > 1 and dice.chance(likely):
        settings["micro_batch"] = dice.between(1, batch - 1)
    for name, share in {"roll": likely, "recompute": likely, "chunk": 0.2}.items():
        if dice.chance(share):
            settings[name] = dice.pick(("on", "on", "on", "off"))
    return settings


def _settings(dice: Dice, case: Case, module: ModuleOp) -> dict[str, Any]:
    settings = _sharing(dice, case, any(isinstance(op, nn.HostOp) for op in module.ops))
    exact = [half for half, most in _WHOLE_UP_TO.items() if case.peak <= most]
    if exact and not case.rounded and dice.chance(0.4):
        settings |= {"precision": "mixed", "half": dice.pick(exact)}
    if dice.chance(0.15):
        settings["objective"] = "latency"
    if dice.chance(0.15):
        settings["dataflow"] = dice.pick(("result", "activations", "weights"))
    return settings


def _case(family: str, dice: Dice) -> Case:
    home = importlib.import_module(f"benchmarks.fuzz.{FAMILIES[family]}")
    while True:
        case = getattr(home, f"{family}_case")(dice)
        if case.rounded or case.peak <= _MOST_PEAK:
            return case


def draw(seed: int) -> Trial:
    family, dice = ROTA[seed % len(ROTA)], Dice(seed, 1)
    case = _case(family, Dice(seed, 0))
    unset = dict.fromkeys(("example_inputs", "dims", "shapes"))
    module = import_model(case.model, **unset | case.keywords)
    settings = _settings(dice, case, module)
    run_passes(SIMPLIFY, simplified := module.clone())
    return Trial(
        family,
        case,
        module,
        fabric_for(Dice(seed, 2), simplified, settings),
        settings,
        {"effort": dice.pick((0, 0, *[1] * 13, 2)), "seed": seed},
        dice.shuffled(("tiles", "fast", "cycle"))[:2],
        dice.chance(0.25),
        dice.chance(0.3),
    )
