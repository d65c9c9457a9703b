"""Generated tokens against those of transformers, from models with random weights."""

import json

import numpy as np
import pytest

import waferc
from dialects import nn
from wafer_model.program.instructions import Collective, Recv, Send

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
slow = pytest.mark.slow

SIZES = {"vocab_size": 97, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 6, "max_position_embeddings": 32}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GROUPED = {"num_key_value_heads": 2}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": {},
    "gpt_neox": {"rotary_pct": 0.5},
    "opt": {"ffn_dim": 80, "word_embed_proj_dim": 48},
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 16},
    "phi": {},
    "phi3": GROUPED,
    "gemma": {"num_key_value_heads": 1, "head_dim": 8},
    "gemma2": GROUPED | {"head_dim": 8, "sliding_window": 4},
    "mistral": GROUPED | {"sliding_window": 4},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "gptj": {"rotary_dim": 4},
    "bloom": {},
    "falcon": {},
}
PROMPTS = [[5, 17, 80, 3], [44]]


def random_model(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn_like(weight))
    return model.eval()


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    found = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return found[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def model():
    return random_model("llama")


@pytest.fixture(scope="module")
def generator(model):
    return waferc.Generator(model, "12x10", context=13, batch=2, sampling=True)


def test_prompts_of_different_lengths_get_the_greedy_tokens(model, generator):
    found = generator.generate(PROMPTS, 10)
    assert [x.token_ids for x in found] == [greedy(model, prompt, 10) for prompt in PROMPTS]
    step = found[0].report["cycles_per_step"] / found[0].report["target"]["clock_hz"]
    waits = [x.report["seconds_to_first_token"] for x in found]
    assert waits == pytest.approx([len(prompt) * step for prompt in PROMPTS])


def test_an_end_token_stops_only_its_own_sequence(model, generator):
    first, second = (greedy(model, prompt, 8) for prompt in PROMPTS)
    end = next(token for token in first[2:] if token not in second)
    found = generator.generate(PROMPTS, 8, end_tokens=end)
    assert [x.token_ids for x in found] == [first[: first.index(end) + 1], second]


def test_samples_follow_the_seed_and_the_softmax(model, generator):
    def sample(seed, count=1):
        found = generator.generate([[44], [44]], count, temperature=0.7, seed=seed)
        return [x.token_ids for x in found]

    assert sample(1, 8) == sample(1, 8) != sample(2, 8)
    drawn = np.ravel([sample(seed) for seed in range(500)])
    wanted = (model(torch.tensor([[44]])).logits[0, 0] / 0.7).softmax(0).detach().numpy()
    spread = np.sqrt(wanted * (1 - wanted) * len(drawn))
    assert (np.abs(np.bincount(drawn, minlength=97) - wanted * len(drawn)) < 4 * spread + 2).all()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((PROMPTS, 11), {}, "need 14 positions, and the cache has 13. Ask for at most 10 new"),
        (([[1], [2], [3]], 1), {}, "batch=3"),
        (([97], 1), {}, "token ids from 0 to 96"),
        (([], 1), {}, "no tokens"),
        (("text", 1), {}, "needs a tokenizer"),
        (([1], 0), {}, "max_new_tokens is 0"),
        (([1], 1), {"end_tokens": [3, 97]}, "end_tokens: give a list of token ids from 0 to 96"),
        (([1], 1), {"temperature": float("nan")}, "temperature is nan"),
    ],
)
def test_bad_requests_are_refused(generator, arguments, options, message):
    with pytest.raises(waferc.Error, match=message):
        generator.generate(*arguments, **options)


def test_no_word_of_the_cache_is_sent_or_copied(generator):
    roles, caches = generator.program.report["state_roles"], 0
    for kernel in generator.program.phases[0].kernels:
        held = [b for b in kernel.buffers if b.kind == "state" and roles[b.source] == "cache"]
        caches += len(held)
        for step in kernel.program:
            if isinstance(step, Send | Recv | Collective):
                # Only the cache, and its 16-bit form, have both positions and features.
                shape = kernel.by_name[step.buffer].shape
                assert not (13 in shape and 4 in shape), step
    assert caches == 4


def test_the_rate_is_that_of_one_step_after_another(generator):
    report = generator.program.report
    assert report["serial"]
    assert report["cycles_per_step"] == report["first_step_cycles"]
    each = report["target"]["clock_hz"] / report["cycles_per_step"]
    assert report["tokens_per_second_per_user"] == pytest.approx(each)
    assert report["tokens_per_second"] == pytest.approx(2 * each)


@slow
@pytest.mark.parametrize(("family", "target"), [("llama", "12x10"), ("gpt2", "24x24")])
def test_the_cycle_engine_gives_the_tokens_in_the_estimated_time(family, target):
    model = random_model(family)
    generator = waferc.Generator(model, target, context=13)
    assert generator.generate([5, 17], 4, engine="cycle").token_ids == greedy(model, [5, 17], 4)
    measured = generator.program.simulate({"token": np.array([[3]])}).cycles_per_step
    assert generator.program.report["cycles_per_step"] == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    "family", [x if x == "gpt_neox" else pytest.param(x, marks=slow) for x in FAMILIES]
)
def test_the_step_of_each_family(family):
    from waferc.llm.decoding import decoding_step

    model, ids, state = random_model(family), torch.randint(3, 97, (3, 11)), {}
    step, wanted = decoding_step(model, 3, 11), model(ids).logits.argmax(-1).numpy()
    for at in range(11):
        outputs, state = nn.interpret(step, {"token": np.int32(ids[:, [at]].numpy())}, state)
        np.testing.assert_array_equal(outputs["next_token"][:, 0], wanted[:, at])


