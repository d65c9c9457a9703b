"""Matrix products and convolutions."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dialects.nn import Value, isa
from frontends.tensor_ops import move_axes
from frontends.torch.ops.call import Call, Handler
from frontends.torch.ops.elementwise import scaled

Sizes = Sequence[int]


def _unjoined(x: Value) -> tuple[Value, list[list[int]]]:
    """What `x` is a view of, and for each axis of `x` the axes of that which it joins.

    PyTorch flattens batches and heads into one axis around each product. Undoing that keeps them
    free to split on their own, and lets a tensor keep its tiling from one product to the next.
    """
    operation, operands = x.producer
    if isinstance(operation, isa.Transpose):
        source, groups = _unjoined(operands[0])
        return source, [groups[axis] for axis in operation.perm]
    if isinstance(operation, isa.Reshape):
        source, groups, axis = operands[0], [], 0
        for size in x.shape:
            start = axis
            while axis < source.rank and (
                axis == start or math.prod(source.shape[start:axis]) < size
            ):
                axis += 1
            groups.append(list(range(start, axis)))
        sizes = tuple(math.prod(source.shape[a] for a in group) for group in groups)
        if axis == source.rank and all(groups) and sizes == x.shape:
            return source, groups
    return x, [[axis] for axis in range(x.rank)]


def _product(op: Call, x: Value, y: Value) -> tuple[Value, bool]:
    """The product of matrices or batches of them, and whether its columns are still one axis."""
    builder, batch = op.builder, "b" * (x.rank - 2)
    sides = [(x, f"{batch}mk", *_unjoined(x)), (y, f"{batch}kn", *_unjoined(y))]
    splits: dict[str, list[int]] = {}
    for _, term, source, groups in sides:
        for loop, group in zip(term, groups):
            splits[loop] = max(splits.get(loop, []), [source.shape[a] for a in group], key=len)
    unused = iter(string.ascii_letters)
    letters = {loop: [next(unused) for _ in sizes] for loop, sizes in splits.items()}
    factors, terms = [], []
    for whole, term, source, groups in sides:
        axes = [axis for group in groups for axis in group]
        shape = [size for loop in term for size in splits[loop]]
        if [source.shape[axis] for axis in axes] != shape:
            source, axes = builder.reshape(whole, shape), list(range(len(shape)))
        named = dict(zip(axes, (letter for loop in term for letter in letters[loop])))
        factors.append(source)
        terms.append("".join(named[axis] for axis in range(source.rank)))
    out = "".join(letter for loop in f"{batch}mn" for letter in letters[loop])
    return builder.contract(f"{','.join(terms)}->{out}", *factors), len(splits["n"]) == 1


def _add_product(op: Call, bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    product, plain_columns = _product(op, x, y)
    if bias.rank > 1 or not plain_columns:
        product = op.builder.reshape(product, op.shape)
    product = scaled(op, product, alpha)
    return product if beta == 0 else product + scaled(op, bias, beta)


def _grouped(x: Value, groups: int) -> Value:
    """[N, G * C, *S] as [N, *S, G, C]."""
    x = move_axes(x, [1], x.rank)
    return x.builder.reshape(x, [*x.shape[:-1], groups, x.shape[-1] // groups])


def _ungrouped(x: Value) -> Value:
    x = x.builder.reshape(x, [*x.shape[:-2], x.shape[-2] * x.shape[-1]])
    return move_axes(x, [x.rank - 1], 1)


@dataclass(frozen=True)
class _Convolution:
    """A convolution with weights [G * K, C, *R], and its two gradients."""

    strides: isa.Shape
    padding: isa.Shape
    dilations: isa.Shape
    groups: int

    @staticmethod
    def of(w: Value, strides: Sizes, padding: Sizes, gaps: Sizes, groups: int) -> "_Convolution":
        def each(sizes: Sizes) -> isa.Shape:
            return tuple(sizes) * ((w.rank - 2) // len(sizes))

        taps, plain = w.shape[2:], groups == 1 and not any(padding) and set(gaps) == {1}
        kind = _Patchwise if plain and each(strides) == taps and max(taps) > 1 else _Convolution
        return kind(each(strides), each(padding), each(gaps), groups)

    def _kernel(self, w: Value, channels: Sizes) -> Value:
        """[*R, G, C, K] for channels (2, 1), and [*R, G, K, C] for (1, 2)."""
        w = w.builder.reshape(w, [self.groups, w.shape[0] // self.groups, *w.shape[1:]])
        return w.builder.transpose(w, [*range(3, w.rank), 0, *channels])

    def _padded(self, x: Value, low: Sizes, high: Sizes, interior: Sizes = ()) -> Value:
        x = move_axes(x, [1], x.rank)
        x = x.builder.pad(x, [0, *low, 0], [0, *high, 0], interior and [0, *interior, 0])
        return x.builder.reshape(x, [*x.shape[:-1], self.groups, x.shape[-1] // self.groups])

    def forward(self, x: Value, w: Value) -> Value:
        image = self._padded(x, self.padding, self.padding)
        conv = isa.Conv(self.strides, self.dilations)
        return _ungrouped(x.builder.apply(conv, image, self._kernel(w, (2, 1))))

    def transposed(self, y: Value, w: Value, sizes: Sizes) -> Value:
        reaches = [(taps - 1) * gap for taps, gap in zip(w.shape[2:], self.dilations)]
        low = [reach - pad for reach, pad in zip(reaches, self.padding)]
        spans = [(n - 1) * stride + 1 for n, stride in zip(y.shape[2:], self.strides)]
        high = [size + pad - span for size, pad, span in zip(sizes, self.padding, spans)]
        image = self._padded(y, low, high, [stride - 1 for stride in self.strides])
        flipped = y.builder.apply(isa.Reverse(tuple(range(len(sizes)))), self._kernel(w, (1, 2)))
        return _ungrouped(
            y.builder.apply(isa.Conv((1,) * len(sizes), self.dilations), image, flipped)
        )

    def weight_gradient(self, x: Value, y: Value, taps: Sizes) -> Value:
        """The batch is summed as channels are, and the gradient `y` is the window."""
        builder, count = x.builder, len(taps)
        steps = zip(x.shape[2:], y.shape[2:], taps, self.strides, self.dilations, self.padding)
        high = [(o - 1) * s + (r - 1) * d + 1 - n - p for n, o, r, s, d, p in steps]
        spatial = range(1, count + 1)
        image = self._padded(x, self.padding, high)
        image = builder.transpose(image, [count + 2, *spatial, count + 1, 0])
        window = builder.transpose(_grouped(y, self.groups), [*spatial, count + 1, 0, count + 2])
        w = builder.apply(isa.Conv(self.dilations, self.strides), image, window)
        return builder.transpose(w, [count + 1, count + 2, 0, *spatial])


class _Patchwise(_Convolution):
    """Windows that lie side by side, as in a vision transformer, make a plain product."""

    def _terms(self) -> tuple[str, str, str]:
        """The axes of the image in patches, of the weights and of the result."""
        places, taps = "xyz"[: len(self.strides)], "rst"[: len(self.strides)]
        return "nc" + "".join(map(str.__add__, places, taps)), f"kc{taps}", f"nk{places}"

    def _patches(self, x: Value) -> Value:
        pairs = [(size // taps, taps) for size, taps in zip(x.shape[2:], self.strides)]
        x = x.builder.slice(x, [0] * x.rank, [*x.shape[:2], *map(math.prod, pairs)])
        return x.builder.reshape(x, [*x.shape[:2], *(n for pair in pairs for n in pair)])

    def forward(self, x: Value, w: Value) -> Value:
        return x.builder.contract("{},{}->{}".format(*self._terms()), self._patches(x), w)

    def transposed(self, y: Value, w: Value, sizes: Sizes) -> Value:
        patches = y.builder.contract("{2},{1}->{0}".format(*self._terms()), y, w)
        covered = [n * taps for n, taps in zip(y.shape[2:], self.strides)]
        x = y.builder.reshape(patches, [*patches.shape[:2], *covered])
        return y.builder.pad(x, [0] * x.rank, [0, 0, *(n - m for n, m in zip(sizes, covered))])

    def weight_gradient(self, x: Value, y: Value, taps: Sizes) -> Value:
        return x.builder.contract("{0},{2}->{1}".format(*self._terms()), self._patches(x), y)


def _convolution(
    op: Call,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    conv = _Convolution.of(w, stride, padding, dilation, groups)
    y = conv.transposed(x, w, op.shape[2:]) if transposed else conv.forward(x, w)
    return y if bias is None else y + op.builder.reshape(bias, bias.shape + (1,) * (y.rank - 2))


def _convolution_backward(
    op: Call,
    gradient: Value,
    x: Value,
    w: Value,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Value, Value, Value]:
    conv = _Convolution.of(w, stride, padding, dilation, groups)
    of_bias = op.builder.reduce("add", gradient, [0, *range(2, x.rank)])
    if transposed:
        return conv.forward(gradient, w), conv.weight_gradient(gradient, x, w.shape[2:]), of_bias
    of_input = conv.transposed(gradient, w, x.shape[2:])
    return of_input, conv.weight_gradient(x, gradient, w.shape[2:]), of_bias


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("mm", "bmm"), lambda op, x, y: _product(op, x, y)[0]),
    "addmm": _add_product,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}
