"""Compile time of a 32-unit RNN against its steps. Ten times the steps must cost under twice."""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import waferc

UNITS, BATCH, FABRIC = 32, 8, "16x16"


def compile_seconds(steps: int) -> float:
    """CPU seconds. The program's results are then checked against JAX's."""
    rng = np.random.default_rng(steps)
    w, u = rng.standard_normal((2, UNITS, UNITS), np.float32) / 8
    xs = rng.standard_normal((steps, BATCH, UNITS), np.float32)

    def rnn(xs: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x @ u),) * 2, jnp.zeros_like(xs[0]), xs)[
            1
        ]

    start = time.process_time()
    program = waferc.compile(rnn, FABRIC, example_inputs=(xs,))
    seconds = time.process_time() - start
    np.testing.assert_allclose(program.run({"xs": xs})["output"], rnn(jnp.asarray(xs)), atol=1e-4)
    print(f"{steps:5} {seconds:8.2f} {program.report['cycles_per_step']:10,}")
    return seconds


def main() -> None:
    print("steps  seconds     cycles")
    _, short, long = map(compile_seconds, (5, 50, 500))  # The first pays for the imports.
    sys.exit(long >= 2 * short)


if __name__ == "__main__":
    main()
