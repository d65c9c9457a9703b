"""Follows each tutorial as a reader would: writes its files, makes its edits, runs its commands."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[3]
PACKAGES = ("wafer_model", "dialects", "frontends", "passes", "codegen", "waferc")


def edit(diff, folder):
    for name, hunk in re.findall(r"^--- (\S+)\n((?:(?!--- ).*\n)+)", diff, re.MULTILINE):
        lines, text = hunk.splitlines(True), (folder / name).read_text()
        old, new = ("".join(x[1:] for x in lines if x[0] in sides) for sides in (" -", " +"))
        assert text.count(old) == 1, f"{name} no longer has:\n{old}"
        (folder / name).write_text(text.replace(old, new))


def follow(page, folder, run):
    """Each line shown under a command begins a line of what `run` says. Gives those lines."""
    shown = []
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    for kind, block in blocks:
        if kind == "diff":
            edit(block, folder)
        elif kind != "console":
            (folder / block.split()[1]).write_text(block)
        for command, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            said = run(command)
            for line in output.splitlines():
                assert any(x.startswith(line) for x in said.splitlines()), f"{command}:\n{said}"
                shown.append(line)
    return shown


def test_writing_a_pass(tmp_path, shell, install):
    def run(command):
        # As an editable install does, this gives each command the source as it now stands.
        project = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]
        source = (tmp_path / "reciprocals.py").read_text()
        install(project["name"], source, project["entry-points"])
        return "" if command.startswith("pip ") else shell(command)[1]

    assert len(follow("docs/internals/tutorial-pass.md", tmp_path, run)) == 6


def test_adding_an_op(tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package)

    def run(command):
        program, *words = shlex.split(command)
        line = [sys.executable, *(["-m", "waferc"] if program == "waferc" else []), *words]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert len(follow("docs/internals/tutorial-op.md", tmp_path, run)) == 2
