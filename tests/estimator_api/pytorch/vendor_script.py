"""One script for `cerebras.pytorch` and for ours, which differ only in the import.

Run where the vendor's package is installed, it records what the tests compare with:
python vendor_script.py tests/fixtures
"""

import json
import sys
from pathlib import Path

import torch

STEPS = 12
OPTIMIZERS = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.1, "amsgrad": True, "betas": (0.8, 0.5)}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.1, "correct_bias": False}),
    ("Adafactor", {"lr": 0.05, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    ("ASGD", {"t0": 3, "lambd": 0.1}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("RAdam", {"lr": 0.05, "betas": (0.9, 0.9)}),
    *((name, {}) for name in ("Adagrad", "ASGD", "RMSprop", "RAdam", "Rprop")),
    *(
        (name, options)
        for name in ("Adadelta", "Adamax", "Lamb", "Lion", "NAdam")
        for options in ({}, {"weight_decay": 0.1})
    ),
]
SCHEDULES = {
    "ConstantLR": lambda s, o: s.ConstantLR(o, 0.3),
    "LinearLR": lambda s, o: s.LinearLR(o, 0.3, 0.1, 7),
    "PolynomialLR": lambda s, o: s.PolynomialLR(o, 0.3, 0.1, 7, power=2.5, cycle=True),
    "CosineDecayLR": lambda s, o: s.CosineDecayLR(o, 0.3, 0.1, 7),
    "ExponentialLR": lambda s, o: s.ExponentialLR(o, 0.3, 4, 0.5),
    "ExponentialLR, staircase": lambda s, o: s.ExponentialLR(o, 0.3, 4, 0.5, staircase=True),
    "InverseExponentialTimeDecayLR": lambda s, o: s.InverseExponentialTimeDecayLR(
        o, 0.3, 2, 4, 0.5
    ),
    "InverseSquareRootDecayLR": lambda s, o: s.InverseSquareRootDecayLR(o, 0.3, 2.0, 3),
    "StepLR": lambda s, o: s.StepLR(o, 0.3, 5, 0.5),
    "MultiStepLR": lambda s, o: s.MultiStepLR(o, 0.3, 0.5, [2, 7]),
    "MultiplicativeLR": lambda s, o: s.MultiplicativeLR(o, 0.3, 0.9),
    "CosineAnnealingLR": lambda s, o: s.CosineAnnealingLR(o, 0.3, 7, 0.1),
    "CosineAnnealingWarmRestarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 0.3, 14),
    "CyclicLR": lambda s, o: s.CyclicLR(o, 0.1, 0.3, 2, 3, "triangular2"),
    "OneCycleLR": lambda s, o: s.OneCycleLR(o, 0.1, 0.3, 14),
    "OneCycleLR, three phases": lambda s, o: s.OneCycleLR(o, 0.1, 0.3, 14, 0.3, 10, True, "linear"),
    "PiecewiseConstantLR": lambda s, o: s.PiecewiseConstantLR(o, [0.3, 0.2, 0.1], [2, 7]),
    "SequentialLR": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.0, 0.3, 3), s.CosineDecayLR(o, 0.3, 0.1, 6)], [3]
    ),
    "ChainedScheduler": lambda s, o: s.ChainedScheduler(
        [s.LinearLR(o, 0.3, 0.1, 7), s.StepLR(o, 0.2, 5, 0.5)]
    ),
    "ScalePerParamLR": lambda s, o: s.ScalePerParamLR(o, s.LinearLR(o, 0.3, 0.1, 7)),
}
SPARSITIES = {
    "static": {"sparsity": 0.5, "init_method": "topk"},
    "gmp": {"algorithm": "gmp", "sparsity": [0.25, 0.5, 0.75], "update": {"steps": [2, 5, 8]}},
    "gmp from the start": {
        "algorithm": "gmp",
        "sparsity": {"type": "linear", "init": 0.125, "slope": 0.0625},
        "update": {"freq": 3, "stop": 10},
        "init_method": "topk",
    },
    "rigl": {"algorithm": "rigl", "sparsity": 0.5, "update": {"freq": 4}, "init_method": "topk"},
    "set": {"algorithm": "set", "sparsity": 0.5, "update": {"freq": 5}},
}


