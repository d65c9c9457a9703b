"""Tensors that no PE could hold a row of: each case compiles, and is compared with plain JAX."""

import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import waferc
from benchmarks.arguments import case_parser
from benchmarks.random_graphs import relative_error
from benchmarks.workloads import mlp
from frontends.jax.functions import lower_jax
from frontends.stablehlo import Signature, import_stablehlo

TOLERANCE = 1e-4
_RNG = np.random.default_rng(0)


class Outcome(NamedTuple):
    program: waferc.Program
    error: float


def _normal(*shape: int) -> np.ndarray:
    return _RNG.standard_normal(shape, np.float32)


def _compared(
    function: Callable[..., Any], inputs: list[Any], target: str, **options: Any
) -> Outcome:
    program = waferc.compile(function, target, example_inputs=inputs, **options)
    found = program.run({port.name: x for port, x in zip(program.inputs, inputs)}).values()
    expected = jax.tree.leaves(jax.jit(function)(*inputs))
    return Outcome(program, max(map(relative_error, found, expected)))


def _streamed() -> Outcome:
    forward, x = mlp([1024] * 5, 512)
    return _compared(forward, [x], "64x64", mode="streaming")


def _embedding(rows: int = 30_000, width: int = 64, count: int = 65_536) -> Outcome:
    adam, ids, labels = (
        optax.adam(1e-2),
        _RNG.integers(0, rows, count, np.int32),
        _normal(count, width),
    )
    table = _normal(rows, width)
    leaves, tree = jax.tree.flatten((table, adam.init(table)))

    def step(ids: Any, labels: Any, *leaves: Any) -> list[Any]:
        table, moments = jax.tree.unflatten(tree, leaves)
        loss, slope = jax.value_and_grad(lambda t: ((t[ids] - labels) ** 2).sum() / 2)(table)
        change, moments = adam.update(slope, moments)
        return [loss, *jax.tree.leaves((table + change, moments))]

    state = {f"state{n}": np.asarray(leaf) for n, leaf in enumerate(leaves)}
    signature = Signature(["ids", "labels"], ["loss"], state, list(state), list(state))
    program = waferc.compile(
        import_stablehlo(lower_jax(step, [ids, labels, *leaves]), signature), "128x128"
    )
    found = [
        program.run({"ids": ids, "labels": labels})["loss"],
        *map(program.get_state().get, state),
    ]
    return Outcome(program, max(map(relative_error, found, jax.jit(step)(ids, labels, *leaves))))


CASES: dict[str, Callable[[], Outcome]] = {
    "product_2048": lambda: _compared(
        jnp.matmul, [_normal(2048, 2048), _normal(2048, 2048)], "128x128"
    ),
    "streamed_layers": _streamed,
    "top_5": lambda: _compared(lambda x: jax.lax.top_k(x, 5), [_normal(50_000)], "64x64"),
    "sort": lambda: _compared(jnp.sort, [_normal(50_000)], "64x64"),
    "running_sum": lambda: _compared(jnp.cumsum, [_normal(50_000)], "64x64"),
    "long_vector": lambda: _compared(
        lambda x: (jnp.tanh(x), (x * x).sum()), [_normal(10**7)], "64x64"
    ),
    "mean_of_product": lambda: _compared(
        lambda x, y: (x @ y).mean(0), [_normal(4096, 96), _normal(96, 3000)], "64x64"
    ),
    "embedding_adam": _embedding,
}


def main() -> None:
    print("| Case | Fabric | Cycles a step | Error | Seconds |\n|---|---|--:|--:|--:|")
    worst = 0.0
    for name in case_parser(__doc__, CASES).parse_args().names:
        start, (program, error) = time.perf_counter(), CASES[name]()
        cycles, worst = program.report["cycles_per_step"], max(worst, error)
        print(
            f"| {name} | {program.target.name} | {cycles:,} | {error:.0e} | "
            f"{time.perf_counter() - start:.0f} |",
            flush=True,
        )
    sys.exit(not worst <= TOLERANCE)


if __name__ == "__main__":
    main()
