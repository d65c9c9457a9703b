"""Random JAX functions, layers, training steps and steps with state. Plain JAX is the oracle."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.fuzz.cases import Arrays, Case, Dice, Step, peak_of
from benchmarks.fuzz.jax_steps import (
    NON_FINITE_STEPS,
    SAMPLE_STEPS,
    STEPS,
    Graph,
    tamed,
    tamed_both_ways,
)
from benchmarks.random_graphs import random_case
from frontends.trees import named_leaves

Tensors = dict[str, Any]
# From feeds, weights and state to the outputs and the next state.
Model = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
_MOST_SAMPLE_ELEMENTS = 400
# With these, XLA compiles the oracle in less than half the time.
_QUICK = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}


def _oracle(function: Callable[..., Any], *examples: Any) -> Callable[..., tuple[Any, float]]:
    """The function in plain JAX. After its results comes the largest float met on the way."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    made = [x for step in traced.eqns for x in step.outvars if str(x) != "_"]
    floats = [x for x in made if x.aval.dtype == np.float32 and x.aval.size]
    unnamed = traced.jaxpr.debug_info.with_unknown_names()
    opened = traced.jaxpr.replace(outvars=[*traced.jaxpr.outvars, *floats], debug_info=unnamed)
    run = jax.jit(
        lambda *values: jax.core.eval_jaxpr(opened, traced.consts, *values), compiler_options=_QUICK
    )

    def results(*values: Any) -> tuple[Any, float]:
        arrays = [np.asarray(x) for x in run(*jax.tree.leaves(values))]
        found = jax.tree.unflatten(jax.tree.structure(shapes), arrays[: len(traced.out_avals)])
        return found, peak_of(arrays)

    return results


def _case(
    dice: Dice,
    model: Model,
    examples: tuple[Arrays, Arrays, Arrays],
    ops: Sequence[str],
    samples: int = 0,
) -> Case:
    def function(feeds: Tensors, weights: Tensors, state: Tensors) -> Tensors:
        return dict(zip(("out", "next"), model(feeds, weights, state)))

    (feeds, weights, state), steps, peak = examples, [], 0.0
    keywords = {
        "example_inputs": examples,
        "weights": ["weights"] * bool(weights),
        "state": {"state": "next"} if state else None,
    }
    oracle = _oracle(function, *examples)
    for fed in feeds, dice.mixed(feeds):
        found, largest = oracle(fed, weights, state)
        state, peak = found["next"], max(peak, largest)
        named = map(named_leaves, (fed, found["out"], state), ("feeds", "out", "state"))
        steps.append(Step(*named))
    return Case(function, steps, peak, ops, keywords=keywords, samples=samples)


def _function_case(dice: Dice, g: Graph) -> Case:
    names, closes_over = {g.last, dice.pick(list(g.shapes))}, dice.chance()

    def model(feeds: Tensors, weights: Tensors, _: Tensors) -> tuple[Tensors, Tensors]:
        values = g.evaluate(feeds | (weights or jax.tree.map(jnp.asarray, g.weights)))
        return {name: values[name] for name in names}, {}

    return _case(dice, model, (g.feeds, {} if closes_over else g.weights, {}), g.ops)


def function_case(dice: Dice) -> Case:
    return _function_case(dice, Graph(dice, STEPS, dice.between(2, 7)))


def non_finite_case(dice: Dice) -> Case:
    g = Graph(dice, NON_FINITE_STEPS, dice.between(2, 5))
    g.feeds["x0"] = dice.spoiled(g.feeds["x0"])
    for table in g.feeds, g.weights:
        floats = [name for name, x in table.items() if x.dtype == np.float32]
        table |= {name: dice.spoiled(table[name]) for name in floats if dice.chance(0.2)}
    return _function_case(dice, g)


