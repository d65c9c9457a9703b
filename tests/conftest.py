"""A cache of XLA's compiles, and the command lines, run in the tests' own process."""

import os
import shlex
import sys
import tempfile

import jax
import pytest


def pytest_configure(config):
    """Many tests jit the same step anew. Each worker has its own folder, as JAX takes no lock."""
    folder = tempfile.TemporaryDirectory(prefix="waferc-xla-")
    config.add_cleanup(folder.cleanup)
    jax.config.update("jax_compilation_cache_dir", folder.name)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # The commands would compile each small model several times over.
    os.environ["WAFERC_ADVICE"] = "0"
    # `waferc run` would otherwise write to the user's cache. Workers inherit this too.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    jax.config.update("jax_enable_compilation_cache", True)


@pytest.fixture
def run_line(monkeypatch, capsys, tmp_path):
    """Runs `waferc ...` or `waferc-opt ...` in an empty folder: exit code, output and errors."""
    from waferc.cli import main as cli
    from waferc.cli import opt

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("waferc.cli.run_cache._cache", lambda: None)

    def run(line):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        code = 0
        try:
            {"waferc": cli, "waferc-opt": opt}[sys.argv[0]].main()
        except SystemExit as stop:
            code = stop.code
        out, errors = capsys.readouterr()
        return (1, out, errors + code) if isinstance(code, str) else (code, out, errors)

    return run


@pytest.fixture
def shell(run_line, monkeypatch, tmp_path):
    """Like `run_line`, but gives the exit code and all that was said. Reproducers stay there."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def run(line):
        code, out, errors = run_line(line)
        return code, out + errors

    return run
