"""A small BERT, Llama and CNN train on the wafer model as in eager PyTorch."""

import copy

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.slow
SIZES = {
    "vocab_size": 37, "hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 2,
    "num_attention_heads": 2, "max_position_embeddings": 9, "initializer_range": 0.2,
}  # fmt: skip


def text():
    tokens, mask = torch.randint(37, (3, 7)), torch.arange(7) < torch.tensor([[7], [4], [6]])
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def bert(dropout=0.0):
    library = pytest.importorskip("transformers")
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return library.BertForMaskedLM(library.BertConfig(**SIZES, **rates)), text


def llama():
    library = pytest.importorskip("transformers")
    return library.LlamaForCausalLM(library.LlamaConfig(**SIZES, num_key_value_heads=1)), text


class Convolutional(nn.Sequential):
    def forward(self, images, labels):
        return {"loss": nn.functional.cross_entropy(super().forward(images), labels)}


def cnn(activation=nn.Tanh, pool=nn.AvgPool2d):
    layers = nn.Conv2d(2, 5, 3, padding=1, bias=False), nn.BatchNorm2d(5), activation(), pool(3, 2)
    rest = nn.Conv2d(5, 6, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)
    return Convolutional(*layers, *rest), lambda: {
        "images": torch.randn(4, 2, 9, 7), "labels": torch.randint(3, (4,))
    }  # fmt: skip


def step_of(model, optimizer):
    def step(batch):
        optimizer.zero_grad()
        (loss := model(**batch)["loss"]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step


def assert_within_scale(found, wanted):
    for name, y in wanted.items():
        # Softmax ignores the bias of keys, which so holds nothing but rounding errors.
        scale = wanted[name.replace("key.bias", "query.bias")].abs().max()
        assert (found[name] - y).abs().max() <= 1e-4 * scale, name


@pytest.mark.parametrize("build", [bert, llama, cnn])
def test_twenty_steps_of_momentum(cstorch, use, executor, build):
    (model, draw), backend = build(), use(target="wse2")
    eager, batches = copy.deepcopy(model), [draw() for _ in range(20)]
    step = step_of(eager, torch.optim.SGD(eager.parameters(), 0.05, 0.9))
    wanted = torch.stack([step(batch) for batch in batches])
    optimizer = cstorch.optim.SGD(model.parameters(), 0.05, 0.9)
    step = cstorch.trace(step_of(cstorch.compile(model), optimizer))
    found = torch.stack([step(batch) for batch in executor(batches)])
    assert_within_scale(model.state_dict() | {"": found}, eager.state_dict() | {"": wanted})
    assert not backend.programs["step"].report["host_ops"]


def test_gradients_through_relu_and_max_pooling(cstorch, use):
    (model, draw), _ = cnn(nn.ReLU, nn.MaxPool2d), use()
    eager, batch, compiled = copy.deepcopy(model), draw(), cstorch.compile(model)
    eager(**batch)["loss"].backward()
    cstorch.trace(lambda batch: compiled(**batch)["loss"].backward())(batch)
    assert_within_scale(*({k: x.grad for k, x in m.named_parameters()} for m in (model, eager)))


def test_bert_learns_under_dropout(cstorch, use, executor):
    (model, draw), _ = bert(0.1), use(target="wse2")
    optimizer, batch = torch.optim.AdamW(model.parameters(), 0.0), draw()
    step, losses = cstorch.trace(step_of(cstorch.compile(model), optimizer)), []
    for each in executor([batch], 40):
        losses.append(step(each).item())
        optimizer.param_groups[0]["lr"] = 0.02 * (len(losses) >= 3)
    assert len(set(losses[:3])) == 3 and losses[-1] < losses[0] / 2


@pytest.mark.parametrize(("name", "size"), [("gpt2", 2), ("llama", 3), ("bert", 2)])
def test_twenty_streamed_steps_in_micro_batches(cstorch, use, executor, name, size):
    """Layers are rolled and recomputed, attention and loss are chunked, and a sample is left."""
    library, sizes = pytest.importorskip("transformers"), {"vocab_size": 61, "num_hidden_layers": 4}
    sizes = SIZES | sizes | {"max_position_embeddings": 26}
    if name == "gpt2":
        sizes |= dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        model = library.GPT2LMHeadModel(library.GPT2Config(**sizes))
    elif name == "llama":
        model = library.LlamaForCausalLM(library.LlamaConfig(**sizes, num_key_value_heads=1))
    else:
        sizes |= dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0)
        model = library.BertForMaskedLM(library.BertConfig(**sizes))

    def draw():
        tokens, mask = torch.randint(61, (7, 26)), torch.arange(26) < torch.randint(9, 27, (7, 1))
        labels = tokens.masked_fill(~mask, -100)
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}

    backend = use(target="5x4", mode="streaming", recompute="on", chunk="on")
    eager, batches = copy.deepcopy(model), [draw() for _ in range(20)]
    step = step_of(eager, torch.optim.SGD(eager.parameters(), 0.05, 0.9))
    wanted = torch.stack([step(batch) for batch in batches])
    optimizer = cstorch.optim.SGD(model.parameters(), 0.05, 0.9)
    step = cstorch.trace(step_of(cstorch.compile(model), optimizer))
    found = torch.stack([step(batch) for batch in executor(batches, micro_batch_size=size)])
    assert_within_scale(model.state_dict() | {"": found}, eager.state_dict() | {"": wanted})
    report = backend.programs["step"].report
    assert (report["micro_batch"], report["chunk"], report["recompute"]) == (size, "on", "on")
