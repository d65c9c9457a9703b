"""The speed of what waferc emits, at default settings, beside its goals and its bound."""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import waferc
from benchmarks.arguments import case_parser
from benchmarks.encoder import encoder
from benchmarks.onnx_networks import network
from benchmarks.workloads import mlp, training_step


class Workload(NamedTuple):
    """`goal` is a share of the peak if it is below 1, and else the most cycles of a step."""

    title: str
    compile: Callable[[], waferc.Program]
    goal: float


def _deep_mlp(precision: str) -> waferc.Program:
    forward, x = mlp([512] * 33, 256)
    return waferc.compile(forward, "64x64", example_inputs=(x,), precision=precision)


def _network(name: str) -> waferc.Program:
    model, dims, _ = network(name)
    return waferc.compile(model, dims=dims)


WORKLOADS = {
    "mlp": Workload("32 layers of width 512, batch 256, on 64x64", lambda: _deep_mlp("fp32"), 0.7),
    "mlp_mixed": Workload("The same in mixed precision", lambda: _deep_mlp("mixed"), 0.6),
    "bert": Workload(
        "BERT-base's shape, 32 x 128 tokens, mean-pooled, mixed",
        lambda: waferc.compile(encoder(12, 768, batch=32, pooled=True), precision="mixed"),
        0.4,
    ),
    "resnet50": Workload("ResNet-50, batch 1", lambda: _network("resnet50"), 18_000),
    "minilm": Workload("MiniLM, 8 x 128 tokens", lambda: _network("minilm"), 50_000),
    "fc_mnist": Workload(
        "fc_mnist's training step", lambda: training_step("fc_mnist", "wse2"), 25_000
    ),
    "transformer_lm": Workload(
        "transformer_lm's training step", lambda: training_step("transformer_lm", "wse2"), 90_000
    ),
}


def _meets(report: dict[str, Any], goal: float) -> bool:
    return report["efficiency"] >= goal if goal < 1 else report["cycles_per_step"] <= goal


def main() -> None:
    names, missed = case_parser(__doc__, WORKLOADS).parse_args().names, False
    print("| Workload | Cycles a step | Planned | Bound | Efficiency | Goal | CPU seconds |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for title, compile_it, goal in map(WORKLOADS.__getitem__, names):
        start, report = time.process_time(), compile_it().report
        missed |= not (met := _meets(report, goal))
        cells = (
            f"{report['cycles_per_step']:,}",
            f"{report['planned_cycles']:,}",
            f"{report['lower_bound']['cycles']:,.0f}",
            f"{report['efficiency']:.1%}",
            (f"{goal:.0%}" if goal < 1 else f"{goal:,}") + ", missed" * (not met),
            f"{time.process_time() - start:.0f}",
        )
        print(f"| {title} | {' | '.join(cells)} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
