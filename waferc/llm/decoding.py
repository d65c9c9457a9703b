"""One token of a causal language model as an nn module, with the key-value cache as state."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import Cache
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from xdsl.dialects.builtin import ModuleOp

from dialects import nn
from frontends.arguments import keep_as_state
from frontends.torch.capture import capture
from frontends.torch.importer import RANDOM_SEED, RANDOM_STEP, import_graph
from frontends.torch.modules import slots_of
from frontends.torch.recorder import Recorder
from frontends.torch.tensors import spec_of
from passes.pipeline import run_passes, with_plugins
from passes.simplify import DECODING, SIMPLIFY
from passes.simplify.caches import NarrowCaches
from wafer_model.errors import Error
from wafer_model.isa import Half
from waferc.compiler.driver import TargetLike, compile
from waferc.program import Program

TOKEN, NEXT_TOKEN = "token", "next_token"
# State besides the cache. Every kernel keeps its own copy, so no flow has to bring them.
POSITION, TEMPERATURE = "position", "temperature"
RESIDENT = {"mode": "pipelined", "objective": "latency"}
_CACHE = "cache."
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


class _TracedCache(Cache):
    """Keys and values as [position, sequence, head, feature], so a token writes one row.

    A layer's tensors appear when it first writes, as inputs of the trace.
    """

    def __init__(self, recorder: Recorder, position: torch.Tensor, length: int) -> None:
        super().__init__(layers=[])
        self._recorder, self._position, self._length = recorder, position, length
        self.written: dict[str, torch.Tensor] = {}

    def _write(self, name: str, new: torch.Tensor) -> torch.Tensor:
        if new.dim() != 4 or new.shape[2] != 1 or name in self.written:
            raise ValueError("its layers do not each cache one key and one value for a token")
        row = new.permute(2, 0, 1, 3)
        table = self._recorder.input(name, (self._length, *row.shape[1:]), new.dtype)
        self.written[name] = table.index_put((self._position.reshape(1),), row)
        return self.written[name].permute(1, 2, 0, 3)

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys = self._write(f"{_CACHE}{layer_idx}.keys", key_states)
        return keys, self._write(f"{_CACHE}{layer_idx}.values", value_states)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._position

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._length, 0

    @property
    def is_compileable(self) -> bool:
        return True


@contextlib.contextmanager
def _plain_kernels(module: Any) -> Iterator[None]:
    """Fused attention would scale the whole cache at every token, and grouped experts have shapes
    that depend on data."""
    config = module.config
    before = config._attn_implementation, config._experts_implementation
    config._attn_implementation, config._experts_implementation = "eager", "batched_mm"
    try:
        yield
    finally:
        config._attn_implementation, config._experts_implementation = before


def _cache_keyword(module: Any, length: int) -> str:
    """Refuses the models that a cache of fixed length would change."""
    config = module.config
    known = inspect.signature(module.forward).parameters
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    keyword = next((name for name in ("cache", "past_key_values") if name in known), None)
    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    encodes = config.is_encoder_decoder or (masked and not getattr(config, "is_decoder", True))
    if not keyword or not module.can_generate() or encodes:
        raise Error(
            f"{type(module).__name__}: it is no causal language model with a key-value cache. "
            "Give one that is, such as LlamaForCausalLM or GPT2LMHeadModel."
        )
    if others := sorted(kinds - _ATTENTION):
        raise Error(
            f"{type(module).__name__}: its {others[0]} layers keep other state than keys and "
            "values. Give a model whose layers all use attention."
        )
    if "local" in getattr(config, "attention_layers", ()) and length > config.window_size:
        raise Error(
            f"{type(module).__name__}: its local attention counts back from the cache's end, and "
            f"not from the token. Give a context of at most {config.window_size:,} tokens."
        )
    return keyword


def _penalized(scores: torch.Tensor, seen: torch.Tensor, penalty: float) -> torch.Tensor:
    return torch.where(seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)


def decoding_step(
    module: Any,
    batch: int,
    length: int,
    sampling: bool = False,
    repetition_penalty: float = 1.0,
    half: Half | None = None,
) -> ModuleOp:
    """From TOKEN to NEXT_TOKEN, for `batch` sequences that all stand at POSITION.

    The cache holds `length` tokens, in the format `half` for mixed precision. Without `sampling`
    the likeliest token is chosen.
    """
    keyword, known = _cache_keyword(module, length), inspect.signature(module.forward).parameters
    place = {"device": module.device}
    position, temperature = torch.zeros((), dtype=torch.int64), torch.ones(())
    slots = slots_of(module.eval())
    slots.add("", {POSITION: position, TEMPERATURE: temperature})

    def step(masked: bool, recorder: Recorder) -> dict[str, torch.Tensor]:
        token = recorder.input(TOKEN, (batch, 1), torch.int64)
        # Some models add to the cache's length in place.
        cache = _TracedCache(recorder, position.clone(), length)
        offered = {
            keyword: cache,
            "use_cache": True,
            "position_ids": position.reshape(1, 1),
        }
        if masked:
            offered["attention_mask"] = torch.ones(batch, length, dtype=torch.int64, **place)
        with torch.no_grad():
            given = {name: x for name, x in offered.items() if name in known}
            scores = module(input_ids=token, **given).logits[:, 0].float()
            state = cache.written
            if not state:
                raise ValueError("it writes nothing to the key-value cache")
            if repetition_penalty != 1:
                seen = recorder.input("seen", scores.shape, torch.bool)
                state["seen"] = seen | (torch.arange(scores.shape[1], **place) == token)
                scores = _penalized(scores, state["seen"], repetition_penalty)
            if sampling:
                # With Gumbel noise, the largest score is a sample of the softmax.
                scores = scores - temperature * torch.empty_like(scores).exponential_().log()
            outputs = {NEXT_TOKEN: scores.argmax(1, keepdim=True)}
            outputs |= {f"next.{name}": x.clone() for name, x in state.items()}
            position.add_(1)
        return outputs

    with _plain_kernels(module):
        try:
            graph = capture(type(module).__name__, functools.partial(step, False), slots)
        except Error:
            # Without a padding mask, some models make one whose size is the position.
            graph = capture(type(module).__name__, functools.partial(step, True), slots)
    found = import_graph(graph, state=[TEMPERATURE])
    specs = {name: spec_of(x.meta["val"]) for name, x in graph.inputs.items() if name != TOKEN}
    weightless = module.device.type == "meta"
    first = {name: x if weightless else np.zeros(x.shape, x.dtype) for name, x in specs.items()}
    keep_as_state(found, {name: f"next.{name}" for name in specs}, first)
    run_passes(
        [*SIMPLIFY, *with_plugins([*DECODING, *([NarrowCaches(half)] if half else [])])], found
    )
    return found


def compile_decoder(
    module: Any, step: ModuleOp, target: TargetLike, batch: int, options: Mapping[str, Any]
) -> Program:
    """Unless `options` say otherwise, the weights stay and the step is planned for latency."""
    states = (op for op in step.ops if isinstance(op, nn.StateOp))
    length = next(op.weight.spec.shape[0] for op in states if op.record.name.startswith(_CACHE))
    program = compile(step, target, batch=batch, **{**RESIDENT, **options})
    report = program.report
    facts = {
        "task": "decode",
        "architecture": type(module).__name__,
        "parameters": sum(x.numel() for x in module.parameters()),
        "sequence": length,
        "tokens_per_second": report["samples_per_second"],
        "tokens_per_second_per_user": report["samples_per_second"] / batch,
    }
    program._set_report(report | facts)
    return program


def restart(program: Program, sampling: tuple[float, int] | None) -> None:
    """Empties the cache. `sampling` is the temperature and the seed, for a step that has them."""
    roles, old = program.report["state_roles"], program.get_state()
    state = {name: np.zeros_like(old[name]) for name, role in roles.items() if role == "cache"}
    state[POSITION] = np.zeros((), np.int32)
    if sampling:
        state[TEMPERATURE] = np.array(sampling[0], np.float32)
        state |= {
            RANDOM_SEED: np.array(sampling[1], np.uint32),
            RANDOM_STEP: np.zeros((), np.uint32),
        }
    program.set_state(state)
