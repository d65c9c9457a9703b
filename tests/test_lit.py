import contextlib
import io
import re
import shlex
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from passes.pipeline import OPTIONAL, PIPELINE

LIT = Path(__file__).parent / "lit"


def run_here(command, given, monkeypatch):
    """The output of one command of a RUN line, which may have `not` and `2>&1`."""
    words = [word for word in shlex.split(command) if word != "2>&1"]
    must_fail = words[0] == "not"
    monkeypatch.setattr(sys, "argv", words[must_fail:])
    monkeypatch.setattr(sys, "stdin", io.StringIO(given))
    (script,) = entry_points(group="console_scripts", name=sys.argv[0])
    said, code = io.StringIO(), None
    with contextlib.redirect_stdout(said):
        try:
            script.load()()
        except SystemExit as stop:
            code = stop.code
    assert bool(code) == must_fail, f"{command}: {code}\n{said.getvalue()}{given}"
    return said.getvalue() + (code if isinstance(code, str) and "2>&1" in command else "")


@pytest.mark.parametrize("file", sorted(LIT.rglob("*.mlir")), ids=lambda file: file.stem)
def test_run_lines_in_this_process(file, monkeypatch):
    """Under lit, nearly all of the time goes to starting Python."""
    lines = re.findall(r"^// RUN: (.*)", file.read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        text = ""
        for command in line.split(" | "):
            text = run_here(command.replace("%s", shlex.quote(str(file))), text, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("folder", sorted(path.name for path in LIT.iterdir() if path.is_dir()))
def test_lit(folder, tmp_path):
    lit = Path(sys.executable).with_name("lit")
    command = [lit, "-v", "-j1", f"--param=scratch={tmp_path}", LIT / folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_pass_has_a_lit_test():
    files = {path.stem for path in LIT.rglob("*.mlir")}
    assert {step.name.removeprefix("nn-") for step in (*PIPELINE, *OPTIONAL)} <= files
