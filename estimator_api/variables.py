"""What a JAX model_fn calls for its variables, random keys and summaries."""

import functools
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from estimator_api.capture.steps import GLOBAL_STEP, RANDOM_SEED, Variable
from frontends.stablehlo import held_dtype
from frontends.trees import named_leaves, with_leaves
from wafer_model.errors import Error
from wafer_model.spelling import suggestion


class Trace:
    """One run of a model_fn. Without `values` it only finds out which variables there are."""

    def __init__(self, seed: int, values: Mapping[str, Any] | None = None) -> None:
        self.seed, self.values = seed, values
        self.declared: dict[str, Variable] = {}
        self.initializers: dict[str, Callable[[], np.ndarray]] = {}
        self.updates: dict[str, Any] = {}
        self.carried: set[str] = set()
        self.constraints: dict[str, Callable[[Any], Any]] = {}
        self.summaries: dict[str, Any] = {}
        self.scope = ""
        self.keys_drawn = 0

    def read(self, name: str, variable: Variable, initial: Callable[[], np.ndarray]) -> jax.Array:
        self.initializers.setdefault(name, initial)
        first = self.declared.setdefault(name, variable)
        if (first.shape, first.dtype) != (variable.shape, variable.dtype):
            raise Error(
                f"variable {name!r} is asked for as {first} and as {variable}. Name each layer's "
                "variables apart, with variable_scope."
            )
        if name in self.updates:
            return self.updates[name]
        if self.values is None:
            return jnp.zeros(variable.shape, variable.dtype)
        if name not in self.values:
            raise Error(
                f"variable {name!r} appears on one call only. Use the same names each time."
            )
        return self.values[name]

    def initial_seed(self, name: str) -> int:
        # Keyed by name, so that adding a layer leaves the others' initial values alone.
        return zlib.crc32(name.encode(), self.seed) >> 1

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _TRACE.set(self)
        try:
            yield
        finally:
            _TRACE.reset(token)


_TRACE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def in_jax_model_fn() -> bool:
    return _TRACE.get() is not None


def _trace() -> Trace:
    if (trace := _TRACE.get()) is None:
        raise Error(
            "get_variable and its kin work only inside a JAX model_fn that an estimator calls. In "
            "TensorFlow, use tf.compat.v1.get_variable or Keras layers."
        )
    return trace


@contextmanager
def variable_scope(name: str) -> Iterator[None]:
    """Prefixes variables with `name/`, and names the layer in compile reports."""
    trace = _trace()
    outer, trace.scope = trace.scope, f"{trace.scope}{name}/"
    try:
        with jax.named_scope(name):
            yield
    finally:
        trace.scope = outer


def get_variable(
    name: str,
    shape: Sequence[int] | int | None = None,
    initializer: Any = None,
    dtype: Any = None,
    trainable: bool = True,
) -> jax.Array:
    """A variable's value in this step; asking for a name again shares it.

    `initializer` is an array, a number or a function of (key, shape, dtype). By default it is
    Glorot uniform for matrices, and zero otherwise.
    """
    trace = _trace()
    name = trace.scope + name
    if shape is None and initializer is None and name in trace.declared:
        return trace.read(name, trace.declared[name], trace.initializers[name])
    if shape is None and (initializer is None or callable(initializer)):
        raise Error(f"variable {name!r} has no shape. Give a shape, or an array as initializer.")
    if isinstance(initializer, Tracer):
        raise Error(
            f"variable {name!r} starts from a value computed in the step. Give a NumPy array, a "
            "number, or a function such as jax.nn.initializers.ones."
        )
    size = tuple(map(int, np.shape(np.asarray(initializer)) if shape is None else np.ravel(shape)))
    kind = held_dtype(dtype or getattr(initializer, "dtype", np.float32))

    def initial() -> np.ndarray:
        if initializer is None:
            return _default_values(trace.initial_seed(name), size).astype(kind)
        value = initializer
        if callable(initializer):
            value = initializer(jax.random.key(trace.initial_seed(name)), size, kind)
        array = np.asarray(value)
        if array.ndim and array.shape != size:
            found = list(array.shape)
            raise Error(f"variable {name!r} has shape {list(size)}, its initializer gives {found}.")
        return np.full(size, array, kind)

    trainable = trainable and bool(jnp.issubdtype(kind, jnp.floating))
    return trace.read(name, Variable(size, kind, trainable), initial)


