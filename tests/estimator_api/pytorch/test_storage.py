"""Saving, loading and resuming."""

import numpy as np
import pytest

from waferc import Error

torch = pytest.importorskip("torch")
nn = torch.nn


def test_a_state_comes_back_as_it_was(cstorch, tmp_path):
    weight, norm = torch.randn(3, 4).t(), nn.BatchNorm1d(2).state_dict()
    plain = {0: (1, 2.5, None), "tags": {"a"}, "a.b": [True, "é", float("inf")], "empty": {}}
    tensors = {"w": weight, "tied": weight, "half": weight.bfloat16(), "n": torch.tensor(2**40)}
    cstorch.save([plain, tensors, norm, np.arange(3)], path := tmp_path / "new" / "a.mdl")
    found = cstorch.load(path)
    assert found[0] == plain and found[2]._metadata == norm._metadata
    torch.testing.assert_close(found[1:3], [tensors, norm], rtol=0, atol=0)
    assert found[3].tolist() == [0, 1, 2]
    torch.save(tensors, tmp_path / "stock.pt")
    torch.testing.assert_close(cstorch.load(tmp_path / "stock.pt"), tensors)


def test_bad_files_and_states_are_refused(cstorch, tmp_path):
    cstorch.save({"w": torch.ones(9)}, path := tmp_path / "a.mdl")
    whole = path.read_bytes()
    with pytest.raises(Error, match="exists already"):
        cstorch.save({}, path)
    with pytest.raises(Error, match="model is a ReLU"):
        cstorch.save({"model": nn.ReLU()}, tmp_path / "b.mdl")
    torch.save(nn.ReLU(), tmp_path / "pickled.pt")
    newer = whole.replace(b'version\\": 1', b'version\\": 2')
    for contents, words in [
        (whole[:-1] + b"\1", "checksum"),
        (whole[:-5], "damaged"),
        (b"", "damaged"),
        (newer, "version 2"),
        ((tmp_path / "pickled.pt").read_bytes(), "no checkpoint of plain data"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(Error, match=words):
            cstorch.load(path)


@pytest.mark.parametrize("kind", ["CPU", pytest.param("CSX", marks=pytest.mark.slow)])
@pytest.mark.parametrize("own_generator", [False, True])
def test_resuming_gives_the_same_bits(cstorch, use, tmp_path, kind, own_generator):
    dataset = torch.utils.data.TensorDataset(torch.randn(12, 5), torch.randn(12, 3))

    def run(start):
        use(kind)
        torch.manual_seed(start)
        model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(0.5), nn.Linear(8, 3))
        compiled, optimizer = cstorch.compile(model), cstorch.optim.AdamW(model.parameters())
        schedule = cstorch.optim.lr_scheduler.LinearLR(optimizer, 0.1, 0.01, 8)
        sparsity = cstorch.sparse.configure(
            {"algorithm": "set", "sparsity": 0.5, "update": {"freq": 2}}
        )
        model.apply(sparsity)
        optimizer.apply(sparsity)
        generator = torch.Generator().manual_seed(7) if own_generator else None
        loader = cstorch.utils.data.DataLoader(
            torch.utils.data.DataLoader, dataset, 4, shuffle=True, generator=generator
        )
        parts = model, optimizer, schedule, sparsity, loader
        for part, state in zip(parts, cstorch.load(tmp_path / f"{start}.mdl") if start else ()):
            part.load_state_dict(state)

        @cstorch.trace
        def step(x, y):
            (compiled(x) - y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

        for number, batch in enumerate(cstorch.utils.data.DataExecutor(loader, 8 - start), 1):
            step(*batch)
            if not start:
                cstorch.save([part.state_dict() for part in parts], tmp_path / f"{number}.mdl")
        return model.state_dict()

    whole = run(0)
    for start in (3, 4):  # At the end of a pass, and within one.
        torch.testing.assert_close(run(start), whole, rtol=0, atol=0)
