"""What `waferc run` keeps between runs."""

import jax
import numpy as np
import pytest

import waferc
from wafer_model.artifact.folder import ROUTES, seal
from wafer_model.runtime import machine
from waferc.cli.run_cache import load_with_cache

FEEDS = {"x": np.random.default_rng(0).standard_normal((3, 331), np.float32)}


@pytest.fixture
def first_run(mlp, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # JAX's own cache stays as the other tests have it.
    settings = {"jax_enable_compilation_cache": True, "jax_compilation_cache_dir": ""}
    monkeypatch.setattr(type(jax.config), "values", jax.config.values | settings)
    waferc.compile(mlp, "7x5", dims={"batch": 3}).save(tmp_path / "artifact")
    return load_with_cache(tmp_path / "artifact").run(FEEDS)["y"]


def test_a_second_run_traces_no_routes(first_run, tmp_path, monkeypatch):
    monkeypatch.delattr(machine, "LoadedPhase")
    np.testing.assert_array_equal(load_with_cache(tmp_path / "artifact").run(FEEDS)["y"], first_run)


def test_a_damaged_entry_is_made_again(first_run, tmp_path):
    (entry,) = tmp_path.glob("cache/waferc/schedules/*")
    whole = entry.read_bytes()
    entry.write_bytes(whole[:-9])
    np.testing.assert_array_equal(load_with_cache(tmp_path / "artifact").run(FEEDS)["y"], first_run)
    assert entry.read_bytes() == whole


def test_an_edited_route_still_faults(first_run, tmp_path):
    folder = tmp_path / "artifact"
    np.savez(folder / ROUTES, **{name: x[1:] for name, x in dict(np.load(folder / ROUTES)).items()})
    with pytest.raises(waferc.Error, match="checksum"):
        load_with_cache(folder)
    seal(folder)
    with pytest.raises(waferc.Fault):
        load_with_cache(folder)
