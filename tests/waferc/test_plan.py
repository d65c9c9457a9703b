"""`waferc plan`: its steps against PyTorch's, and its reports against compiles with weights."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest

import waferc
from codegen.fingerprint import fingerprint
from codegen.report.page.summary import key_figures
from dialects import nn
from passes.pipeline import run_passes
from passes.simplify import SIMPLIFY

torch = pytest.importorskip("torch")
slow = pytest.mark.slow

SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 53}
SIZES |= {"intermediate_size": 40, "max_position_embeddings": 16}
LLAMA = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
BERT = SIZES | {"model_type": "bert", "architectures": ["BertForMaskedLM"]}
GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 53}
GPT2 |= {"n_embd": 24, "n_layer": 1, "n_head": 4, "n_positions": 16}


@pytest.fixture
def written(tmp_path):
    """Saves a config, and gives its path and its model with random weights."""
    transformers = pytest.importorskip("transformers")

    def write(config):
        (path := tmp_path / "config.json").write_text(json.dumps(config))
        torch.manual_seed(0)
        kind = getattr(transformers, config["architectures"][0])
        return path, kind(transformers.AutoConfig.from_pretrained(path))

    return write


@slow
def test_the_training_step_is_pytorchs_adamw(written):
    from waferc.llm.steps import training_step

    model = written(LLAMA)[1]
    step, eager = training_step(model, 2, 7), copy.deepcopy(model)
    optimizer, state = torch.optim.AdamW(eager.parameters()), {}
    for tokens in torch.randint(53, (3, 2, 7)):
        feeds = dict.fromkeys(("input_ids", "labels"), tokens.int().numpy())
        outputs, state = nn.interpret(step, feeds, state)
        optimizer.zero_grad()
        (loss := eager(tokens, labels=tokens).loss).backward()
        optimizer.step()
        np.testing.assert_allclose(outputs["loss"], loss.item(), 1e-5)
    for name, weight in eager.named_parameters():
        # Three steps move a weight by up to 3e-3.
        np.testing.assert_allclose(state[name], weight.detach(), atol=2e-5, err_msg=name)


@slow
@pytest.mark.parametrize("kinds", [["full"], ["sliding", "full"]])
def test_a_step_stretched_from_a_few_layers_trains_all_as_pytorch_does(written, kinds):
    from waferc.llm import layers, steps, stretching

    types = [f"{kind}_attention" for kind in kinds * 11][:11]
    config = SIZES | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
    config |= {"num_hidden_layers": 11, "num_key_value_heads": 2, "layer_types": types}
    config |= {"use_sliding_window": True, "sliding_window": 5, "max_position_embeddings": 350}
    model = written(config)[1]
    with (sample := layers.sample_of(model)).alone():
        run_passes(SIMPLIFY, few := steps.gradient_step(model, 1, 350))
    assert sample.period == len(kinds) and sample.traced < 11
    step, tokens = stretching.stretched(few, sample), torch.randint(53, (1, 350))
    (loss := model(tokens, labels=tokens).loss).backward()
    states = {op.record.name: op.weight for op in step.ops if isinstance(op, nn.StateOp)}
    parameters = dict(model.named_parameters())

    def whole(name, take):
        """A state's place in the whole model. A traced layer after the loop is one of the last."""
        if found := re.fullmatch(r"(.*)\[(\d+)::(\d+)\](.*)", name):
            numbers = range(int(found[2]), 11, int(found[3]))[: states[name].spec.shape[0]]
            return np.stack([take(parameters[f"{found[1]}{n}{found[4]}"]) for n in numbers])
        last = re.sub(r"[2-9]", lambda number: str(int(number[0]) + len(sample.rest)), name)
        return np.asarray(take(parameters[last]))

    feeds = dict.fromkeys(("input_ids", "labels"), tokens.int().numpy())
    outputs = nn.interpret(step, feeds, {x: whole(x, torch.detach) for x in states}).outputs
    np.testing.assert_allclose(outputs["loss"], loss.item(), 1e-5)
    for name in states:
        expected = whole(name, lambda x: x.grad)
        np.testing.assert_allclose(outputs[f"gradient:{name}"], expected, atol=1e-6, err_msg=name)
    assert sum(x.spec.size for x in states.values()) == model.num_parameters()