def get_optional_variable(name: str, initializer: np.ndarray, trainable: bool) -> jax.Array:
    """A variable that an older checkpoint may lack. It then starts from its initial value."""
    trace = _trace()
    variable = Variable(initializer.shape, initializer.dtype, trainable, added=True)
    return trace.read(trace.scope + name, variable, lambda: initializer)


def _default_values(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    # In NumPy, since JAX would compile a generator for each shape.
    if len(shape) < 2:
        return np.zeros(shape)
    limit = math.sqrt(6 / (math.prod(shape[:-2]) * (shape[-2] + shape[-1])))
    return np.random.default_rng(seed).uniform(-limit, limit, shape)


def get_variable_tree(
    initialize: Callable[[jax.Array], Any], trainable: Callable[[str], bool]
) -> Any:
    """A variable for each leaf that `initialize(key)` gives, named by its path."""
    trace = _trace()
    root = trace.scope.removesuffix("/")
    shapes = jax.eval_shape(initialize, jax.random.key(0))

    @functools.cache
    def initial_leaves() -> dict[str, Any]:
        return named_leaves(jax.jit(initialize)(jax.random.key(trace.initial_seed(root))), root)

    values = {}
    for path, leaf in named_leaves(shapes, root).items():
        initial = functools.partial(lambda path: np.asarray(initial_leaves()[path]), path)
        variable = Variable(leaf.shape, leaf.dtype, trainable(path.removeprefix(trace.scope)))
        values[path] = trace.read(path, variable, initial)
    return with_leaves(shapes, values, root)


def set_variable(name: str, value: Any) -> None:
    """Gives a variable that is not trained, such as a moving mean, its next value.

    Only training keeps the value.
    """
    trace = _trace()
    name = trace.scope + name
    if name not in trace.declared:
        raise Error(f"set_variable: {name!r} is unknown. {suggestion(name, trace.declared)}")
    variable = trace.declared[name]
    if variable.trainable:
        raise Error(f"set_variable: the optimizer sets {name!r}. Get it with trainable=False.")
    if jnp.shape(value) != variable.shape:
        raise Error(f"set_variable: {name!r} is {variable}, not of shape {list(jnp.shape(value))}.")
    trace.updates[name] = jax.lax.stop_gradient(jnp.asarray(value, variable.dtype))


def carry_variable(name: str, value: Any) -> None:
    """Writes a layer's state, which the next batch sees in every mode. It may be a weight."""
    trace = _trace()
    name = trace.scope + name
    trace.updates[name] = jnp.asarray(value, trace.declared[name].dtype)
    trace.carried.add(name)


def constrain_variable(name: str, constraint: Callable[[Any], Any]) -> None:
    """Passes a weight through a function after each update."""
    trace = _trace()
    trace.constraints[trace.scope + name] = constraint


def get_global_step() -> jax.Array:
    """How many training steps came before this one."""
    zero = np.zeros((), np.int32)
    return _trace().read(GLOBAL_STEP, Variable((), zero.dtype), lambda: zero)


def next_random_key() -> jax.Array:
    """A key that differs at each call and in each step, and is the same after resuming."""
    trace = _trace()
    seed = np.array(trace.seed, np.uint32)
    stored = trace.read(RANDOM_SEED, Variable((), seed.dtype, random=True), lambda: seed)
    trace.keys_drawn += 1
    words = jnp.stack([stored, jnp.uint32(trace.keys_drawn)])
    return jax.random.fold_in(
        jax.random.wrap_key_data(words, impl="threefry2x32"), get_global_step()
    )


def dropout(x: jax.Array, rate: float, training: bool = True) -> jax.Array:
    if not 0 <= rate < 1:
        raise Error(f"dropout: the rate is {rate}. Give one from 0 up to, but not including, 1.")
    if not training or rate == 0:
        return x
    kept = jax.random.bernoulli(next_random_key(), 1 - rate, x.shape)
    return jnp.where(kept, x * (1 / (1 - rate)), 0)


def summary_scalar(name: str, value: Any) -> None:
    """Records a number for TensorBoard during training."""
    if jnp.size(value) != 1:
        raise Error(f"summary {name!r} has shape {list(jnp.shape(value))}. Give one number.")
    trace = _trace()
    trace.summaries[trace.scope + name] = jnp.reshape(value, ())
