"""What release 8192cd2 offered is still there. Later code may add to it, and nothing else."""

import ast
import dataclasses
import functools
import importlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from estimator_api import LoggingTensorHook
from estimator_api.run import main as run_script
from tests.release import interface
from wafer_model.server.messages import Message, frames, read_message
from waferc.cli.main import app

ROOT = Path(__file__).parents[2]
RELEASE = json.loads((ROOT / "tests/release/8192cd2.json").read_text())
MODULES = sorted({key.partition(":")[0] for key in RELEASE["names"]})
# For the launchers, which check values as they read them.
VALUES = {"--scheduler": "local", "--mount-dirs": "."}
# A default that is spelled otherwise now. Its own test shows that it means the same.
RELEASE["names"]["estimator_api:LoggingTensorHook"] = "(tensors, every_n_iter=None, formatter=None)"


def _parsed(text):
    """The positional names, the keyword-only ones, each default, and any * and **."""
    found = ast.parse(f"def f{text}: pass").body[0].args
    placed, named = ([a.arg for a in x] for x in (found.posonlyargs + found.args, found.kwonlyargs))
    pairs = [*zip(placed[::-1], found.defaults[::-1]), *zip(named, found.kw_defaults)]
    defaults = {name: ast.unparse(value) for name, value in pairs if value}
    return placed, named, defaults, {"*"} & {found.vararg and "*"} | {"**"} & {found.kwarg and "**"}


def breaks(old, new):
    """Why a call that suited the `old` parameters may not suit the `new`; or None."""
    if new is None:
        return "it cannot be called"
    placed, named, defaults, stars = _parsed(old)
    new_placed, new_named, new_defaults, new_stars = _parsed(new)
    if new_placed[: len(placed)] != placed or not stars <= new_stars:
        return "parameters were removed or reordered"
    if lost := set(named) - {*new_placed, *new_named}:
        return f"{sorted(lost)} are gone"
    needed = {*new_placed, *new_named} - new_defaults.keys()
    if needed := needed - ({*placed, *named} - defaults.keys()):
        return f"{sorted(needed)} must now be given"
    # None and `...` stand for values that are worked out elsewhere.
    changed = [k for k, x in defaults.items() if x not in ("None", "...", new_defaults[k])]
    return f"the defaults of {changed} changed" if changed else None


@pytest.mark.parametrize(
    ("new", "fine"),
    [
        ("(a, b=1, d=2, *, e=0, c='x', **more)", True),
        ("(b, a=1, *, c='x')", False),
        ("(a, b=1)", False),
        ("(a, b=2, *, c='x')", False),
        ("(a, b=1, *, c='x', d)", False),
    ],
)
def test_only_additions_pass(new, fine):
    assert (breaks("(a, b=1, *, c='x')", new) is None) == fine


def _has(owner, name):
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return hasattr(owner, name) or name in {field.name for field in fields}


@pytest.mark.parametrize("module", MODULES)
def test_names_and_parameters(module):
    broken = {}
    for key, old in RELEASE["names"].items():
        if key.startswith(f"{module}:"):
            *path, name = key.partition(":")[2].split(".")
            owner = functools.reduce(
                lambda x, part: getattr(x, part, None), path, importlib.import_module(module)
            )
            if not _has(owner, name):
                broken[key] = "it is gone"
            elif old and (why := breaks(old, interface.parameters(getattr(owner, name)))):
                broken[key] = f"{why}: it was {old}"
    assert not broken


def test_the_logging_hook_keeps_its_default_interval():
    assert LoggingTensorHook(["loss"]).every_n_iter == 100


@pytest.fixture
def refuses(monkeypatch, tmp_path, capsys):
    """Whether a command refuses any flag as unknown or misused. The command does no work."""
    monkeypatch.chdir(ROOT)
    scripts = {name.split()[0] for name in RELEASE["commands"]} - {"run.py"}
    mains = {name: interface.entry_point(name) for name in scripts}
    mains["run.py"] = functools.partial(run_script, None, default_params="missing.yaml")
    monkeypatch.chdir(tmp_path)
    Path("site.yaml").write_text("scheduler: local")
    monkeypatch.setattr(os, "environ", os.environ | {"CSRUN_CONFIG": "site.yaml"})

    def run(command, *flags):
        script = command.split()[0]
        words = [x + VALUES.get(x[:-1].replace("_", "-"), "1") * x.endswith("=") for x in flags]
        last = {"waferc": ["--help"], "waferc-opt": ["missing.mlir"], "run.py": []}
        words += last.get(script, ["--dry-run", "ls"])
        monkeypatch.setattr(sys, "argv", [*command.split(), *words])
        with pytest.raises(SystemExit) as stop:
            mains[script]()
        capsys.readouterr()
        return stop.value.code == 2

    return run


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_flags(refuses, command):
    flags = set(RELEASE["commands"][command]["flags"])
    flags |= {"--" + x[2:].replace(a, b) for x in flags if x[1] == "-" for a, b in ("-_", "_-")}
    assert not refuses(command, *sorted(flags)), [x for x in flags if refuses(command, x)]
    assert refuses(command, "--no-such-flag")


def test_commands_take_their_arguments_in_the_same_order():
    now = {f"waferc {name}": found for name, found in interface.subcommands(app).items()}
    for command, old in RELEASE["commands"].items():
        if wanted := old.get("arguments"):
            assert interface.arguments_of(now[command])[: len(wanted)] == wanted


def test_server_messages_keep_their_bytes():
    recorded, (fields, arrays) = bytes.fromhex(RELEASE["message"]), interface.MESSAGE
    assert b"".join(frames(Message(fields, arrays))) == recorded
    read = read_message(iter([recorded]))
    assert read.fields == fields
    np.testing.assert_equal(read.arrays, arrays)
