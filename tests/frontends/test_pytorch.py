"""PyTorch modules through their ONNX export, against PyTorch."""

import numpy as np
import pytest

from dialects import nn
from dialects.diagnostics import Error
from frontends.functions import import_function

torch = pytest.importorskip("torch")


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(11, 6)
        self.encoder = torch.nn.TransformerEncoderLayer(6, 2, 9, batch_first=True)

    def forward(self, tokens, scale):
        hidden = self.encoder(self.embedding(tokens)) * scale
        return {"hidden": hidden, "best": hidden.argmax(-1)}


def test_a_module_keeps_its_names_numbers_and_mode():
    torch.manual_seed(0)
    module, tokens, scale = Scorer(), torch.randint(11, (3, 5)), torch.randn(6)
    imported = import_function(module, (tokens, scale.numpy()))
    assert module.encoder.dropout.training
    found = nn.interpret(imported, {"tokens": tokens.int().numpy(), "scale": scale.numpy()}).outputs
    for name, expected in module.eval()(tokens, scale).items():
        np.testing.assert_allclose(found[name], expected.detach().numpy(), 1e-5, 1e-5)
    assert "embedding.weight" in [op.record.name for op in imported.ops if op.name == "nn.constant"]


def test_examples_that_do_not_fit_are_explained():
    with pytest.raises(Error, match="Linear: PyTorch cannot export it"):
        import_function(torch.nn.Linear(3, 2), (torch.zeros(4, 5),))