def _trained(forward: Callable[[Tensors, Tensors], Any], gives_y: bool = True) -> Model:
    """A step of SGD on the state. The feed `labels` is the gradient of the forward result."""

    def model(feeds: Tensors, _: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        def loss(weights: Tensors) -> tuple[Any, Any]:
            return ((y := forward(feeds, weights)) * feeds["labels"]).sum(), y

        (value, y), slopes = jax.value_and_grad(loss, has_aux=True)(state)
        updated = jax.tree.map(lambda w, slope: tamed(w - slope), state, slopes)
        return {"y": y} if gives_y else {"loss": value}, updated

    return model


def training_case(dice: Dice) -> Case:
    g = Graph(dice, STEPS, dice.between(2, 7))
    gain = g.given(dice.floats(g.shapes["x0"][-1:]), fed=0)
    labels = dice.indices(g.shapes[g.last], -1, 1, np.float32)

    def forward(feeds: Tensors, weights: Tensors) -> Any:
        return g.evaluate(feeds | weights | {"x0": tamed(feeds["x0"] + weights[gain])})[g.last]

    return _case(dice, _trained(forward), (g.feeds | {"labels": labels}, {}, g.weights), g.ops)


class _Layers:
    """One random block on each sample of a batch, several times over. Blocks that are written out
    differ in small ways, as those of real models do, which rolling them must not lose."""

    def __init__(self, dice: Dice) -> None:
        g = self.block = Graph(dice, SAMPLE_STEPS, dice.between(1, 3), _MOST_SAMPLE_ELEMENTS)
        self.shape, self.samples = g.shapes["x0"], dice.pick((2, 3, 4, 4, 6, 6, 7, 8, 12))
        self.mixer = g.given(dice.floats((g.shapes[g.last][-1], self.shape[-1])), fed=0)
        depth = self.depth = dice.pick((1, 2, 3, 3, 4, 4, 5, 6))
        self.scanned = dice.chance(0.25)
        drawn = [dice.mixed(g.feeds) for _ in range(self.samples)]
        self.feeds = {name: np.stack([each[name] for each in drawn]) for name in g.feeds}
        self.ways = {
            name: dice.pick(("shared", "stacked", "stacked", "own", "own", "own", "alternate"))
            for name in g.weights
        }
        self.weights: Arrays = {}
        for name, way in self.ways.items():
            each = [dice.floats(g.weights[name].shape) for _ in range(depth)]
            if self.scanned or way == "stacked":
                self.weights[name] = each[0] if way == "shared" else np.stack(each)
            else:
                self.weights |= {self._name(name, n): each[n] for n in range(depth)}
        self.rows = dice.pick((range(depth), range(depth)[::-1], dice.shuffled(range(depth))))
        first, step = dice.between(20, 30), dice.between(-3, 3)
        numbers = dice.pick(([first + step * n for n in range(depth)], dice.several(depth, 0, 9)))
        self.numbers = np.array(numbers, dice.pick((np.float32, np.int32, np.uint32)))
        self.lag, self.tapped = dice.pick((0, 0, 0, 1, 2)), dice.between(-depth, depth)

    def _name(self, name: str, layer: int) -> str:
        return f"{name}_{ {'shared': 0, 'alternate': layer % 2, 'own': layer}[self.ways[name]] }"

    def _layer(self, feeds: Tensors, x: Any, weights: Tensors, number: Any) -> Any:
        def block(feeds: Tensors) -> Any:
            y = tamed_both_ways(self.block.evaluate(feeds | weights)[self.block.last])
            y = tamed_both_ways(jnp.resize(y @ weights[self.mixer], self.shape))
            return feeds["x0"] + jax.nn.relu(y) * (y - 3)

        counts = (lax.iota(self.numbers.dtype, self.shape[-1]) + number).astype(np.float32)
        return tamed_both_ways(jax.vmap(block)(feeds | {"x0": x}) + counts)

    def __call__(self, feeds: Tensors, weights: Tensors) -> Any:
        found = [feeds["x0"]]
        if self.scanned:
            stacks = {name: weights[name] for name, way in self.ways.items() if way != "shared"}
            return lax.scan(
                lambda x, its: (self._layer(feeds, x, weights | its[0], its[1]), None),
                found[0],
                (stacks, self.numbers),
            )[0]
        for n, row in enumerate(self.rows):
            its = {
                name: weights[name][row] if way == "stacked" else weights[self._name(name, n)]
                for name, way in self.ways.items()
            }
            x = self._layer(feeds, found[-1], its, self.numbers[n])
            found.append(tamed_both_ways(x - found[max(n - self.lag, 0)]) if self.lag else x)
        return found[-1] + (found[self.tapped] if self.tapped > 0 else 0)


def layers_case(dice: Dice) -> Case:
    layers = _Layers(dice)
    feeds, weights, samples = layers.feeds, layers.weights, layers.samples
    kind = "scanned" if layers.scanned else "unrolled"
    ops = [f"{layers.depth} {kind} layers of", *layers.block.ops]
    if dice.chance(0.4):
        examples = feeds, weights, {}
        return _case(dice, lambda x, w, _: ({"y": layers(x, w)}, {}), examples, ops, samples)
    labels = {"labels": dice.indices(feeds["x0"].shape, -1, 1, np.float32)}
    model = _trained(layers, dice.chance())
    return _case(dice, model, (feeds | labels, {}, weights), ["training", *ops], samples)


def state_case(dice: Dice) -> Case:
    """A step that keeps a recurrent value, the one before it, a cache and a position."""
    g = Graph(dice, STEPS, dice.between(1, 4), _MOST_SAMPLE_ELEMENTS)
    shape, rows, axis = g.shapes["x0"], dice.between(2, 9), dice.between(0, 1)
    flat, stride = int(np.prod(g.shapes[g.last])), dice.between(1, 2)
    first = {"position": dice.indices((), 0, rows - 1, np.int32)}
    if dice.chance(0.7):
        first["cache"] = dice.floats((flat, rows) if axis else (rows, flat))
    if "cache" not in first or dice.chance():
        first |= {"hidden": dice.floats(shape), "older": dice.floats(shape)}
    reads_new, scatters = dice.chance(0.7), dice.chance(0.3)

    def model(feeds: Tensors, weights: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
        x, at = tamed(feeds["x0"] + state.get("older", 0)), state["position"]
        y, new = g.evaluate(feeds | weights | {"x0": x})[g.last], {"position": at + stride}
        if "hidden" in state:
            new |= {"hidden": jnp.resize(y, shape), "older": state["hidden"]}
        if "cache" in state:
            row, old = y.ravel(), state["cache"]
            new["cache"] = (
                old.at[(*[slice(None)] * axis, at)].set(row, mode="drop")
                if scatters
                else lax.dynamic_update_index_in_dim(old, row, at, axis)
            )
            keys = jnp.moveaxis(new["cache"] if reads_new else old, axis, 0)
            y = tamed(jnp.where(jnp.arange(rows) <= at, tamed(keys @ row), 0) @ keys)
        return {"y": y}, new

    return _case(dice, model, (g.feeds, g.weights, first), [*g.ops, "with", *first])


def network_case(dice: Dice) -> Case:
    """Layers as models have them, with real weights and smooth activations."""
    case = random_case(dice.between(0, 2**30), scale=5)
    steps = [Step(case.feeds, *case.expected(n)) for n in (1, 2)]
    rounded, samples = frozenset(("y", *steps[0].state)), len(case.feeds["x"])
    return Case(case.module, steps, np.inf, [case.kind], rounded, samples=samples)
