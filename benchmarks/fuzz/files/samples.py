"""Small, sound models and files, to be damaged or kept as fixtures."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx.parser
import optax

import waferc
from benchmarks.fuzz.cases import Arrays
from benchmarks.random_graphs import random_case
from estimator_api import CerebrasEstimator, EstimatorSpec, dropout, get_variable
from wafer_model.target import resolve_target

_CONVOLUTIONAL = """
<ir_version: 9, opset_import: ["": 19]>
sample (float[2, 2, 6, 5] x) => (float[2, 7] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, filters)
    r = Relu(c)
    p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    f = Flatten(p)
    y = MatMul(f, w)
}"""
_WITH_A_HOST_OP = """
<ir_version: 9, opset_import: ["": 19]>
sample (float[4, 3, 3] x) => (float[4] y) { r = Relu(x)  d = Det(r)  y = Neg(d) }"""

PARAMS = """\
train_input: {batch_size: 4}
model: {mixed_precision: false, fp16_type: bfloat16}
optimizer:
  optimizer_type: adamw
  learning_rate:
    - {scheduler: Linear, initial_learning_rate: 0.0, end_learning_rate: 0.01, steps: 2}
    - {scheduler: Constant, learning_rate: 0.01}
  beta1: 0.9
  max_gradient_norm: 1.0
  exclude_from_weight_decay: [bias]
  loss_scaling_factor: dynamic
sparsity:
  algorithm: gmp
  sparsity: {type: linear, init: 0.05, slope: 0.0025}
  update: {freq: 20, stop: 301}
runconfig:
  max_steps: 2
  target: 8x8
  replicas: 1
  tf_random_seed: 1
  save_summary_steps: 50
  keep_checkpoint_max: 2
"""
KGRAPH = """\
(*
width=60
height=48
wdeltat=1
wlength=4
wadapter=50
memlimit=900
*)
input[0] n=[12 12 3] name='x'
conv[1] W=12 H=10 R=3 S=5 C=3 K=8 T=1 U=1 name='stem'
cblock[2] f=16 h=12 w=12 name='down'
dblock[3] f=16 h=6 w=6 name='tail'
input[0]:_ -> conv[1]:x, shape:[12][12][3]
conv[1]:y -> cblock[2]:x, shape:[12][12][8]
cblock[2]:y -> dblock[3]:x, shape:[6][6][16]
"""
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 19,
    "max_position_embeddings": 16,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "tie_word_embeddings": True,
}
TARGET = waferc.Target(width=8, height=6).model_dump(mode="json") | {
    "version": 1,
    "base": "wse2",
    "unusable": [{"x": 4, "y": 1, "width": 2, "height": 2}],
}


def whole_numbers(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)


def convolutional_model() -> onnx.ModelProto:
    model = onnx.parser.parse_model(_CONVOLUTIONAL)
    for name, shape in {"filters": (3, 2, 3, 3), "w": (18, 7)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(whole_numbers(*shape), name))
    return model


def feeds_for(program: waferc.Program) -> Arrays:
    return {port.name: whole_numbers(*port.shape) for port in program.inputs}


def inference() -> waferc.Program:
    return waferc.compile(convolutional_model(), "8x8")


def streamed_training() -> waferc.Program:
    return waferc.compile(random_case(3, "train_mlp", scale=1).module, "4x4", mode="streaming")


def wse3() -> waferc.Program:
    """It has flows between kernels, a spread and a reduce."""
    target = resolve_target("wse3").model_copy(update={"width": 10, "height": 8})
    return waferc.compile(random_case(4, "train_mlp", scale=1).module, target)


def cbfloat16() -> waferc.Program:
    """Its weights need more bits than the format has, so its results show the rounding."""
    model = convolutional_model()
    weights = np.random.default_rng(0).integers(-3000, 3000, (18, 7)).astype(np.float32)
    model.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(weights, "w"))
    return waferc.compile(model, "6x5", precision="mixed", half="cbfloat16")


def replicated_training() -> waferc.Program:
    return waferc.compile(random_case(1, "train_mlp", scale=1).module, "10x8", replicas=2)


def with_a_host_op() -> waferc.Program:
    return waferc.compile(onnx.parser.parse_model(_WITH_A_HOST_OP), "4x4", allow_host=True)


def _layers(training: bool, **options: Any) -> waferc.Program:
    def forward(weights: Any, x: Any) -> Any:
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    def step(weights: Any, x: Any) -> Any:
        loss, slopes = jax.value_and_grad(lambda weights: forward(weights, x).sum())(weights)
        return loss, [w - slope for w, slope in zip(weights, slopes)]

    examples = [whole_numbers(5, 5) + n for n in range(4)], whole_numbers(8, 5)
    options |= {"state": {"weights": "output_1"}} if training else {"weights": ["weights"]}
    return waferc.compile(step if training else forward, "4x3", example_inputs=examples, **options)


def shared_batch() -> waferc.Program:
    """Two wafers, each with a loop over micro-batches around loops over streamed layers."""
    return _layers(True, mode="streaming", wafers=2, micro_batch=2)


def wafer_chain() -> waferc.Program:
    return _layers(False, mode="pipelined", wafers=2)


def model_fn(features: Any, labels: Any, mode: str, params: Any) -> EstimatorSpec:
    """A checkpoint among the test fixtures holds this model's variables."""
    y = dropout(features, 0.25, True) @ get_variable("w", (5, 3)) + get_variable("bias", (3,))
    return EstimatorSpec(mode, loss=((y - labels) ** 2).mean(), train_op=optax.adam(0.05))


def input_fn(params: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    values = np.arange(8 * 4 * 8, dtype=np.float32).reshape(8, 4, 8) ** 2 % 11 - 5
    return [(batch[:, :5], batch[:, 5:]) for batch in values]


def estimator(model_dir: Path) -> CerebrasEstimator:
    return CerebrasEstimator(model_fn, model_dir=model_dir)
