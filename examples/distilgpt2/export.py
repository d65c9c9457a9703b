"""GPT-2 in PyTorch, with a checkpoint's weights, exported to ONNX for one sequence length."""

import json
import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional


class NextToken(torch.nn.Module):
    """The logits that follow position `last`. Attention is causal, so padding changes nothing."""

    def __init__(self, weights_file: Path, config_file: Path) -> None:
        super().__init__()
        config = json.loads(config_file.read_text())
        self.layers, self.heads = config["n_layer"], config["n_head"]
        self.epsilon = config["layer_norm_epsilon"]
        for name, value in load_file(weights_file).items():
            # A checkpoint's attn.bias is the causal mask, and its lm_head a copy of wte.
            if not name.endswith((".attn.bias", ".masked_bias", "lm_head.weight")):
                self.register_buffer(name.removeprefix("transformer.").replace(".", "_"), value)

    def _pair(self, layer: str) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"{layer}_weight"), self.get_buffer(f"{layer}_bias")

    def _dense(self, layer: str, x: Tensor) -> Tensor:
        weight, bias = self._pair(layer)
        return x @ weight + bias

    def _norm(self, layer: str, x: Tensor) -> Tensor:
        weight, bias = self._pair(layer)
        return functional.layer_norm(x, [len(weight)], weight, bias, self.epsilon)

    def _attention(self, layer: str, x: Tensor) -> Tensor:
        length, width = map(int, x.shape)
        parts = self._dense(f"{layer}_c_attn", x).split(width, -1)
        query, key, value = (part.reshape(length, self.heads, -1).transpose(0, 1) for part in parts)
        scores = query @ key.transpose(1, 2) * (width // self.heads) ** -0.5
        seen = torch.ones(length, length, dtype=torch.bool).tril()
        mixed = torch.where(seen, scores, -1e30).softmax(-1) @ value
        return self._dense(f"{layer}_c_proj", mixed.transpose(0, 1).reshape(length, width))

    def forward(self, tokens: Tensor, last: Tensor) -> Tensor:
        table = self.get_buffer("wte_weight")
        x = functional.embedding(tokens[0], table)
        x = x + self.get_buffer("wpe_weight")[: int(tokens.shape[1])]
        for block in (f"h_{number}" for number in range(self.layers)):
            x = x + self._attention(f"{block}_attn", self._norm(f"{block}_ln_1", x))
            hidden = self._dense(f"{block}_mlp_c_fc", self._norm(f"{block}_ln_2", x))
            x = x + self._dense(f"{block}_mlp_c_proj", functional.gelu(hidden, approximate="tanh"))
        return self._norm("ln_f", x.index_select(0, last)) @ table.T


def export(weights_file: Path, config_file: Path, length: int, output: Path) -> int:
    """Gives the size of the weights in bytes."""
    model = NextToken(weights_file, config_file).eval()
    examples = torch.zeros(1, length, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    with warnings.catch_warnings():
        # The tracer warns that sizes become constants, which is the aim.
        warnings.simplefilter("ignore")
        # Folding would store the embedding table twice, once transposed for the head.
        torch.onnx.export(
            model, examples, output, input_names=["tokens", "last"], output_names=["logits"],
            dynamo=False, opset_version=18, do_constant_folding=False,
        )  # fmt: skip
    return sum(buffer.nbytes for buffer in model.buffers())
