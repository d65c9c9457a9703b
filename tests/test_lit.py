import subprocess
import sys
from pathlib import Path

import pytest

from passes.pipeline import OPTIONAL, PIPELINE

LIT = Path(__file__).parent / "lit"


@pytest.mark.parametrize("folder", sorted(path.name for path in LIT.iterdir() if path.is_dir()))
def test_lit(folder, tmp_path):
    lit = Path(sys.executable).with_name("lit")
    command = [lit, "-v", "-j1", f"--param=scratch={tmp_path}", LIT / folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_pass_has_a_lit_test():
    files = {path.stem for path in LIT.rglob("*.mlir")}
    assert {step.name.removeprefix("nn-") for step in (*PIPELINE, *OPTIONAL)} <= files