def waves(rate, *shape):
    """The same numbers in any release of PyTorch."""
    return (
        (torch.arange(torch.Size(shape).numel()).double().square() * rate).sin().float().view(shape)
    )


def batches():
    return [(waves(0.3 + at, 6, 4), waves(0.7 + at, 6, 2)) for at in range(5)]


def build(cstorch, optimizer=("AdamW", {"lr": 0.05}), schedule=None, sparsity=None):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 4, bias=False), torch.nn.Tanh(), torch.nn.Linear(4, 2, bias=False)
    parts = {"model": (model := torch.nn.Sequential(*layers))}
    for at, parameter in enumerate(model.parameters()):
        parameter.data = waves(1.1 + at, *parameter.shape) / 2 + 0.05
    compiled = cstorch.compile(model)
    groups = [{"params": list(model.parameters()), "adjust_learning_rate": 0.5}]
    parts["optimizer"] = getattr(cstorch.optim, optimizer[0])(groups, **optimizer[1])
    if schedule:
        parts["scheduler"] = schedule(cstorch.optim.lr_scheduler, parts["optimizer"])
    if sparsity:
        parts["sparsity"] = cstorch.sparse.configure(sparsity)
        model.apply(parts["sparsity"])
        parts["optimizer"].apply(parts["sparsity"])
    return compiled, parts


def train(cstorch, compiled, parts, steps=STEPS):
    optimizer, losses, rates = parts["optimizer"], [], []

    @cstorch.trace
    def step(x, y):
        loss = torch.nn.functional.mse_loss(compiled(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if "scheduler" in parts:
            parts["scheduler"].step()
        return loss

    @cstorch.step_closure
    def note(loss):
        losses.append(loss.item())
        rates.append(float(optimizer.param_groups[0]["lr"]))

    data = cstorch.utils.data
    for x, y in data.DataExecutor(data.DataLoader(batches), steps):
        note(step(x, y))
    weights = torch.cat([x.detach().flatten() for x in parts["model"].parameters()]).tolist()
    masks = [x.sum().item() for key, x in parts["model"].state_dict().items() if "mask" in key]
    return {"losses": losses, "rates": rates, "weights": weights, "kept": masks or [len(weights)]}


CASES = {
    **{f"{name} {options}": {"optimizer": (name, options)} for name, options in OPTIMIZERS},
    **{k: {"optimizer": ("SGD", {"lr": 1.0}), "schedule": x} for k, x in SCHEDULES.items()},
    **{name: {"sparsity": sparsity} for name, sparsity in SPARSITIES.items()},
}
SAVED = {
    "optimizer": ("Adam", {"lr": 0.05, "weight_decay": 0.1}),
    "schedule": SCHEDULES["SequentialLR"],
    "sparsity": SPARSITIES["gmp from the start"],
}


def record(folder):
    import cerebras.pytorch as cstorch

    cstorch.backend("CPU")
    results = {name: train(cstorch, *build(cstorch, **case)) for name, case in CASES.items()}
    compiled, parts = build(cstorch, **SAVED)
    train(cstorch, compiled, parts, 5)
    state = {name: part.state_dict() for name, part in parts.items()}
    more = {"half": torch.tensor([1.5]).bfloat16(), "none": None, "text": "five", "step": 5}
    cstorch.save(state | more, str(folder / "cerebras-pytorch-2.10.mdl"))
    results["resumed"] = train(cstorch, compiled, parts, 5)
    short = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.8g}"))
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in short.items())
    (folder / "cerebras-pytorch-2.10.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
