"""A backend for each test, and a loop that runs a step on given batches."""

import pytest


@pytest.fixture
def cstorch(monkeypatch):
    torch = pytest.importorskip("torch")
    import estimator_api.pytorch as cstorch

    monkeypatch.setattr(cstorch.amp, "_settings", dict(cstorch.amp._settings))
    torch.manual_seed(0)
    return cstorch


@pytest.fixture
def use(cstorch, tmp_path):
    def backend(kind="CSX", **options):
        return cstorch.backend(kind, tmp_path / "artifacts", **{"target": "40x40"} | options)

    return backend


@pytest.fixture
def executor(cstorch):
    data = cstorch.utils.data
    return lambda batches, *more, **named: data.DataExecutor(
        data.DataLoader(lambda: batches), *more, **named
    )