@slow
def test_a_sweep_and_the_page_give_tokens_a_second(written, run_line):
    written(LLAMA | {"num_hidden_layers": 9})
    flags = "--task prefill --sequence 7 --target 32x32 --precision mixed --json"
    report = json.loads(run_line(f"waferc plan . --batch 3 {flags} -o out")[1])
    per_token = 9 * (4 * 24 * 24 + 3 * 24 * 40 + 2 * 7 * 24)
    assert report["multiply_adds"] == pytest.approx(3 * (7 * per_token + 24 * 53), rel=0.01)
    assert report["seconds_to_first_token"] == report["first_step_cycles"] / 850e6
    rows = json.loads(run_line(f"waferc sweep . --batch 1,3 {flags} --no-smallest")[1])["rows"]
    assert rows[1]["outcome"]["tokens_per_second"] == report["tokens_per_second"]
    run_line("waferc report out --html page.html")
    assert "Tokens/s" in [figure.label for figure in key_figures(report)]


@slow
@pytest.mark.parametrize(
    ("config", "task", "options"),
    [
        (LLAMA, "train", {"mode": "streaming", "precision": "mixed"}),
        (LLAMA, "prefill", {}),
        (GPT2, "train", {}),
        (BERT, "train", {"mode": "streaming"}),
    ],
)
def test_a_plan_has_the_programs_of_the_model_with_weights(written, config, task, options):
    from waferc.llm import steps

    path, model = written(config)
    planned = waferc.plan(path, "32x32", task=task, batch=2, sequence=7, **options)
    step = steps.training_step if task == "train" else steps.prefill_step
    whole = waferc.compile(step(model, 2, 7), "32x32", **options)
    assert fingerprint(planned.phases) == fingerprint(whole.phases) and not planned.has_weights
    report = planned.report
    assert report["tokens_per_second"] == pytest.approx(14 * 850e6 / report["cycles_per_step"])
    assert report["parameters"] == model.num_parameters()
    if options.get("mode") == "streaming":
        stored = report["stored_bytes"]
        assert stored["parameter"] == pytest.approx(4 * report["parameters"], rel=0.01)
        assert stored["optimizer_slot"] == 8 * report["parameters"]


def test_the_command_counts_the_backward_pass_and_saves(written, run_line):
    written(LLAMA)[0].write_text(json.dumps(LLAMA), "utf-8-sig")
    line = "waferc plan . --task train --batch 2 --sequence 7 --target 32x32 --json -o out"
    report = json.loads(run_line(line)[1])
    per_token = 2 * (4 * 24 * 24 + 3 * 24 * 40 + 2 * 7 * 24) + 24 * 53
    assert report["multiply_adds"] == pytest.approx(3 * 14 * per_token, rel=0.01)
    assert "Tokens/s" in waferc.load("out").report_text


@slow
@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (json.dumps(LLAMA), "--task serve --sequence 7", "train"),
        (json.dumps(LLAMA), "--task train --sequence 0", "1 or more"),
        (json.dumps(LLAMA), "--task train --sequence 17", "positions for 16"),
        (json.dumps(LLAMA | {"architectures": ["Llama"]}), "--task train --sequence 7", "no model"),
        (json.dumps(BERT | {"architectures": ["BertModel"]}), "--task train --sequence 7", "loss"),
        ("{", "--task train --sequence 7", "cannot read its config"),
    ],
)
def test_a_mistake_is_explained(written, shell, text, flags, message):
    Path("config.json").write_text(text)
    code, said = shell(f"waferc plan config.json --batch 2 {flags}")
    assert code == 1 and message in said


def test_a_streamed_sweep_takes_an_assumed_sparsity(written):
    step = {"task": "prefill", "sequence": 4, "batches": 1, "targets": "6x6", "smallest": False}
    mode = {"modes": "streaming", "precisions": "fp32", "assumed_sparsity": 0.5}
    (row,) = waferc.sweep(written(GPT2)[0], **step, **mode).rows
    assert row.outcome


def test_architectures_that_are_no_list_are_refused(tmp_path):
    pytest.importorskip("transformers")
    (path := tmp_path / "config.json").write_text(json.dumps(GPT2 | {"architectures": 7}))
    with pytest.raises(waferc.Error, match="names no model class"):
        waferc.plan(path, task="prefill", batch=1, sequence=4)
