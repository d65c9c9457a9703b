"""Pretrained models, compiled as their libraries load them, against eager PyTorch."""

import pytest

import waferc

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def tokens(count=7):
    return torch.randint(100, 5000, (1, count))


def padded():
    return {"input_ids": tokens(), "attention_mask": (torch.arange(7) < 5).long()[None]}


MODELS = {
    "distilbert/distilbert-base-uncased": ("AutoModel", padded),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", lambda: {"input_ids": tokens()}),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", padded),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        lambda: padded() | {"decoder_input_ids": tokens(3)},
    ),
    "openai/whisper-tiny": (
        "AutoModelForSpeechSeq2Seq",
        lambda: {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": tokens(3)},
    ),
    "google/vit-base-patch16-224": (
        "AutoModelForImageClassification",
        lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    ),
}


def assert_matches(model, inputs):
    from frontends.torch.nesting import named_results

    program = waferc.compile(model, example_inputs=inputs)
    found = program.run({name: x.numpy() for name, x in inputs.items()})
    with torch.no_grad():
        eager = named_results(model.eval()(**inputs))
        exact = named_results(model.float()(**inputs))
    assert found.keys() == eager.keys() and not program.report["host_ops"]

    def error(results):
        given = {name: torch.as_tensor(x).float() for name, x in results.items()}
        return max(
            (given[k] - x).abs().max() / x.abs().max() for k, x in exact.items() if x.numel()
        )

    ours = error({name: x.astype("float32") for name, x in found.items()})
    print(f"off by {ours:.2g} of the scale, and eager PyTorch by {error(eager):.2g}")
    # A bfloat16 model is held to PyTorch's own distance from float32.
    assert ours <= max(1e-4, 2 * error(eager))


@pytest.mark.parametrize("name", MODELS)
def test_transformers(name):
    torch.manual_seed(0)
    kind, draw = MODELS[name]
    assert_matches(getattr(pytest.importorskip("transformers"), kind).from_pretrained(name), draw())


def test_timm():
    torch.manual_seed(0)
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True)
    assert_matches(model, {"x": torch.randn(1, 3, 224, 224)})
