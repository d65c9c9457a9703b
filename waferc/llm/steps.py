"""One step of a language model as an nn module: a prefill, or an update by AdamW."""

import inspect
from typing import Any

import torch
from transformers.models.auto import modeling_auto
from xdsl.dialects.builtin import ModuleOp

from frontends.torch.capture import capture
from frontends.torch.importer import import_graph
from frontends.torch.modules import slots_of
from frontends.torch.nesting import named_results
from frontends.torch.recorder import Recorder
from wafer_model.errors import Error

# PyTorch's defaults. No speed depends on them.
_RATE, _BETAS, _EPSILON, _DECAY = 1e-3, (0.9, 0.999), 1e-8, 1e-2
_LANGUAGE_MODELS = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values(),
}


def _accepted(module: Any, **keywords: Any) -> dict[str, Any]:
    known = inspect.signature(module.forward).parameters
    return {name: value for name, value in keywords.items() if name in known}


def prefill_step(module: Any, batch: int, sequence: int) -> ModuleOp:
    """A causal model gives the logits of the last position alone, and keeps no cache."""

    def step(recorder: Recorder) -> dict[str, torch.Tensor]:
        tokens = recorder.input("input_ids", (batch, sequence), torch.int64)
        options = _accepted(module, use_cache=False, logits_to_keep=1)
        with torch.no_grad():
            return named_results(module(input_ids=tokens, **options))

    return import_graph(capture(type(module).__name__, step, slots_of(module.eval())))


def training_step(module: Any, batch: int, sequence: int) -> ModuleOp:
    """The model's own loss and dropout, the backward pass, and one update of every parameter."""
    if (title := type(module).__name__) not in _LANGUAGE_MODELS:
        raise Error(
            f"{title}: it has no loss over tokens to train on. In `architectures`, name a causal "
            "or masked language model, such as LlamaForCausalLM or BertForMaskedLM."
        )
    parameters = {name: x for name, x in module.train().named_parameters() if x.requires_grad}
    means, squares = ({name: torch.zeros_like(x) for name, x in parameters.items()} for _ in "ms")
    count, slots = torch.zeros(()), slots_of(module)
    for prefix, held in (("exp_avg", means), ("exp_avg_sq", squares), ("", {"step": count})):
        slots.add(prefix, held)

    def step(recorder: Recorder) -> dict[str, torch.Tensor]:
        names = "input_ids", "labels"
        inputs = {name: recorder.input(name, (batch, sequence), torch.int64) for name in names}
        with torch.enable_grad():
            loss = module(**inputs, **_accepted(module, use_cache=False)).loss
        loss.backward()
        with torch.no_grad():
            count.add_(1)
            first, second = (1 - beta**count for beta in _BETAS)
            size, root = _RATE / first, second.sqrt()
            for name, weight in parameters.items():
                if (gradient := weight.grad) is not None:
                    mean, square = means[name], squares[name]
                    mean.copy_(mean * _BETAS[0] + gradient * (1 - _BETAS[0]))
                    square.copy_(square * _BETAS[1] + gradient * gradient * (1 - _BETAS[1]))
                    change = size * mean / (square.sqrt() / root + _EPSILON)
                    weight.copy_(weight * (1 - _RATE * _DECAY) - change)
        return {"loss": loss}

    return import_graph(capture(title, step, slots, training=True))
