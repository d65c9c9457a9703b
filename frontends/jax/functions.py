"""JAX functions to StableHLO, and on to the nn dialect."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error, first_lines
from frontends.stablehlo import Functions, Signature, import_stablehlo, read_module
from frontends.trees import bind_examples, named_outputs


def lower_jax(function: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> Functions:
    """StableHLO whose `main` has exactly the function's flat arguments and results."""
    # Lowering for one fixed platform gives the same module on every host.
    traced = jax.jit(function, keep_unused=True).trace(*arguments)
    return read_module(traced.lower(lowering_platforms=("cpu",)).compiler_ir())


def import_jax(function: Callable[..., Any], example_inputs: Any) -> ModuleOp:
    bound = bind_examples(function, example_inputs)
    examples = {name: _described(name, leaf) for name, leaf in bound.leaves.items()}
    outputs: list[str] = []

    def flat(*leaves: Any) -> list[Any]:
        results = named_outputs(bound.call(function, dict(zip(examples, leaves))))
        outputs[:] = results
        return list(results.values())

    title = getattr(function, "__name__", type(function).__name__)
    try:
        functions = lower_jax(flat, list(examples.values()))
    except (TypeError, ValueError, IndexError, AttributeError, RecursionError) as error:
        shapes = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in examples.items())
        raise Error(
            f"{title}: JAX cannot trace it on {shapes}: {first_lines(error)}\nMake it work under "
            "jax.jit with these example_inputs."
        ) from error
    if not outputs:
        raise Error(f"{title}: it returns no arrays. Return the results to compute.")
    declared = {name: x.dtype.name for name, x in examples.items() if x.dtype.name.endswith("64")}
    return import_stablehlo(functions, Signature(list(examples), outputs, declared=declared))


def _described(name: str, example: Any) -> jax.ShapeDtypeStruct:
    if not isinstance(example, jax.ShapeDtypeStruct | jax.Array):
        example = np.asarray(example)
    if not isinstance(example.dtype, np.dtype) or example.dtype.kind in "OUS":
        raise Error(
            f"{name}: an example of type {example.dtype} is no array of numbers. Pass arrays (for "
            "a key, jax.random.key_data), and bind other arguments with functools.partial."
        )
    return jax.ShapeDtypeStruct(example.shape, example.dtype)