@slow
def test_a_repetition_penalty_is_that_of_transformers():
    model = random_model("qwen2")
    plain = greedy(model, PROMPTS[0], 24)
    model.generation_config.repetition_penalty = 1.8
    generator = waferc.Generator(model, "12x10", context=32)
    for _ in range(2):
        assert (
            generator.generate(PROMPTS[0], 24).token_ids == greedy(model, PROMPTS[0], 24) != plain
        )


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("bert", {}, "no causal language model"),
        ("mamba", {}, "other state than keys and values"),
        ("gpt_neo", {"attention_types": [[["local"], 2]], "window_size": 4}, "at most 4 tokens"),
    ],
)
@slow
def test_a_model_that_a_fixed_cache_would_change_is_refused(family, changes, message):
    with pytest.raises(waferc.Error, match=message):
        waferc.generate(random_model(family, **changes), [1, 2], "12x10", max_new_tokens=8)


@slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_command_continues_a_text_as_transformers_does(name, run_line):
    text, tokenizer = (
        "The largest chip in the world",
        transformers.AutoTokenizer.from_pretrained(name),
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    wanted = greedy(reference, tokenizer(text)["input_ids"], 32)
    code, out, errors = run_line(f"waferc generate {name} --prompt '{text}' --json")
    assert not code, errors
    found = json.loads(out)
    assert (found["token_ids"], found["text"]) == (wanted, tokenizer.decode(wanted))
    assert found["report"]["task"] == "decode"


@slow
@pytest.mark.parametrize("flags", ["", "--mode streaming", "--wafers 2"])
def test_the_command_continues_one_prompt_or_several(model, flags, tmp_path, run_line):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(97)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    first, second = (" ".join(f"w{n}" for n in greedy(model, x, 6)) for x in PROMPTS)
    line = f"waferc generate {tmp_path} --target 12x10 --max-new-tokens 6 {flags} --prompt w44"
    code, out, errors = run_line(line)
    assert (code, out.strip()) == (0, second) and "tokens/s" in errors
    code, out, _ = run_line(f"{line} --prompt 'w5 w17 w80 w3' --json")
    assert [x["text"] for x in json.loads(out)] == [second, first]


@slow
def test_a_cache_of_16_bits_changes_no_token_of_mixed_precision(model):
    from waferc.llm.decoding import RESIDENT, decoding_step

    wide = waferc.compile(decoding_step(model, 1, 13), "12x10", precision="mixed", **RESIDENT)
    narrow = waferc.Generator(model, "12x10", context=13, precision="mixed").program
    for token in np.arange(3, 16).reshape(-1, 1, 1):
        assert wide.run({"token": token}) == narrow.run({"token": token})
    keys = narrow.get_state()["cache.0.keys"].view(np.float16)
    np.testing.assert_array_equal(keys, wide.get_state()["cache.0.keys"].astype(np.float16))


@slow
def test_a_plan_takes_the_fewest_wafers_and_its_longest_context_fits(tmp_path):
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}
    config = SIZES | GROUPED | sizes | {"max_position_embeddings": 10**6}
    config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    (path := tmp_path / "config.json").write_text(json.dumps(config))

    def plan(target, sequence=16, **options):
        return waferc.plan(
            path, target, task="decode", batch=2, sequence=sequence, **options
        ).report

    roomy = plan("24x24")
    assert (roomy["fewest_wafers"], roomy["context_limit"]) == (1, "memory")
    assert plan("24x24", roomy["longest_context"])["fewest_wafers"] == 1
    with pytest.raises(waferc.Error):
        plan("24x24", 3 * roomy["longest_context"], wafers=1)
    several = plan("9x9")
    assert several["fewest_wafers"] == several["wafers"] > 1
    assert several["cycles_per_step"] > sum(several["system"]["wafer_cycles"])
    with pytest.raises(waferc.Error):
        plan("9x9", wafers=several["wafers"] - 1)


class Exported(torch.nn.Module):
    """A model as exporters write it: the cache goes in as `past`, and comes out one longer."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(*past[2 * layer : 2 * layer + 2], layer)
        hidden = (1.0 - mask[:, None, None]) * -1e30
        logits = self.model(ids, hidden, positions, cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


@slow
@pytest.mark.filterwarnings("ignore")
def test_an_onnx_decoder_keeps_past_on_the_wafer(model, tmp_path):
    names = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    ids, past = torch.randint(3, 97, (2, 7)), [torch.zeros(2, 2, 6, 8) for _ in names]
    torch.onnx.export(
        Exported(model), (ids[:, :1], torch.ones(2, 7), ids[:, :1].clone(), *past),
        path := tmp_path / "decoder.onnx", dynamo=False,
        input_names=["ids", "mask", "position_ids", *(f"past_key_values.{x}" for x in names)],
        output_names=["logits", *(f"present.{x}" for x in names)],
    )  # fmt: skip
    handed_back = waferc.compile(path, "12x10").report
    assert handed_back["serial"]
    assert handed_back["cycles_per_step"] == handed_back["first_step_cycles"]
    program = waferc.compile(path, "12x10", state={"past_key_values": "present"})
    assert list(program.report["state_roles"].values()) == ["cache"] * 4
    wanted = model(ids).logits.detach().numpy()
    for at in range(7):
        mask = np.tile(np.float32(np.arange(7) <= at), (2, 1))
        feeds = {"ids": ids[:, [at]].numpy(), "mask": mask, "position_ids": np.full((2, 1), at)}
        np.testing.assert_allclose(program.run(feeds)["logits"][:, 0], wanted[:, at], atol=1e-4)
