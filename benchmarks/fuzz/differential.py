"""One seed's model, fabric and settings, and all that must hold of its compile."""

import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np

import waferc
from benchmarks.fuzz.cases import Arrays, Case, Dice
from benchmarks.fuzz.jax_graphs import function_case, network_case, training_case
from benchmarks.fuzz.onnx_graphs import onnx_case
from wafer_model.target import WSE3

FAMILIES = (
    *(onnx_case, training_case, onnx_case, function_case, onnx_case),
    *(training_case, onnx_case, function_case, onnx_case, network_case),
)
# Each format holds every whole number up to this one.
_WHOLE_UP_TO = {"bfloat16": 2**8, "cbfloat16": 2**10, "fp16": 2**11}
_ROUNDING = 1e-4
_NO_ROOM = ("bytes are available", "Use a target with more colors", "cover every I/O channel")


@dataclass(frozen=True)
class Trial:
    """The two steps run on `engines` in turn, from the saved artifact if `reloads`."""

    family: str
    case: Case
    target: waferc.Target
    settings: dict[str, Any]
    search: dict[str, int]
    engines: list[str]
    reloads: bool

    def __str__(self) -> str:
        feeds = {name: x.shape for name, x in self.case.feeds.items()}
        return (
            f"{self.family}: {' '.join(self.case.ops)}\nfeeds {feeds}\n"
            f"target {self.target.model_dump_json(exclude_defaults=True)}\n"
            f"settings {self.settings | self.search}, engines {self.engines}"
        )


def _fabric(dice: Dice) -> waferc.Target:
    width, height = (dice.pick((1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 19, 24, 37)) for _ in range(2))
    unusable = []
    for _ in range(dice.between(1, 1 + width * height // 25) * dice.chance(0.35)):
        across, down = dice.between(1, min(width // 3, 4)), dice.between(1, min(height // 3, 4))
        x, y = dice.between(0, width - across), dice.between(0, height - down)
        unusable.append({"x": x, "y": y, "width": across, "height": down})
    fields = {
        "sram_bytes": dice.pick((5000, 9000, 20000, 49152, 49152)),
        "colors": dice.pick((9, 14, 15, 16, 24, 24, 24, 32)),
        "io_pitch": dice.pick((1, 2, 5, 16)),
    }
    if dice.chance():
        # Tiny memories and free start-ups spread even small tensors over many PEs.
        fields |= dict.fromkeys(("runtime_bytes", "loop_start_cycles", "issue_cycles"), 0)
        fields |= {"sram_bytes": dice.pick((600, 1500, 4000)), "instruction_bytes": 4}
    if dice.chance(0.25):
        fields |= WSE3.model_dump(exclude_defaults=True, exclude={"width", "height"})
    return waferc.Target.model_validate(
        {"width": width, "height": height, "unusable": unusable, **fields}
    )


def _settings(dice: Dice, case: Case) -> dict[str, Any]:
    batch = len(next(iter(case.feeds.values())))
    counts = [n for n in (2, 3, 4, 5) if batch % n == 0]
    settings: dict[str, Any] = dice.pick(
        (
            *({"mode": mode} for mode in ("auto", "pipelined", "streaming")),
            {"replicas": dice.pick([*counts * 3, "auto"])},
        )
    )
    exact = [half for half, most in _WHOLE_UP_TO.items() if case.peak <= most]
    if exact and not case.rounded and dice.chance(0.4):
        settings |= {"precision": "mixed", "half": dice.pick(exact)}
    return settings


def draw(seed: int) -> Trial:
    family, dice = FAMILIES[seed % len(FAMILIES)], Dice(seed, 1)
    case = family(Dice(seed, 0))
    return Trial(
        family.__name__.removesuffix("_case"),
        case,
        _fabric(dice),
        _settings(dice, case),
        {"effort": dice.pick((0, 0, *[1] * 13, 2)), "seed": seed},
        dice.shuffled(("tiles", "fast")),
        dice.chance(0.25),
    )


def _compare(found: Arrays, expected: Arrays, case: Case, place: str) -> None:
    assert list(found) == list(expected), f"{place}: has {list(found)}, not {list(expected)}"
    for name, wanted in expected.items():
        slack = _ROUNDING * np.abs(wanted).max() if name in case.rounded else 0
        np.testing.assert_allclose(
            found[name], wanted, 0, slack, err_msg=f"{place}: {name}", strict=True
        )


def _compiled(trial: Trial) -> waferc.Program | None:
    """None if the model is refused for want of room, where validation did not promise any."""
    model, keywords = trial.case.model, trial.settings | trial.case.keywords
    try:
        validation = waferc.validate(model, trial.target, **keywords)
    except waferc.Error:
        validation = None
    try:
        program = waferc.compile(model, trial.target, **keywords, **trial.search)
    except waferc.Error as error:
        if isinstance(error, waferc.Fault) or not any(cause in str(error) for cause in _NO_ROOM):
            raise
        assert not (validation and validation.certain), f"validation said it fits, but: {error}"
        return None
    assert validation, "validation refused a model that compiles"
    return program


def check(trial: Trial) -> bool:
    """Whether the model fitted. Raises if anything is amiss."""
    if not (program := _compiled(trial)):
        return False
    program.verify()
    with tempfile.TemporaryDirectory() as folder:
        for engine, (outputs, state) in zip(trial.engines, trial.case.steps):
            _compare(program.run(trial.case.feeds, engine), outputs, trial.case, engine)
            # A state that nothing reads or changes is left out of the program.
            held = dict(sorted(program.get_state().items()))
            _compare(held, {name: state[name] for name in held}, trial.case, f"{engine}'s state")
            if trial.reloads and engine == trial.engines[0]:
                program.save(folder)
                program = waferc.load(folder)
    return True
