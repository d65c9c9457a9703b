"""Walks a StableHLO module, inlining calls, and builds the nn module."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from dialects.diagnostics import Error, Problem, ShapeError, limits
from dialects.nn import TensorSpec, Value, isa
from frontends.refusals import AlreadyReported, Unsupported, dynamic_shape
from frontends.stablehlo import (
    control,
    elementwise,
    indexing,
    layout,
    products,
    random_bits,
    reductions,
    sorting,
    windows,
)
from frontends.stablehlo.names import split_scope
from frontends.stablehlo.reader import Functions, Op, Region, Type
from frontends.stablehlo.tensors import Handler, Tensor, as_tensor
from frontends.stablehlo.unrolled_size import callee_of, check_unrolled_size, too_many_ops
from frontends.tensor_ops import NARROWER
from frontends.turns import TurnBuilder

HANDLERS: dict[str, Handler] = {
    **control.HANDLERS,
    **elementwise.HANDLERS,
    **indexing.HANDLERS,
    **layout.HANDLERS,
    **products.HANDLERS,
    **random_bits.HANDLERS,
    **reductions.HANDLERS,
    **sorting.HANDLERS,
    **windows.HANDLERS,
}
_UNCHANGED = {"copy", "optimization_barrier", "sharding_constraint"}
_GROWING = {
    "abs", "add", "convolution", "dot", "dot_general", "multiply", "negate", "power", "reduce",
    "reduce_window", "scatter", "square", "subtract",
}  # fmt: skip
# Converts and shifts of uint64 build the keys of random numbers, and keep both words.
_ARITHMETIC = {"int64": _GROWING | {"convert", "shift_left"}, "uint64": _GROWING}
_REMEDIES = {
    "rng": "Draw random numbers from a seed, as tf.random.stateless_uniform does",
    "custom_call": "Remove it from the model, or do that work in the input pipeline",
}


@dataclass(frozen=True)
class Signature:
    """What the arguments and results of `main` stand for, by name and in order.

    The arguments are the inputs, then the weights; a weight not named in `state` is a constant,
    and one that is None has no values. The results are the outputs, then the new values of the
    states in `updates`.
    """

    inputs: Sequence[str]
    outputs: Sequence[str]
    weights: Mapping[str, np.ndarray | None] = field(default_factory=dict)
    state: Collection[str] = ()
    updates: Sequence[str] = ()
    # The caller's dtype of an input, where the framework has already narrowed it.
    declared: Mapping[str, str] = field(default_factory=dict)


@functools.cache
def held_dtype(dtype: Any) -> np.dtype[Any]:
    """PEs hold 64-bit numbers in 32 bits."""
    return np.dtype(NARROWER.get(np.dtype(dtype).name, dtype))


def narrowed(array: Any, name: str) -> np.ndarray:
    array = np.asarray(array)
    held = array.astype(held_dtype(array.dtype), copy=False)
    if held is not array and array.dtype.kind in "iu" and np.any(held != array):
        raise Error(f"{name}: a value needs more than 32 bits. Keep integers below 2**31.")
    return held


def import_stablehlo(functions: Functions, signature: Signature) -> ModuleOp:
    check_unrolled_size(functions)
    main, importer = functions["main"], _Importer(functions)
    builder = importer.builder
    states: dict[str, Value] = {}
    arguments: list[Tensor | None] = []
    read = _values_read(main)
    names = [*signature.inputs, *signature.weights]
    for name, number, kind in zip(names, main.arguments, main.types, strict=True):
        value = None
        if refusal := _refuse_type(kind):
            builder.problem(Problem(name, refusal.cause, refusal.remedy))
        elif len(arguments) < len(signature.inputs):
            spec = _spec(kind)
            declared = signature.declared.get(name, kind.dtype)
            value = builder.input(name, spec, declared if declared != spec.dtype else None)
        elif name not in signature.state:
            value = builder.constant(_data(signature, name, kind), name)
        elif number in read or name in signature.updates:
            value = states[name] = builder.state(name, _data(signature, name, kind))
        arguments.append(value and Tensor.of(value))

    results = importer.call(main, arguments)
    for name, result, kind in zip(signature.outputs, results, main.returned_types):
        if result and result.high:
            builder.problem(Problem(name, "it needs 64 bits", "Give results of 32 bits"))
        elif result:
            builder.output(name, result.dense, kind.dtype if kind.dtype in NARROWER else None)
    for name, result in zip(signature.updates, results[len(signature.outputs) :]):
        if result and result.held is not states[name]:
            builder.update(states[name], result.dense)
    builder.output_checks()
    return builder.module


def _data(signature: Signature, name: str, kind: Type) -> np.ndarray | TensorSpec:
    array = signature.weights[name]
    return _spec(kind) if array is None else narrowed(array, name)


def _values_read(region: Region) -> set[int]:
    read = set(region.returned)
    for op in region.ops:
        read.update(op.operands, *map(_values_read, op.regions))
    return read


def _spec(kind: Type) -> TensorSpec:
    return TensorSpec(kind.shape, NARROWER.get(kind.dtype, kind.dtype))


def _refuse_type(kind: Type) -> Unsupported | None:
    if NARROWER.get(kind.dtype, kind.dtype) not in isa.DTYPES:
        return Unsupported(f"PEs hold no {kind.dtype} values", "Use real floats, integers or bool")
    if min(kind.shape, default=0) < 0:
        return dynamic_shape()
    if excess := limits.shape_excess(kind.shape):
        return Unsupported(excess, "Use a smaller size, or split the tensor")
    return None


class _Importer:
    """A refused op's results are None, and so is all that is computed from them."""

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self.builder = TurnBuilder()
        self.values: dict[int, Any] = {}
        # The name scopes of the calls being inlined, and the outermost callee's own name.
        self.scopes: tuple[str, ...] = ()
        self.callee = ""
        self.ops_left = limits.MOST_STABLEHLO_OPS

    def call(self, region: Region, arguments: Sequence[Any]) -> list[Any]:
        self.ops_left -= len(region.ops)
        if self.ops_left < 0:
            raise too_many_ops()
        self.values.update(zip(region.arguments, arguments))
        for op in region.ops:
            self.values.update(zip(op.results, self._located(op)))
        return [self.values[number] for number in region.returned]

    def run(self, region: Region, arguments: Sequence[Tensor]) -> list[Tensor]:
        results = self.call(region, arguments)
        if any(result is None for result in results):
            raise AlreadyReported
        return results

    def probe(self, region: Region, arguments: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        scratch = _Importer(self.functions)
        scratch.values = {
            number: Tensor.of(scratch.builder.constant(outer.constant))
            if isinstance(outer, Tensor) and outer.constant is not None
            else None
            for number in _values_read(region)
            for outer in [self.values.get(number)]
        }
        operands = [Tensor.of(scratch.builder.constant(array)) for array in arguments]
        return [result and result.constant for result in scratch.call(region, operands)]

    def _located(self, op: Op) -> Sequence[Any]:
        outer = self.scopes, self.callee
        scopes, own = split_scope(op.scope)
        if scopes[: len(self.scopes)] != self.scopes:
            scopes = self.scopes + scopes
        self.scopes, self.callee = scopes, self.callee or own
        try:
            with self.builder.in_layer("/".join(scopes) or self.callee or op.name):
                return self._import(op, [self.values[number] for number in op.operands])
        except Unsupported as refusal:
            self._refuse(op, refusal.cause, refusal.remedy)
        except ShapeError as error:
            self._refuse(op, str(error), "Write this step with other ops")
        except AlreadyReported:
            pass
        finally:
            self.scopes, self.callee = outer
        return [None] * len(op.results)

    def _refuse(self, op: Op, cause: str, remedy: str) -> None:
        place = "/".join(self.scopes) or self.callee or op.name
        self.builder.problem(Problem(f"{place} ({op.line})" if op.line else place, cause, remedy))

    def _import(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        sound = all(x is not None for x in operands)
        if callee := callee_of(op):
            if sound and re.fullmatch(r"threefry2x32(_\d+)?", callee) and len(operands) == 4:
                return random_bits.threefry(*operands)
            return self.call(self.functions[callee], operands)
        if op.name in _UNCHANGED or op.attributes.get("call_target_name") == "Sharding":
            return operands
        if op.name == "tuple":
            return [operands]
        if op.name == "get_tuple_element":
            return [operands[0] and operands[0][op["index"]]]
        if op.name not in HANDLERS:
            if sound or not any(map(_refuse_type, op.types + op.operand_types)):
                raise _unknown(op)
            raise AlreadyReported
        if not sound:
            raise AlreadyReported
        if refusal := next(filter(None, map(_refuse_type, op.types)), None):
            raise refusal
        if op.name not in control.HANDLERS and all(0 in kind.shape for kind in op.types):
            empty = [np.zeros(kind.shape, isa.DTYPES[_spec(kind).dtype]) for kind in op.types]
            return [Tensor.of(self.builder.constant(array)) for array in empty]
        if random_bits.needs_both_words(op, operands):
            return [random_bits.on_both_words(HANDLERS[op.name], self, op, *operands)]
        dtype = op.types[0].dtype if op.types else ""
        with self.builder.in_64_bits(op.name in _ARITHMETIC.get(dtype, ())):
            results = HANDLERS[op.name](self, op, *operands)
        results = results if isinstance(results, Sequence) else [results]
        return list(map(as_tensor, results))


def _unknown(op: Op) -> Unsupported:
    if "dynamic" in op.name:
        return dynamic_shape()
    name = op.attributes.get("call_target_name", op.name)
    remedy = _REMEDIES.get(op.name, "Write this step with other ops")
    return Unsupported(f"the wafer has no kernel for {name}", remedy)
