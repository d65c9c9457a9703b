"""PyTorch modules, imported and compiled, against eager PyTorch."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import waferc
from dialects import nn as ir
from frontends.functions import import_function
from passes.pipeline import run_passes
from passes.simplify import SIMPLIFY

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def module_of(forward, **buffers):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, value in buffers.items():
        module.register_buffer(name, value)
    return module


def interpreted(module, **inputs):
    feeds = {name: (x if x.is_floating_point() else x.int()).numpy() for name, x in inputs.items()}
    return ir.interpret(import_function(module, inputs), feeds).outputs


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted.detach().numpy(), 1e-5, 1e-5)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.encoder = nn.TransformerEncoderLayer(6, 2, 9, batch_first=True).requires_grad_(False)
        self.norm, self.head = nn.RMSNorm(6), nn.Linear(6, 11)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, *, scale):
        logits = self.head(self.norm(self.encoder(self.embedding(tokens)) * scale))
        return {"logits": logits, "best": logits.argmax(-1)}


def test_a_module_keeps_its_names_numbers_and_mode():
    module, inputs = Scorer(), {"tokens": torch.randint(11, (3, 5)), "scale": torch.randn(6)}
    imported, found = import_function(module, inputs), interpreted(module, **inputs)
    assert module.encoder.dropout.training
    for name, wanted in module.eval()(**inputs).items():
        assert_close(found[name], wanted)
    weights = {op.record.name for op in imported.ops if isinstance(op, ir.ConstantOp)}
    assert "embedding.weight" in weights and "head.weight" not in weights
    layers = {op.layer for op in imported.ops if isinstance(op, ir.ComputeOp)}
    assert {"encoder.linear1", "norm", "head"} <= layers


def test_the_meta_device_gives_the_same_types_without_values():
    with torch.device("meta"):
        module = nn.Sequential(nn.Linear(2**15, 2**15), nn.LayerNorm(2**15))
    imported = import_function(module, np.zeros((1, 2**15), np.float32))
    weights = {op.record.name: op.weight for op in imported.ops if isinstance(op, ir.ConstantOp)}
    assert weights["0.weight"].array is None and weights["0.weight"].spec.size == 2**30


def through_a_view(self, x):
    y = x * 2
    y.view(-1).add_(1)
    return y + 0


def through_slices(self, x):
    y = x.clone()
    row, columns = y[1], y.t()[::2]
    columns.mul_(3)
    y[y > 1] = 0.5
    y.diagonal().zero_()
    return y + row


@pytest.mark.parametrize("forward", [through_a_view, through_slices])
def test_writes_through_views(forward):
    x = torch.randn(3, 5)
    assert_close(interpreted(module_of(forward), x=x)["output"], forward(None, x))


def test_the_module_and_its_examples_are_left_alone():
    module, x = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(4, 3)), torch.randn(2, 4)
    before = x.clone()
    import_function(module, (x,))
    assert torch.equal(x, before) and module.training


def adds_in_place(self, x):
    self.total.add_(x)
    return self.total * 1


def rebinds(self, x):
    self.total = self.total + x
    return self.total


@pytest.mark.parametrize("forward", [adds_in_place, rebinds])
def test_a_buffer_that_changes_is_state(forward):
    module, x = module_of(forward, total=torch.ones(4)), torch.randn(4)
    program = waferc.compile(module, "16x16", example_inputs=(x,))
    for count in (1, 2):
        assert_close(program.run({"x": x.numpy()})["output"], 1 + count * x)
    assert torch.equal(module.total, torch.ones(4))


def test_a_dataclass_names_the_outputs():
    result = dataclasses.make_dataclass("Result", ["logits", "hidden", "absent"])
    x = torch.randn(2, 3)
    found = interpreted(module_of(lambda _, x: result(x + 1, x * 2, None)), x=x)
    assert list(found) == ["logits", "hidden"]
    assert_close(found["hidden"], x * 2)


def test_bfloat16_with_numpy_examples():
    module, x = nn.Linear(4, 3).bfloat16(), torch.randn(2, 4).bfloat16()
    array = x.float().numpy().astype(ml_dtypes.bfloat16)
    found = waferc.compile(module, "16x16", example_inputs=(array,)).run({"input": array})["output"]
    wanted = module(x).detach().float().numpy()
    assert np.abs(found.astype(np.float32) - wanted).max() <= 2**-7 * np.abs(wanted).max()


def branches(self, x):
    return x * 2 if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (module_of(branches), f"test_modules.py:{branches.__code__.co_firstlineno + 1}: Python br"),
        (module_of(lambda _, x: x[x > 0]), "test_modules.py:.*depend"),
        (module_of(lambda _, x: torch.linalg.svdvals(x)), "svd.*is not supported"),
        (nn.Linear(3, 2), "Linear: PyTorch cannot trace it"),
    ],
)
def test_refusals_name_the_place(module, words):
    with pytest.raises(waferc.Error, match=words):
        waferc.compile(module, "16x16", example_inputs=(torch.ones(4, 5),))


def test_random_numbers_have_their_distributions_and_change_each_step():
    def forward(self, x):
        dropped = torch.native_dropout(x, 0.3, True)[0]
        return torch.rand_like(x), torch.randn(x.shape), dropped, torch.randperm(50)

    x = np.ones((200, 200), np.float32)
    imported = import_function(module_of(forward), (x,))
    first = ir.interpret(imported, {"x": x})
    uniform, normal, dropped, order = first.outputs.values()
    moments = [uniform.mean(), uniform.var(), normal.mean(), normal.var(), (dropped == 0).mean()]
    np.testing.assert_allclose(moments, [1 / 2, 1 / 12, 0, 1, 0.3], atol=0.02)
    np.testing.assert_allclose(np.unique(dropped), [0, 1 / 0.7])
    assert abs(np.corrcoef(uniform.ravel(), normal.ravel())[0, 1]) < 0.02
    assert sorted(order) == list(range(50)) != list(order)
    assert (ir.interpret(imported, {"x": x}, first.state).outputs["output_0"] != uniform).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(5, 3, 2, bidirectional=True),
        lambda: nn.GRU(5, 3),
        lambda: nn.Sequential(nn.Conv1d(4, 6, 2, groups=2), nn.GroupNorm(3, 6), nn.MaxPool1d(2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(4, 3, 3, 2)),
        lambda: nn.utils.spectral_norm(nn.Linear(5, 3)),
    ],
)
def test_layers_on_the_wafer(build):
    module, x = build(), torch.randn(3, 4, 5)
    program = waferc.compile(module, "40x40", example_inputs=(x,))
    wanted = torch.utils._pytree.tree_leaves(module.eval()(x))
    for found, y in zip(program.run({"input": x.numpy()}).values(), wanted, strict=True):
        assert_close(found, y)


@pytest.mark.slow
def test_pytorchs_samples_match_and_try_every_core_op():
    from benchmarks import aten_conformance

    results = aten_conformance.run(samples=2)
    assert (results.wrong, results.untried) == ([], [])


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x * x,
        lambda x: x**2,
        lambda x: x << 16,
        lambda x: x[None] @ x[:, None],
        lambda x: x.prod(),
        lambda x: (x * 30_000).cumsum(0),
        lambda x: (x.float() * 1e5).long(),
        lambda x: x.new_zeros(1).index_add(0, torch.zeros_like(x), x * 30_000),
    ],
)
def test_an_int64_result_past_32_bits_stops_the_step(compute):
    module, small = module_of(lambda _, x: compute(x)), torch.tensor([3, -700])
    np.testing.assert_array_equal(interpreted(module, x=small)["output"], compute(small))
    with pytest.raises(waferc.Error, match="needs more than the 32 bits"):
        interpreted(module, x=torch.tensor([60_000, 70_000]))


@pytest.mark.parametrize("mask", [None, (5, 7), (2, 1, 5, 7), (6, 5, 7)])
def test_heads_that_share_keys_do_not_repeat_them(mask):
    def forward(self, q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, self.mask, enable_gqa=True)

    module = module_of(forward, mask=mask and torch.randn(mask))
    inputs = {"q": torch.randn(2, 6, 5, 4)} | {name: torch.randn(2, 2, 7, 4) for name in "kv"}
    assert_close(interpreted(module, **inputs)["output"], module(**inputs))
    run_passes(SIMPLIFY, imported := import_function(module, inputs))
    assert "nn.broadcast" not in str(imported)


@pytest.mark.parametrize("function", [torch.det, torch.logdet])
def test_a_determinant_runs_on_the_host_if_that_is_allowed(function):
    # The logarithm's matrices have determinants below float32's range.
    x = (torch.eye(9) + torch.randn(2, 9, 9) / 9) * (1e-6 if function is torch.logdet else 1)
    module = module_of(lambda self, x: function(x * 2))
    with pytest.raises(waferc.Error, match="--allow-host"):
        waferc.compile(module, "6x6", example_inputs=(x,))
    program = waferc.compile(module, "6x6", example_inputs=(x,), allow_host=True)
    assert_close(*program.run({"x": x.numpy()}).values(), module(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [
        {"n_fft": 8, "center": False},
        {"n_fft": 7, "hop_length": 3, "win_length": 4, "normalized": True, "onesided": False},
        {"n_fft": 6, "window": torch.hann_window(6), "pad_mode": "constant"},
    ],
)
def test_a_short_time_fourier_transform_in_real_numbers(settings):
    module = module_of(lambda self, x: torch.stft(x, **settings, return_complex=False))
    x = torch.randn(2, 23)
    assert_close(*interpreted(module, x=x).values(), module(x))


def test_a_determinants_gradient_is_refused():
    def gradient(self, x):
        with torch.enable_grad():
            return torch.autograd.grad(torch.det(x := x.detach().requires_grad_()), x)[0]

    with pytest.raises(waferc.Error, match="a determinant has no gradient"):
        interpreted(module_of(gradient), x=torch.eye(3))


def test_an_index_past_its_axis_does_not_reach_the_next_row():
    table, rows, columns = torch.randn(3, 4), torch.tensor([0, 2, 1]), torch.tensor([5, -1, -5])
    module = module_of(lambda self, table, rows, columns: table[rows, columns])
    found = interpreted(module, table=table, rows=rows, columns=columns)
    assert_close(*found.values(), torch.stack([torch.zeros(()), table[2, 3], torch.zeros(())]))


def test_an_infinity_may_become_an_integer_that_is_not_used():
    module = module_of(lambda self, x: torch.where(x < 1, 0, 8 + x.log().long()))
    x = torch.tensor([0.0, 9.0])
    assert_close(*interpreted(module, x=x).values(), module(x))


def test_a_range_past_32_bits_is_an_error():
    module = module_of(lambda self, x: x + torch.arange(0, 2**32, 2**30))
    with pytest.raises(waferc.Error, match="needs more than the 32 bits"):
        interpreted(module, x=torch.zeros(4))


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_part_or_an_exported_program_is_refused():
    x, layer = torch.zeros(2, 3), nn.Linear(3, 2)
    for model in (nn.Sequential(torch.jit.script(layer)), torch.export.export(layer, (x,))):
        with pytest.raises(waferc.Error, match="or export it to ONNX"):
            import_function(model, (x,))
