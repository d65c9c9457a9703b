"""Random PyTorch modules, some with state or a backward pass. Eager PyTorch is the oracle."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.fuzz.cases import MODULUS, Case, Dice, Shape, Step, peak_of, resized
from benchmarks.fuzz.tapes import Draw, Entry, Tape


class Graph(Tape):
    """`seen` collects each result before it is tamed."""

    seen: list[torch.Tensor]

    def result_shape(self, function: Callable[..., Any], operands: Sequence[np.ndarray]) -> Shape:
        return tuple(function(*map(torch.from_numpy, operands)).shape)

    def apply(self, name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        self.seen.append(result := function(*operands))
        return torch.fmod(result, MODULUS)


def _unary(g: Tape, shape: Shape, axis: int) -> Entry:
    ways = torch.relu, torch.abs, torch.square, torch.sign, lambda x: x.clamp(-1, 2)
    return g.dice.pick((*ways, lambda x: functional.leaky_relu(x, 2.0), lambda x: x % 3)), ()


def _binary(g: Tape, shape: Shape, axis: int) -> Entry:
    ways = (
        *(torch.add, torch.mul, lambda x, y: torch.sub(x, y, alpha=2)),
        *(lambda x, y: torch.where(x < y, y, x), lambda x, y: x.masked_fill(y > 0, 3)),
        lambda x, y: torch.addcmul(x, x, y, value=-1),
    )
    return g.dice.pick(ways), [g.partner(shape)]


def _view(g: Tape, shape: Shape, axis: int) -> Entry:
    order, regrouped = g.dice.shuffled(range(len(shape))), g.dice.regrouped(shape)
    size, step = g.dice.between(1, min(shape[axis], 3)), g.dice.between(1, 3)
    ways = (
        *(lambda x: x.permute(order), lambda x: x.reshape(regrouped), lambda x: x.flip(axis)),
        *(lambda x: x.roll(step, axis), lambda x: x.unfold(axis, size, step)),
        *(lambda x: x.repeat_interleave(step, axis), lambda x: x.split(size, axis)[-1]),
        *(
            lambda x: x[(*[slice(None)] * axis, slice(size - 1, None, step))],
            lambda x: x[None].tril(),
        ),
        lambda x: x.unsqueeze(axis).expand(*shape[:axis], step, *shape[axis:]),
        lambda x: x[None].diagonal(0, 0, axis + 1),
    )
    return g.dice.pick(ways), ()


def _pad(g: Tape, shape: Shape, axis: int) -> Entry:
    mode = g.dice.pick(("constant", "reflect", "replicate", "circular"))
    pads = g.dice.several(2, 0, min(2, shape[-1] - 1))
    return lambda x: functional.pad(x.reshape(-1, shape[-1]), pads, mode).unflatten(
        0, shape[:-1] or (1,)
    ), ()


def _concat(g: Tape, shape: Shape, axis: int) -> Entry:
    if g.dice.chance():
        return lambda x: torch.stack([x, x.relu()], axis), ()
    return lambda x, y: torch.cat([x, y], axis), [g.floats(resized(shape, axis, g.dice.size()))]


def _in_place(g: Tape, shape: Shape, axis: int) -> Entry:
    """Writes through views, which must reach the tensor under them."""
    start, step = g.dice.between(0, shape[axis] - 1), g.dice.between(1, 2)

    def function(x: Any, y: Any) -> Any:
        out = x.clone()
        out.transpose(0, axis)[start::step].mul_(2)
        out.select(axis, start).copy_(y.expand(shape).select(axis, 0))
        return out.sub_(x)

    return function, [g.partner(shape)]


def _reduce(g: Tape, shape: Shape, axis: int) -> Entry:
    axes, keep = g.dice.axes(len(shape)), g.dice.chance()
    ways = (
        *(lambda x: x.sum(axes, keep), lambda x: x - x.sum(axes, True), lambda x: x.cumsum(axis)),
        *(lambda x: x - x.detach().amax(axes, True), lambda x: x.min(axis, keep).values),
        *(lambda x: x + x.argmax(axis, True), lambda x: x * (x > 0).any(axis, True)),
        lambda x: x.sort(dim=axis, descending=keep, stable=True).values,
    )
    return g.dice.pick(ways), ()


def _linear(g: Tape, shape: Shape, axis: int) -> Entry:
    width = g.dice.between(1, 50)
    return functional.linear, (g.floats((width, shape[-1])), g.floats((width,)))


def _product(g: Tape, shape: Shape, axis: int) -> Entry:
    if len(shape) > 1 and g.dice.chance():
        return lambda x: x @ x.relu().mT, ()
    w = g.floats((g.dice.size(), shape[axis]))
    return lambda x, w: torch.tensordot(x, w, ([axis], [1])), [w]


def _image(shape: Shape) -> Shape:
    return (1,) * (3 - len(shape)) + shape


def _conv(g: Tape, shape: Shape, axis: int) -> Entry:
    dice, (_, channels, *sides) = g.dice, _image(shape)
    taps = [dice.between(1, min(n, 3)) for n in sides]
    groups = dice.pick([1, 1, *(n for n in range(1, 9) if channels % n == 0)])
    each, transposed = dice.between(1, 8 // groups), dice.chance(0.25)
    options = {
        "stride": [dice.between(1, 2) for _ in sides],
        "padding": [dice.between(0, (k - 1) // 2) for k in taps],
        "dilation": [dice.between(1, 1 + (2 * k <= n)) for k, n in zip(taps, sides)],
        "groups": groups,
    }
    conv = getattr(functional, f"conv{'_transpose' * transposed}{len(sides)}d")
    w = g.floats(
        (channels, each, *taps) if transposed else (groups * each, channels // groups, *taps)
    )
    return lambda x, w: conv(x.reshape(_image(shape)), w, **options), [w]


def _pool(g: Tape, shape: Shape, axis: int) -> Entry:
    sides = _image(shape)[2:]
    taps = [g.dice.between(1, min(n, 3)) for n in sides]
    strides, pads = g.dice.several(len(sides), 1, 3), [g.dice.between(0, k // 2) for k in taps]
    pool, ceil = getattr(functional, f"max_pool{len(sides)}d"), g.dice.chance(0.3)
    return lambda x: pool(x.reshape(_image(shape)), taps, strides, pads, ceil_mode=ceil), ()


def _lookup(g: Tape, shape: Shape, axis: int) -> Entry:
    size, count = shape[axis], g.dice.between(1, 6)
    match g.dice.between(0, 3):
        case 0:
            places = g.indices(resized(shape, axis, count), 0, size - 1)
            return lambda x, i: x.gather(axis, i.long()), [places]
        case 1:
            places = g.indices((count,), -size, size - 1)
            return lambda x, i: x[(*[slice(None)] * axis, i)], [places]
        case 2:
            others = g.indices((count,), 0, size - 1), g.floats(resized(shape, axis, count))
            return lambda x, i, y: x.index_add(axis, i, y), others
    others = g.indices(shape[:-1], 0, 40), g.floats((41, shape[-1]))
    return lambda x, i, table: x + functional.embedding(i, table, padding_idx=count), others


NON_FINITE_STEPS: tuple[Draw, ...] = (
    *(_unary, _pad, _concat, _in_place, _product, _lookup, _pool),
    *(_binary, _view, _reduce, _linear) * 2,
)
STEPS = (*NON_FINITE_STEPS, _conv, _view)


class _Module(torch.nn.Module):
    """With state, it adds its last input to the next. If it `trains`, its weights take a step."""

    def __init__(self, g: Graph, stateful: bool, trains: bool) -> None:
        super().__init__()
        self.graph, self.trains = g, trains
        for name, x in g.weights.items():
            if trains:
                self.register_buffer(name, torch.tensor(x))
            else:
                self.register_parameter(name, torch.nn.Parameter(torch.tensor(x)))
        self.register_buffer("before", torch.zeros(g.shapes["x0"]) if stateful else None)

    def forward(self, **feeds: Any) -> dict[str, Any]:
        g, x = self.graph, feeds["x0"]
        g.seen, weights = [], {name: getattr(self, name) for name in g.weights}
        if self.before is not None:
            feeds["x0"] = x + self.before
            self.before.copy_(x)
        if not self.trains:
            return {"y": g.evaluate(feeds | weights)[g.last]}
        leaves = {name: w.clone().requires_grad_() for name, w in weights.items()}
        leaves["x0"] = feeds["x0"].clone().requires_grad_()
        with torch.enable_grad():
            y = g.evaluate(feeds | leaves)[g.last]
            wanted = [*leaves.values(), *g.seen]
            slopes = torch.autograd.grad(y, wanted, y.detach().sign(), materialize_grads=True)
        g.seen += slopes
        for w, slope in zip(weights.values(), slopes):
            w.sub_(slope).fmod_(MODULUS)
        return {"y": y.detach(), "slope": slopes[len(weights)]}


def torch_case(dice: Dice) -> Case:
    non_finite = dice.chance(0.2)
    g = Graph(dice, NON_FINITE_STEPS if non_finite else STEPS, dice.between(2, 7))
    if non_finite:
        g.feeds["x0"] = dice.spoiled(g.feeds["x0"])
    module = _Module(g, dice.chance(0.3), not non_finite and dice.chance())
    g.seen, steps, peak = [], [], 0.0
    eager = copy.deepcopy(module)
    for feeds in g.feeds, dice.mixed(g.feeds):
        with torch.no_grad():
            found = eager(**{name: torch.tensor(x) for name, x in feeds.items()})
        peak = max(peak, peak_of(x.detach().numpy() for x in eager.graph.seen) + MODULUS)
        state = {name: x.numpy().copy() for name, x in eager.named_buffers()}
        steps.append(Step(feeds, {name: x.numpy().copy() for name, x in found.items()}, state))
    ops = ["training"] * module.trains + g.ops
    return Case(module, steps, peak, ops, keywords={"example_inputs": g.feeds})
