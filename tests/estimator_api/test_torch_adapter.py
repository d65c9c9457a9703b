"""`apply_torch` trains as PyTorch's autograd does, and `apply_onnx` has its gradients at kinks."""

import copy

import jax
import numpy as np
import optax
import pytest

from estimator_api import CerebrasEstimator, CSRunConfig, EstimatorSpec
from estimator_api.adapters import apply_torch

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Net(nn.Module):
    """Each branch has weights of its own, and a gradient that only autograd knows."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(8))
        self.embedding, self.norm = nn.Embedding(3, 4, padding_idx=0), nn.BatchNorm1d(4)
        self.temperature = nn.Parameter(torch.tensor(0.5))
        nn.init.zeros_(self.layers[4].bias)

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self

    def forward(self, x, tokens):
        h = [layer(x) for layer in self.layers]
        with torch.no_grad():
            unseen = h[1] * 2
        heads, mask = h[5][None, None], torch.ones(8, 8).tril(-1) > 0
        attended = functional.scaled_dot_product_attention(heads, heads, heads, mask)[0, 0]
        h[7][:, ::2] *= 3
        parts = h[0].detach(), unseen, Reversed.apply(h[2]), h[3] * self.temperature.exp()
        rest = h[4].relu(), attended, self.norm(h[6]), h[7], self.embedding(tokens)
        return sum((*parts, *rest))


def trained(folder, module, batches):
    def model_fn(features, labels, mode):
        loss = ((apply_torch(module, training=True, **features) - labels) ** 2).mean()
        return EstimatorSpec(mode, loss=loss, train_op=optax.sgd(0.02))

    config = CSRunConfig(cs_ip="local", cs_config={"target": "40x40"})
    return CerebrasEstimator(model_fn, folder, config=config).train(lambda: batches)


def test_gradients_are_autograds(tmp_path, assert_matches):
    torch.manual_seed(0)
    module, every_other = Net(), torch.arange(8)[:, None] % 2
    batches = [
        ({"x": torch.randn(8, 4) * every_other, "tokens": torch.arange(8) % 3}, torch.randn(8, 4))
        for _ in range(3)
    ]
    reference = copy.deepcopy(module).train()
    optimizer = torch.optim.SGD(reference.parameters(), 0.02)
    for features, labels in batches:
        optimizer.zero_grad()
        functional.mse_loss(reference(**features), labels).backward()
        optimizer.step()
    wanted = {
        name: x.numpy() for name, x in reference.state_dict().items() if "batches" not in name
    }
    assert_matches(trained(tmp_path, module, jax.tree.map(np.asarray, batches)), wanted)


def test_dropout_masks_the_gradient_as_it_masks_the_result(tmp_path):
    module = nn.Sequential(nn.Linear(1, 400, bias=False), nn.Dropout(0.25))
    nn.init.ones_(module[0].weight)
    batch = {"input": np.ones((1, 1), np.float32)}, np.full((1, 400), -1, np.float32)
    moved = 1 - trained(tmp_path, module, [batch]).get_variable_value("0.weight")
    assert 0.17 < (moved == 0).mean() < 0.33
    np.testing.assert_allclose(moved[moved != 0], 0.02 * 2 * (4 / 3 + 1) * 4 / 3 / 400, 1e-3)


KINKS = {
    "y = Relu(x)": torch.relu,
    "y = LeakyRelu<alpha=0.2>(x)": lambda x: functional.leaky_relu(x, 0.2),
    "y = Selu(x)": functional.selu,
    "y = Softplus(x)": functional.softplus,
    "y = Abs(x)": torch.abs,
    "y = Clip(x, zero, six)": functional.relu6,
    "y = Clip(x, zero, one)": lambda x: x.where((x >= 0) & (x <= 1), x.detach().clamp(0, 1)),
    "y = ReduceL2<axes=[1]>(x)": lambda x: x.norm(dim=1),
    "y = ReduceL1<axes=[1]>(x)": lambda x: x.norm(1, dim=1),
}


@pytest.mark.parametrize("node", KINKS)
def test_onnx_gradients_at_kinks(node):
    import onnx

    from frontends.jax.from_onnx import OnnxFunction

    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 17]> net (float[2,5] x) => (float[?,?] y)
        <float zero = {{0}}, float one = {{1}}, float six = {{6}}> {{ {node} }}"""
    )
    x = np.array([[0, 0, 0, 0, 0], [-1, 0, 0.5, 1, 6]], np.float32)
    function, leaf = OnnxFunction(model, x), torch.tensor(x, requires_grad=True)
    value, found = jax.value_and_grad(lambda x: function(x, {})[0]["y"].sum())(x)
    (wanted := KINKS[node](leaf).sum()).backward()
    np.testing.assert_allclose(value, wanted.item(), 1e-5)
    np.testing.assert_allclose(found, leaf.grad, 1e-5)
