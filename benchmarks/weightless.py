"""The time and the host memory that a compile from shapes takes, for gigabytes of weights."""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import waferc
from benchmarks.arguments import case_parser
from benchmarks.measuring import alone, peak_gib

LAYERS, WIDTH, BATCH = 4, 2**14, 8
_X = np.zeros((BATCH, WIDTH), np.float32)


def _jax(folder: Path, **options: Any) -> waferc.Program:
    def model(params: Any, x: Any) -> Any:
        for w in params:
            x = jax.nn.relu(x @ w.T)
        return x

    params = [jax.ShapeDtypeStruct((WIDTH, WIDTH), np.float32)] * LAYERS
    return waferc.compile(model, example_inputs=(params, _X), weights=["params"], **options)


def _torch(folder: Path, **options: Any) -> waferc.Program:
    import torch

    with torch.device("meta"):
        layers = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()) for _ in range(LAYERS)]
    module = torch.nn.Sequential(*(part for layer in layers for part in layer))
    return waferc.compile(module, example_inputs=(_X,), **options)


def _onnx(folder: Path, **options: Any) -> waferc.Program:
    import onnx

    body = " ".join(f"y{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(y{n})" for n in range(LAYERS))
    kind = f"float[{BATCH}, {WIDTH}]"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> g ({kind} x0) => ({kind} x{LAYERS}) {{{body}}}'
    )
    for n in range(LAYERS):
        weight = model.graph.initializer.add(name=f"w{n}", dims=[WIDTH, WIDTH])
        weight.data_type = onnx.TensorProto.FLOAT
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="absent.data")
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    return waferc.compile(path, no_weights=True, **options)


def _estimator(folder: Path, **options: Any) -> waferc.Program:
    import optax

    from estimator_api import CerebrasEstimator, CSRunConfig, EstimatorSpec, get_variable

    def model_fn(features: Any, labels: Any, mode: str) -> EstimatorSpec:
        for n in range(LAYERS):
            features = jax.nn.relu(features @ get_variable(f"w{n}", (WIDTH, WIDTH)))
        return EstimatorSpec(
            mode, loss=((features - labels) ** 2).mean(), train_op=optax.adam(1e-3)
        )

    estimator = CerebrasEstimator(model_fn, folder, config=CSRunConfig(cs_config=options))
    return estimator.compile(lambda: [(_X, _X)], no_weights=True)


CASES: dict[str, Callable[..., waferc.Program]] = {
    "jax": _jax,
    "torch": _torch,
    "onnx": _onnx,
    "estimator": _estimator,
}


def measure(name: str, mode: str, precision: str) -> str:
    logging.disable()  # The estimator would log its report.
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        program = CASES[name](Path(folder), mode=mode, precision=precision)
        program.verify()
        program.save(Path(folder, "artifact"))
    seconds = time.process_time() - start
    return (
        f"{name:<10}{mode:<10}{precision:<6}{seconds:5.0f} s {peak_gib() * 1024:6,.0f} MiB at most"
    )


def main() -> None:
    parser = case_parser(__doc__, CASES)
    parser.add_argument("--precision", default="mixed")
    arguments = parser.parse_args()
    print(f"{LAYERS * WIDTH**2 * 4 / 2**30:g} GiB of weights on wse2; each row is a new process")
    for name in arguments.names:
        for mode in ("pipelined", "streaming"):
            print(alone(measure, name, mode, arguments.precision), flush=True)


if __name__ == "__main__":
    main()
