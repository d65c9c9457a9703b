"""Simplifying a random graph keeps its values, and its structure ignores the floats."""

import string

import numpy as np
import pytest
from xdsl.context import Context

from dialects import nn
from dialects.nn import Builder, TensorSpec, interpret, isa
from passes.simplify import DECODING, SIMPLIFY


class RandomGraph:
    """`seed` decides the structure; `floats(shape)` gives every weight."""

    def __init__(self, seed, floats):
        self.rng, self.floats, self.b = np.random.default_rng(seed), floats, Builder()
        self.feeds = {}
        self.values = [self.input(self.rng.choice([1, 2, 3, 4, 6], self.rng.integers(1, 5)))]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        steps += [self.add_transpose, self.add_binary, self.add_unit_reshape] * 2
        for index in range(14):
            x = self.values[-1] if self.rng.random() < 0.75 else self.pick(self.values)
            with self.b.in_layer(f"layer{index}"):
                if x.rank and (y := self.pick(steps)(x)).spec.size <= 4000 and y.rank < 7:
                    self.values.append(y)
        self.b.output("last", self.values[-1])
        self.b.output("other", self.pick(self.values))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def input(self, shape):
        name, shape = f"x{len(self.feeds)}", tuple(map(int, shape))
        self.feeds[name] = self.rng.normal(size=shape).astype(np.float32)
        return self.b.input(name, TensorSpec(shape, "float32"))

    def operand(self, shape):
        """A weight, an input or an earlier value; often stretched or transposed."""
        same = [x for x in self.values if x.shape == tuple(shape)]
        if same and self.rng.random() < 0.4:
            return self.pick(same)
        small = np.array([n if self.rng.random() < 0.7 else 1 for n in shape], int)
        perm = self.rng.permutation(len(shape))
        stored = small[np.argsort(perm)]
        x = self.input(stored) if self.rng.random() < 0.5 else self.b.constant(self.floats(stored))
        return self.b.broadcast(self.b.transpose(x, perm), shape)

    def add_transpose(self, x):
        return self.b.transpose(x, self.rng.permutation(x.rank))

    def add_unit_reshape(self, x):
        shape = [n for n in x.shape if n > 1 or self.rng.random() < 0.5]
        if self.rng.random() < 0.6:
            shape.insert(self.rng.integers(len(shape) + 1), 1)
        return self.b.reshape(x, shape)

    def add_reshape(self, x):
        axis = self.rng.integers(x.rank)
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size % 2 == 0 and self.rng.random() < 0.5:
            return self.b.reshape(x, (*before, 2, size // 2, *after))
        return self.b.reshape(x, (*before, size * after[0], *after[1:])) if after else x

    def add_broadcast(self, x):
        return self.b.broadcast(x, [n if n > 1 else self.pick([1, 3]) for n in x.shape])

    def add_unary(self, x):
        return self.b.map(self.pick(["tanh", "neg", "copy"]), x)

    def add_binary(self, x):
        operands = [x, self.operand(x.shape)][:: self.pick([1, -1])]
        return self.b.map(self.pick(["add", "sub", "mul", "max"]), *operands)

    def add_slice(self, x):
        starts = [self.rng.integers(n) * self.pick([0, 1]) for n in x.shape]
        limits = [self.rng.integers(start, n) + 1 for start, n in zip(starts, x.shape)]
        limits = self.pick([limits, x.shape])
        return self.b.slice(x, starts, limits, [self.pick([1, 1, 2]) for _ in x.shape])

    def add_pad(self, x):
        low, high, interior = self.rng.random((3, x.rank)) < [[0.3], [0.3], [0.1]]
        return self.b.pad(x, low.astype(int), high.astype(int), list(interior), self.pick([0, 1]))

    def add_reverse(self, x):
        return self.b.apply(isa.Reverse((int(self.rng.integers(x.rank)),)), x)

    def add_concat(self, x):
        return self.b.concat([x, self.operand(x.shape)], int(self.rng.integers(x.rank)))

    def add_reduce(self, x):
        axes = [int(self.rng.integers(x.rank))]
        return self.b.reduce(self.pick(["add", "max"]), x, axes, self.pick([True, False]))

    def add_pool(self, x):
        window = tuple(min(n, self.pick([1, 2])) for n in x.shape)
        return self.b.apply(isa.Pool(window, window, (1,) * x.rank, "max"), x)

    def add_contract(self, x):
        term, axis = string.ascii_lowercase[: x.rank], self.rng.integers(x.rank)
        y = self.operand((x.shape[axis], self.pick([1, 3])))
        out = term.replace(term[axis], "z") + self.pick(["", "", term[axis]])
        return self.b.contract(f"{term},{term[axis]}z->{out}", x, y)

    def add_conv(self, x):
        if x.rank < 3:
            return x
        taps = [min(n, 2) for n in x.shape[1:-2]]
        w = self.b.constant(self.floats((*taps, *x.shape[-2:], 3)))
        return self.b.apply(isa.Conv((1,) * len(taps), (1,) * len(taps)), x, w)


def simplified(module):
    for one in SIMPLIFY:
        one.apply(Context(), module)
    module.verify()
    return module


def structure(module):
    number = {op: index for index, op in enumerate(module.ops)}
    return [
        (op.name, op.record, op.result_types, [number[x.owner] for x in op.operands])
        for op in module.ops
    ]


def normal_floats(seed):
    rng = np.random.default_rng(seed)
    return lambda shape: rng.normal(size=tuple(shape)).astype(np.float32)


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_values_names_and_layers_survive(first_seed):
    for seed in range(first_seed, first_seed + 100):
        graph = RandomGraph(seed, normal_floats(seed))
        before = interpret(graph.b.module, graph.feeds).outputs
        module = simplified(graph.b.module)
        after = interpret(module, graph.feeds).outputs
        assert list(after) == list(before)
        for name, wanted in before.items():
            bound = 1e-5 * max(1, np.abs(wanted).max())
            np.testing.assert_allclose(after[name], wanted, 0, bound, err_msg=seed, strict=True)
        inputs = [op.record.name for op in module.ops if isinstance(op, nn.InputOp)]
        assert inputs == list(graph.feeds)
        assert all(op.layer for op in module.ops if isinstance(op, nn.ComputeOp))


@pytest.mark.parametrize("fill", [0, 1])
def test_structure_is_the_same_whatever_the_floats(fill):
    for seed in range(40):
        varied = RandomGraph(seed, normal_floats(seed))
        uniform = RandomGraph(seed, lambda shape: np.full(tuple(shape), fill, np.float32))
        assert structure(simplified(varied.b.module)) == structure(simplified(uniform.b.module))


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.slow)]
)
def test_the_rewrites_for_decoding_keep_the_values(seeds):
    for seed in seeds:
        graph = RandomGraph(seed, normal_floats(seed))
        before = interpret(graph.b.module, graph.feeds).outputs
        module = simplified(graph.b.module) if seed % 2 else graph.b.module
        for step in DECODING:
            step.apply(Context(), module)
        module.verify()
        for name, found in interpret(module, graph.feeds).outputs.items():
            bound = 1e-5 * max(1, np.abs(before[name]).max())
            np.testing.assert_allclose(found, before[name], 0, bound, err_msg=seed, strict=True)
