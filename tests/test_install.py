"""A wheel, and an install from git, each compile and run a model outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = """
import jax.numpy as jnp, numpy as np, waferc, estimator_api
assert "site-packages" in waferc.__file__
x, w = np.random.default_rng(0).standard_normal((2, 9, 9), np.float32)
waferc.compile(lambda x: jnp.tanh(x @ w), example_inputs=(x,)).save("artifact")
np.savez("in.npz", x=x)
np.save("expected.npy", np.tanh(x @ w))
"""
CHECK = """
import numpy as np
np.testing.assert_allclose(*np.load("out.npz").values(), np.load("expected.npy"), atol=1e-5)
"""


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_works(route, tmp_path):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    source = f"git+{ROOT.as_uri()}"
    if route == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
        (source,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", source)
    run("env/bin/python", "-c", SCRIPT)
    run("env/bin/waferc", "run", "artifact", "--input", "in.npz", "--output", "out.npz")
    run("env/bin/python", "-c", CHECK)
