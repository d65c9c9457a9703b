"""Turns an imported model's inputs into weights and state, and takes the values out of weights."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter

from dialects import nn
from dialects.diagnostics import Error
from dialects.nn import TensorSpec, isa
from dialects.nn.types import WeightAttr
from dialects.nn.weights import is_data
from frontends.caches import growing_axis, write_in_place
from frontends.extras import comes_from

# An input's first value. A type alone gives a weight without values.
First = np.ndarray | TensorSpec


def drop_values(module: ModuleOp) -> None:
    for op in module.ops:
        if isinstance(op, nn.DataOp) and is_data(op.weight.spec):
            op.data = WeightAttr(nn.Weight(op.weight.spec, None, op.weight.repeats))


def _inputs(module: ModuleOp) -> dict[str, nn.InputOp]:
    return {op.record.name: op for op in module.ops if isinstance(op, nn.InputOp)}


def _outputs(module: ModuleOp) -> dict[str, nn.OutputOp]:
    return {op.record.name: op for op in module.ops if isinstance(op, nn.OutputOp)}


def _has_problems(module: ModuleOp) -> bool:
    """If so, the import may have left out inputs and outputs, and the module says why."""
    return any(isinstance(op, nn.ProblemOp) for op in module.ops)


def _replace(fed: nn.InputOp, kind: type[nn.DataOp], first: First) -> nn.DataOp:
    spec = nn.spec_of(fed.result)
    weight = nn.Weight(spec, None if isinstance(first, TensorSpec) else first, opaque=True)
    Rewriter.replace_op(fed, made := kind(nn.Named(fed.record.name), (), [spec], "", weight))
    return made


def keep_as_state(module: ModuleOp, results: Mapping[str, str], first: Mapping[str, First]) -> None:
    """Each input in `results` starts as `first`, and after a step is the output named there."""
    if _has_problems(module):
        return
    inputs, outputs = _inputs(module), _outputs(module)
    for source, result in results.items():
        old, new = nn.spec_of(inputs[source].result), nn.spec_of(outputs[result].value)
        if old != new:
            raise Error(
                f"state: {source} is {old}, and {result}, which replaces it, is {new}. State keeps "
                "its shape and type, so write into a tensor of the full size."
            )
        state = _replace(inputs[source], nn.StateOp, first[source]).result
        if (value := outputs[result].value) is not state:
            module.body.block.add_op(nn.UpdateOp(nn.Named(), [state, value]))
    for result in dict.fromkeys(results.values()):
        Rewriter.erase_op(outputs[result])


def _under(root: str, names: Iterable[str], keyword: str, kind: str) -> list[str]:
    """The leaves of a nested argument or result."""
    for inside in f"{root}/", f"{root}.":
        if found := [name for name in names if name == root or name.startswith(inside)]:
            return found
    roots = ", ".join(dict.fromkeys(name.partition("/")[0] for name in names))
    raise Error(f"{keyword}: the model has no {kind} {root!r}. Name one of {roots}.")


def _first_value(name: str, spec: TensorSpec, example: Any) -> First:
    """A copy, so that the program does not follow later writes to the example."""
    from frontends.stablehlo import narrowed

    if comes_from(example, "torch") and not example.is_meta:
        from frontends.torch.tensors import to_numpy

        example = to_numpy(example)
    if getattr(example, "is_meta", False) or (
        hasattr(example, "shape") and not hasattr(example, "__array__")
    ):
        return spec
    array = narrowed(example, name)
    if isa.spec_of_array(array) != spec:
        raise Error(f"{name}: its example is {isa.spec_of_array(array)}. Give one of type {spec}.")
    return np.array(array, order="C")


def hold_arguments(
    module: ModuleOp,
    examples: Mapping[str, Any],
    weights: Collection[str],
    state: Mapping[str, str],
) -> None:
    """`weights` become constants and `state` state, with the values of their examples.

    State that has no example starts as zeros, and so does a decoder's `past`.
    """
    if _has_problems(module):
        return
    inputs, outputs = _inputs(module), _outputs(module)
    constants = [leaf for root in weights for leaf in _under(root, inputs, "weights", "argument")]
    results: dict[str, str] = {}
    for source, result in state.items():
        old = _under(source, inputs, "state", "argument")
        new = [result + leaf.removeprefix(source) for leaf in old]
        if odd := sorted(set(new) ^ set(_under(result, outputs, "state", "result"))):
            raise Error(
                f"state: {source} and {result} are nested differently, as at {odd[0]}. Return the "
                "new state in the structure of the old."
            )
        results |= zip(old, new)
    if len(set(results.values())) == len(outputs):
        raise Error("state: it takes every result of the model. Return an output as well.")

    growing = {
        name: axis
        for name, result in results.items()
        if (axis := growing_axis(inputs[name].result, outputs[result].value)) is not None
    }
    for name, axis in growing.items():
        write_in_place(module, inputs[name], outputs[results[name]].value, axis)
    inputs = _inputs(module)

    def first(name: str) -> First:
        spec = nn.spec_of(inputs[name].result)
        if name in examples and name not in growing:
            return _first_value(name, spec, examples[name])
        if name not in results:
            raise Error(f"weights: {name} has no value. Give it in example_inputs.")
        return np.zeros(spec.shape, isa.DTYPES[spec.dtype])

    # A training step's parameters may be named in both.
    for name in dict.fromkeys(name for name in constants if name not in results):
        _replace(inputs[name], nn.ConstantOp, first(name))
    keep_as_state(module, results, {name: first(name) for name in results})
