"""Describes a release's public interface. Run this file in a checkout of it, to record that:

PYTHONPATH=. python THIS_FILE > tests/release/COMMIT.json
"""

import argparse
import ast
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
import tomllib
from pathlib import Path
from unittest import mock

import numpy as np
import typer

PACKAGES = (
    "waferc", "estimator_api", "dialects", "frontends", "passes", "codegen", "wafer_model",
)  # fmt: skip
# The docs offer these whole, and they have no `__all__`.
WHOLE_MODULES = ("estimator_api.adapters", "estimator_api.metrics", "waferc.onnx_backend")
# Of the other packages' classes, the docs show methods only where a page imports the class.
WITH_METHODS = ("waferc", "estimator_api", "passes.placement")
_IMPORT = re.compile(rf"^ *from ((?:{'|'.join(PACKAGES)})[\w.]*) import (\([^)]*\)|.*)", re.M)
MESSAGE = {"op": "step", "n": 3}, {"x": np.arange(6.0).reshape(2, 3), "é": np.array(True)}


def parameters(thing):
    """As a signature has them, but with `...` for any default that is no plain literal."""
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return None

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | None):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    listed = [plain(p) for p in signature.parameters.values() if p.name not in ("self", "cls")]
    return str(inspect.Signature(listed)).replace("=Ellipsis", "=...")


def _is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] in PACKAGES


def _members(kind):
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    names = {name for base in ours for name in vars(base)}
    names |= {f.name for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    return sorted(name for name in names if not name.startswith(("_", "model_config")))


def _offered():
    """Each module's public names, and whether their members are public too."""
    found = {}
    for path in sorted(p for package in PACKAGES for p in Path(package).rglob("*.py")):
        if "\n__all__" in path.read_text():
            module = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
            for name in importlib.import_module(module).__all__:
                found[module, name] = module.startswith(WITH_METHODS)
    for module in WHOLE_MODULES:
        for name, thing in vars(importlib.import_module(module)).items():
            if not name.startswith("_") and getattr(thing, "__module__", "") == module:
                found[module, name] = True
    pages = [Path("README.md"), *Path("docs").rglob("*.md"), *Path("examples").rglob("*.py")]
    for module, listed in (x for page in pages for x in _IMPORT.findall(page.read_text())):
        for alias in ast.parse(f"from x import {listed}").body[0].names:
            found[module, alias.name] = True
    return found


def _names():
    found = {}
    for (module, name), with_members in sorted(_offered().items()):
        thing = getattr(importlib.import_module(module), name)
        found[f"{module}:{name}"] = parameters(thing) if _is_ours(thing) else None
        for member in _members(thing) if with_members and inspect.isclass(thing) else ():
            value = getattr(thing, member, None)
            found[f"{module}:{name}.{member}"] = parameters(value) if callable(value) else None
    return found


def entry_point(script):
    scripts = tomllib.loads(Path("pyproject.toml").read_text())["project"]["scripts"]
    module, _, name = scripts[script].partition(":")
    return getattr(importlib.import_module(module), name)


def subcommands(app):
    return typer.main.get_command(app).commands


def arguments_of(command):
    return [p.name for p in command.params if p.param_type_name == "argument"]


def _flags_of(call):
    """A flag that takes a value ends in `=`."""
    with mock.patch("argparse.ArgumentParser.parse_known_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()) as said:
            call()
    if parse.called:
        actions = parse.call_args.args[0]._actions
        actions = [a for a in actions if not isinstance(a, argparse._HelpAction)]
        return [flag + "=" * (a.nargs != 0) for a in actions for flag in a.option_strings]
    lines = re.findall(r"^  (--.*?)(?:  |$)", said.getvalue(), re.M)
    return [
        flag + "=" * (not line.split()[-1].startswith("--"))
        for line in lines
        for flag in re.findall(r"--[\w-]+", line)
    ]


def _commands():
    from estimator_api.run import main

    found = {"run.py": {"flags": _flags_of(lambda: main(None, arguments=[]))}}
    for name, command in subcommands(sys.modules[entry_point("waferc").__module__].app).items():
        options = [p for p in command.params if p.param_type_name == "option"]
        flags = [x + "=" * (not p.is_flag) for p in options for x in (*p.opts, *p.secondary_opts)]
        found[f"waferc {name}"] = {"flags": flags, "arguments": arguments_of(command)}
    for script in ("waferc-opt", "csrun_cpu", "csrun_wse", "cs_input_analyzer"):
        with mock.patch("sys.argv", [script, "--help"]):
            found[script] = {"flags": _flags_of(entry_point(script))}
    return found


if __name__ == "__main__":
    from wafer_model.server.messages import Message, frames

    message = b"".join(frames(Message(*MESSAGE))).hex()
    print(json.dumps({"names": _names(), "commands": _commands(), "message": message}, indent=0))
