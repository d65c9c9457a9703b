"""One step of a language model as an nn module: a prefill, or an update by AdamW."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import masking_utils
from transformers.models.auto import modeling_auto
from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from frontends.torch.capture import capture
from frontends.torch.importer import import_graph
from frontends.torch.modules import slots_of
from frontends.torch.nesting import named_results
from frontends.torch.recorder import Recorder
from passes.pipeline import run_passes
from passes.simplify import SIMPLIFY
from wafer_model.errors import Error
from waferc.llm.layers import sample_of
from waferc.llm.stretching import GRADIENT, stretched

# PyTorch's defaults. No speed depends on them.
_RATE, _BETAS, _EPSILON, _DECAY = 1e-3, (0.9, 0.999), 1e-8, 1e-2
_LANGUAGE_MODELS = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values(),
}


def _accepted(module: Any, **keywords: Any) -> dict[str, Any]:
    known = inspect.signature(module.forward).parameters
    return {name: value for name, value in keywords.items() if name in known}


# While it is traced, transformers would build a mask for each sequence, in case it packs several.
@mock.patch.object(masking_utils, "find_packed_sequence_indices", lambda _: None)
def _whole_step(module: Any, trace: Callable[[], ModuleOp], as_loops: bool) -> ModuleOp:
    """Without weights, a few layers are traced if they prove to repeat. Otherwise all are."""
    if as_loops and module.device.type == "meta" and (sample := sample_of(module)):
        # A model that counts its layers by its config fails with fewer.
        with sample.alone(), contextlib.suppress(Error):
            few = trace()
            if not any(isinstance(op, nn.ProblemOp) for op in few.ops):
                run_passes(SIMPLIFY, few)
                if whole := stretched(few, sample):
                    return whole
    return trace()


def prefill_step(module: Any, batch: int, sequence: int, as_loops: bool = True) -> ModuleOp:
    """A causal model gives the logits of the last position alone, and keeps no cache."""

    def step(recorder: Recorder) -> dict[str, torch.Tensor]:
        tokens = recorder.input("input_ids", (batch, sequence), torch.int64)
        options = _accepted(module, use_cache=False, logits_to_keep=1)
        with torch.no_grad():
            return named_results(module(input_ids=tokens, **options))

    def trace() -> ModuleOp:
        return import_graph(capture(type(module).__name__, step, slots_of(module.eval())))

    return _whole_step(module, trace, as_loops)


def gradient_step(module: Any, batch: int, sequence: int) -> ModuleOp:
    """The model's own loss and dropout, and the backward pass. The parameters are state."""
    parameters = {name: x for name, x in module.train().named_parameters() if x.requires_grad}

    def step(recorder: Recorder) -> dict[str, torch.Tensor]:
        names = "input_ids", "labels"
        inputs = {name: recorder.input(name, (batch, sequence), torch.int64) for name in names}
        with torch.enable_grad():
            loss = module(**inputs, **_accepted(module, use_cache=False)).loss
        loss.backward()
        gradients = {GRADIENT + name: x.grad for name, x in parameters.items()}
        return {"loss": loss} | {name: x for name, x in gradients.items() if x is not None}

    graph = capture(type(module).__name__, step, slots_of(module), training=True)
    return import_graph(graph, state=parameters)


def training_step(module: Any, batch: int, sequence: int, as_loops: bool = True) -> ModuleOp:
    """The loss, its gradients, and one update of every parameter."""
    if (title := type(module).__name__) not in _LANGUAGE_MODELS:
        raise Error(
            f"{title}: it has no loss over tokens to train on. In `architectures`, name a causal "
            "or masked language model, such as LlamaForCausalLM or BertForMaskedLM."
        )
    step = _whole_step(module, lambda: gradient_step(module, batch, sequence), as_loops)
    add_adamw(step)
    return step


def add_adamw(step: ModuleOp) -> None:
    """Turns each gradient that the step gives into an update."""
    b = nn.Builder(step)
    states = {op.record.name: op for op in step.ops if isinstance(op, nn.StateOp)}
    outputs = [op for op in step.ops if isinstance(op, nn.OutputOp)]
    count = b.state("step", np.float32(0))
    b.update(count, count := count + 1)
    first, second = (1 - b.map("pow", beta, count) for beta in _BETAS)
    size, root = _RATE / first, b.map("sqrt", second)
    for output in (op for op in outputs if op.record.name.startswith(GRADIENT)):
        state = states[name := output.record.name.removeprefix(GRADIENT)]
        weight, gradient, b.layer = b.of(state.result), b.of(output.value), state.layer
        step.body.block.erase_op(output)
        zeros = np.zeros(weight.shape, np.float32) if state.weight.has_values else weight.spec
        mean, square = (b.state(f"{slot}.{name}", zeros) for slot in ("exp_avg", "exp_avg_sq"))
        b.update(mean, mean := mean * _BETAS[0] + gradient * (1 - _BETAS[0]))
        b.update(square, square := square * _BETAS[1] + gradient * gradient * (1 - _BETAS[1]))
        change = size * mean / (b.map("sqrt", square) / root + _EPSILON)
        b.update(weight, weight * (1 - _RATE * _DECAY) - change)
