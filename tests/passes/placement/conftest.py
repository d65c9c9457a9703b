import pytest


@pytest.fixture
def brief_search(monkeypatch):
    monkeypatch.setattr("passes.placement.search.race.WORK_PER_EFFORT", 500_000)
