"""Random ONNX graphs. onnxruntime computes each node as it is drawn."""

import string
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks.fuzz.cases import MODULUS, Arrays, Case, Dice, Shape, Step, is_workable, resized


class Tensor(NamedTuple):
    name: str
    array: np.ndarray

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def rank(self) -> int:
        return self.array.ndim

    def described(self) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(self.array.dtype)
        return helper.make_tensor_value_info(self.name, kind, self.shape)


def _model(nodes: list[Any], inputs: list[Any], outputs: list[Any], weights: list[Any]) -> Any:
    graph = helper.make_graph(nodes, "random", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def _onnxruntime(node: onnx.NodeProto, operands: dict[str, Tensor]) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    model = _model([node], [x.described() for x in operands.values()], outputs, [])
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return list(session.run(None, {name: x.array for name, x in operands.items()}))


class Graph:
    def __init__(self, dice: Dice) -> None:
        self.dice, self.peak = dice, 0.0
        self.nodes: list[onnx.NodeProto] = []
        self.feeds: Arrays = {}
        self.weights: Arrays = {}
        self.values = [self.given(dice.floats(dice.shape()), fed=1)]

    def given(self, array: np.ndarray, fed: float = 0.25) -> Tensor:
        """An input, with the chance `fed`, or else an initializer."""
        table, letter = (self.feeds, "x") if self.dice.chance(fed) else (self.weights, "w")
        table[name := f"{letter}{len(table)}"] = array
        return Tensor(name, array)

    def floats(self, shape: Any) -> Tensor:
        return self.given(self.dice.floats(shape))

    def indices(self, shape: Any, size: int) -> Tensor:
        return self.given(self.dice.indices(shape, -size, size - 1, np.int64), fed=0.6)

    def results(self, op: str, count: int, *operands: Any, **attributes: Any) -> list[Tensor]:
        """An operand that is no Tensor becomes a constant: int64 unless it is a float."""
        tensors = [
            x
            if isinstance(x, Tensor)
            else self.given(np.asarray(x, np.float32 if isinstance(x, float) else np.int64), 0)
            for x in operands
        ]
        name = f"{op.lower()}{len(self.nodes)}"
        names = [f"{name}_{i}" for i in range(count)]
        self.nodes.append(
            helper.make_node(op, [x.name for x in tensors], names, name, **attributes)
        )
        arrays = _onnxruntime(self.nodes[-1], {x.name: x for x in tensors})
        self.peak = max(self.peak, *(np.abs(x.astype(float)).max(initial=0) for x in arrays))
        return list(map(Tensor, names, arrays))

    def op(self, op: str, *operands: Any, **attributes: Any) -> Tensor:
        return self.results(op, 1, *operands, **attributes)[0]

    def tamed(self, x: Tensor) -> Tensor:
        return x if np.abs(x.array).max() < MODULUS else self.op("Mod", x, float(MODULUS), fmod=1)

    def as_float(self, x: Tensor) -> Tensor:
        return self.op("Cast", x, to=TensorProto.FLOAT)

    def partner(self, x: Tensor) -> Tensor:
        alike = [y for y in self.values if y.shape == x.shape and y is not x]
        if alike and self.dice.chance(0.7):
            return self.dice.pick(alike)
        return self.floats(self.dice.stretchable(x.shape))

    def image(self, x: Tensor) -> Tensor:
        """`x` with a batch, channels and one axis or more."""
        return x if x.rank > 2 else self.op("Unsqueeze", x, list(range(3 - x.rank)))


def _unary(g: Graph, x: Tensor, axis: int) -> Tensor:
    if g.dice.chance(0.2):
        return g.op("Clip", x, -1.0, 2.0)
    return g.op(g.dice.pick(("Relu", "Relu", "Abs", "Neg", "Sign", "Floor", "Identity")), x)


def _binary(g: Graph, x: Tensor, axis: int) -> Tensor:
    op = g.dice.pick(("Add", "Add", "Sub", "Mul", "Max", "Min"))
    return g.op(op, *g.dice.shuffled([x, g.partner(x)]))


def _where(g: Graph, x: Tensor, axis: int) -> Tensor:
    condition = g.op(g.dice.pick(("Less", "Equal", "GreaterOrEqual")), x, g.partner(x))
    if g.dice.chance():
        condition = g.op("Transpose", g.op("Not", condition))
        return g.op("Where", condition, g.op("Transpose", x), 3.0)
    return g.op("Where", condition, g.partner(x), x)


def _narrow_type(g: Graph, x: Tensor, axis: int) -> Tensor:
    kind = g.dice.pick(("INT8", "INT16", "INT32", "INT64", "FLOAT16", "BOOL"))
    view = g.dice.pick((_transpose, _reshape, _slice, _gather, _tile))
    return g.as_float(view(g, g.op("Cast", x, to=getattr(TensorProto, kind)), axis))


def _integers(g: Graph, x: Tensor, axis: int) -> Tensor:
    whole = g.op("Cast", x, to=TensorProto.INT64)
    return g.as_float(g.op(g.dice.pick(("Div", "Mod", "BitwiseAnd", "BitwiseXor")), whole, 3))


def _transpose(g: Graph, x: Tensor, axis: int) -> Tensor:
    return g.op("Transpose", x, perm=g.dice.shuffled(range(x.rank)))


def _reshape(g: Graph, x: Tensor, axis: int) -> Tensor:
    if g.dice.chance(0.3):
        return g.op("Flatten", x, axis=axis)
    return g.op("Reshape", x, g.dice.regrouped(x.shape))


def _slice(g: Graph, x: Tensor, axis: int) -> Tensor:
    start, step = g.dice.between(0, x.shape[axis] - 1), g.dice.pick((1, 1, 2, 3, -1, -2))
    start = start // 2 if step > 0 else x.shape[axis] - 1 - start // 2
    stop = g.dice.between(start + 1, 40) if step > 0 else -1000
    return g.op("Slice", x, [start], [stop], [axis], [step])


def _pad(g: Graph, x: Tensor, axis: int) -> Tensor:
    mode = g.dice.pick(("constant", "constant", "reflect", "edge", "wrap"))
    least = -1 if mode == "constant" else 0
    pads = [g.dice.between(least * (n > 2), min(2, n - (mode != "constant"))) for n in x.shape * 2]
    return g.op("Pad", x, pads, g.dice.pick((0.0, 3.0)), mode=mode)


def _concat(g: Graph, x: Tensor, axis: int) -> Tensor:
    other = g.floats(resized(x.shape, axis, g.dice.between(1, 5)))
    parts = g.dice.shuffled([x, other, g.op("Neg", x)][: g.dice.between(2, 3)])
    return g.op("Concat", *parts, axis=axis)


def _split(g: Graph, x: Tensor, axis: int) -> Tensor:
    if (size := x.shape[axis]) == 1:
        return x
    first = g.dice.between(1, size - 1)
    one, other = g.results("Split", 2, x, [first, size - first], axis=axis)
    g.values.append(one)
    return other


def _tile(g: Graph, x: Tensor, axis: int) -> Tensor:
    if g.dice.chance():
        return g.op("Tile", x, resized((1,) * x.rank, axis, g.dice.between(2, 3)))
    wider = (*x.shape[:axis], g.dice.between(2, 4), *x.shape[axis:])
    return g.op("Expand", g.op("Unsqueeze", x, [axis]), wider)


def _triangle(g: Graph, x: Tensor, axis: int) -> Tensor:
    return g.op("Trilu", g.image(x), g.dice.between(-1, 2), upper=g.dice.between(0, 1))


def _reduce(g: Graph, x: Tensor, axis: int) -> Tensor:
    op = g.dice.pick(("ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1"))
    axes = g.dice.axes(x.rank)
    if len(axes) < x.rank and g.dice.chance():
        return g.op(op, x, axes, keepdims=0)
    return g.op("Sub", x, g.tamed(g.op(op, x, axes)))


def _rank(g: Graph, x: Tensor, axis: int) -> Tensor:
    if g.dice.chance():
        op, last = g.dice.pick(("ArgMax", "ArgMin")), g.dice.between(0, 1)
        return g.as_float(g.op(op, x, axis=axis, select_last_index=last))
    count, largest = g.dice.between(1, x.shape[axis]), g.dice.between(0, 1)
    values, places = g.results("TopK", 2, x, [count], axis=axis, largest=largest)
    return g.op("Add", values, g.as_float(places))


def _running_sum(g: Graph, x: Tensor, axis: int) -> Tensor:
    exclusive, reverse = g.dice.several(2, 0, 1)
    return g.op("CumSum", x, axis, exclusive=exclusive, reverse=reverse)


def _matmul(g: Graph, x: Tensor, axis: int) -> Tensor:
    if x.rank > 1 and g.dice.chance(0.25):
        swapped = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        return g.op("MatMul", x, g.op("Transpose", g.op("Relu", x), perm=swapped))
    batch = g.dice.stretchable(x.shape[:-2])
    if x.rank > 1 and g.dice.chance(0.3):
        return g.op("MatMul", g.floats((*batch, g.dice.size(), x.shape[-2])), x)
    return g.op("MatMul", x, g.floats((*batch, x.shape[-1], g.dice.between(1, 60))))


def _gemm(g: Graph, x: Tensor, axis: int) -> Tensor:
    flat, (turn_x, turn_w) = g.op("Flatten", x, axis=axis), g.dice.several(2, 0, 1)
    inner, width = flat.shape[1 - turn_x], g.dice.size()
    w = g.floats((width, inner) if turn_w else (inner, width))
    factors = {"alpha": g.dice.pick((1.0, -1.0, 2.0)), "beta": g.dice.pick((1.0, 2.0))}
    return g.op("Gemm", flat, w, g.floats((width,)), transA=turn_x, transB=turn_w, **factors)


def _einsum(g: Graph, x: Tensor, axis: int) -> Tensor:
    sizes = dict(zip(string.ascii_lowercase, x.shape)) | {"z": g.dice.size()}
    left = list(sizes)[:-1]
    right = g.dice.shuffled([*(left[a] for a in g.dice.axes(x.rank)), "z"])
    kept = [c for c in sizes if c != left[axis] and (c == "z" or g.dice.chance(0.85))]
    equation = f"{''.join(left)},{''.join(right)}->{''.join(g.dice.shuffled(kept))}"
    return g.op("Einsum", x, g.floats([sizes[c] for c in right]), equation=equation)


def _window(g: Graph, x: Tensor, dilates: bool = True) -> dict[str, list[int]]:
    """Attributes of a window that fits in `x`, with less padding than taps."""
    sides = x.shape[2:]
    taps = [g.dice.between(1, min(n, 4)) for n in sides]
    gaps = [g.dice.between(1, 2) if dilates and 2 * k <= n else 1 for k, n in zip(taps, sides)]
    strides = [g.dice.pick((1, 1, 2, 3)) for _ in sides]
    pads = [g.dice.between(0, k - 1) for k in taps * 2]
    return {"kernel_shape": taps, "dilations": gaps, "strides": strides, "pads": pads}


def _groups(g: Graph, channels: int) -> int:
    return g.dice.pick([1, 1, *(n for n in range(1, channels + 1) if channels % n == 0)])


def _conv(g: Graph, x: Tensor, axis: int) -> Tensor:
    x = g.image(x)
    window, groups = _window(g, x), _groups(g, x.shape[1])
    filters = groups * g.dice.between(1, 8 // groups)
    w = g.floats((filters, x.shape[1] // groups, *window["kernel_shape"]))
    bias = [g.floats((filters,))] if g.dice.chance() else []
    return g.op("Conv", x, w, *bias, group=groups, **window)


def _conv_transpose(g: Graph, x: Tensor, axis: int) -> Tensor:
    x = g.image(x)
    window, groups = _window(g, x), _groups(g, x.shape[1])
    window["pads"] = [pad // 2 for pad in window["pads"]]
    window["output_padding"] = [g.dice.between(0, n - 1) for n in window["strides"]]
    w = g.floats((x.shape[1], g.dice.between(1, 3), *window["kernel_shape"]))
    return g.op("ConvTranspose", x, w, group=groups, **window)


def _pool(g: Graph, x: Tensor, axis: int) -> Tensor:
    x = g.image(x)
    if g.dice.chance(0.15):
        return g.op("GlobalMaxPool", x)
    if g.dice.chance(0.3):
        return g.op("LpPool", x, p=1, **_window(g, x, dilates=False))
    return g.op("MaxPool", x, **_window(g, x))


def _batch_norm(g: Graph, x: Tensor, axis: int) -> Tensor:
    x = g.image(x)
    scale, bias, mean = (g.floats(x.shape[1:2]) for _ in range(3))
    variance = g.given(np.zeros(x.shape[1], np.float32), fed=0)
    return g.op("BatchNormalization", x, scale, bias, mean, variance, epsilon=1.0)


def _resize(g: Graph, x: Tensor, axis: int) -> Tensor:
    scales = np.array(resized((1,) * x.rank, axis, g.dice.between(2, 3)), np.float32)
    return g.op("Resize", x, g.given(np.zeros(0, np.float32), 0), g.given(scales, 0))


def _gather(g: Graph, x: Tensor, axis: int) -> Tensor:
    if g.dice.chance(0.3):
        places = g.indices(resized(x.shape, axis, g.dice.size()), x.shape[axis])
        return g.op("GatherElements", x, places, axis=axis)
    places = g.indices(g.dice.several(g.dice.between(x.rank == 1, 2), 1, 6), x.shape[axis])
    return g.op("Gather", x, places, axis=axis)


def _scatter(g: Graph, x: Tensor, axis: int) -> Tensor:
    reduction, count = g.dice.pick(("add", "max", "min")), g.dice.between(1, 5)
    if g.dice.chance():
        places, updates = g.indices((count, 1), x.shape[0]), g.floats((count, *x.shape[1:]))
        return g.op("ScatterND", x, places, updates, reduction=reduction)
    places = g.indices(shape := resized(x.shape, axis, count), x.shape[axis])
    return g.op("ScatterElements", x, places, g.floats(shape), axis=axis, reduction=reduction)


def _one_hot(g: Graph, x: Tensor, axis: int) -> Tensor:
    classes = g.op("Cast", g.op("Abs", x), to=TensorProto.INT64)
    return g.op("OneHot", classes, 3, g.given(np.array([-1, 2], np.float32), 0), axis=axis)


def _loop(g: Graph, x: Tensor, axis: int) -> Tensor:
    """A Loop or a Scan that carries `x`, and stacks a row in each turn."""
    turns, scans, five = g.dice.between(3, 7), g.dice.chance(), f"five{len(g.nodes)}"
    other = g.floats((turns, *x.shape) if scans else x.shape)
    full = f"float{list(x.shape)}"
    ports = (
        f"({full} c, {full} y) => ("
        if scans
        else (f"(int64 i, bool go, {full} c, {full} y) => (bool on, ")
    )
    passed = "" if scans else "on = Identity(go)  next = Neg(y)"
    body = onnx.parser.parse_graph(
        f"body {ports}{full} new, {'' if scans else f'{full} next, '}{full} row) "
        f"<float {five} = {{{MODULUS}}}> {{ p = Mul(c, y)  row = Relu(c)  s = Sub(p, row) "
        f"new = Mod<fmod = 1>(s, {five})  {passed} }}"
    )
    if scans:
        ways = {"scan_input_directions": [g.dice.between(0, 1)], "num_scan_inputs": 1}
        last, rows = g.results("Scan", 2, x, other, body=body, **ways)
    else:
        go = g.given(np.array(True), fed=0)
        last, _, rows = g.results("Loop", 3, turns, go, x, other, body=body)
    return g.dice.pick((last, rows))


def _layers(g: Graph, x: Tensor, axis: int) -> Tensor:
    """Blocks that repeat, as an export leaves them."""
    width = x.shape[-1]
    shared = g.floats((width, width)) if g.dice.chance(0.3) else None
    for _ in range(g.dice.between(3, 5) * (width <= 31)):
        y = g.op("MatMul", x, shared or g.given(g.dice.floats((width, width)), fed=0))
        x = g.op("Mod", g.op("Sub", x, g.op("Relu", y)), float(MODULUS), fmod=1)
    return x


def _on_the_host(g: Graph, x: Tensor, axis: int) -> Tensor:
    """Only the host has Det. It may go by logarithms, so its result is rounded."""
    pattern = g.given(np.array([[0, 1], [1, 1]], np.float32), fed=0)
    return g.op("Round", g.op("Det", g.op("Mul", g.op("Unsqueeze", x, [-1, -2]), pattern)))


def _smooth(g: Graph, x: Tensor, axis: int) -> Tensor:
    """An op whose result is rounded, so that nothing may follow it."""
    match g.dice.between(0, 4):
        case 0:
            return g.op(g.dice.pick(("Softmax", "LogSoftmax")), x, axis=axis)
        case 1:
            return g.op(g.dice.pick(("Tanh", "Sigmoid", "Erf", "Exp", "Softplus", "Elu")), x)
        case 2:
            scale, bias = g.floats(x.shape[axis:]), g.floats(x.shape[axis:])
            return g.op("LayerNormalization", x, scale, bias, axis=axis, epsilon=0.1)
        case 3:
            x = g.image(x)
            counted = g.dice.between(0, 1)
            return g.op("AveragePool", x, count_include_pad=counted, **_window(g, x, False))
    return g.op(g.dice.pick(("ReduceMean", "ReduceL2", "ReduceLogSumExp")), x, [axis])


STEPS: tuple[Callable[[Graph, Tensor, int], Tensor], ...] = (
    *(_unary, _where, _narrow_type, _integers, _slice, _pad, _concat, _split, _tile, _triangle),
    *(_rank, _running_sum, _gemm, _einsum, _conv_transpose, _batch_norm, _resize, _gather),
    *(_scatter, _one_hot, _loop, _layers),
    *(_binary, _transpose, _reshape, _reduce, _matmul, _conv, _pool) * 2,
)


def onnx_case(dice: Dice) -> Case:
    g = Graph(dice)
    # Each product leads a kernel, so graphs rich in them have the most to place and route.
    steps = STEPS + (_matmul, _gemm, _einsum, _conv, _binary, _binary) * dice.pick((0, 0, 6))
    steps += (_on_the_host,) * (len(steps) // 3) * dice.chance(0.15)
    for _ in range(dice.between(2, 12)):
        x = dice.recent(g.values)
        if is_workable((y := dice.pick(steps)(g, x, dice.between(0, x.rank - 1))).shape):
            g.values.append(g.tamed(y))
    outputs = {x.name: x for x in (g.values[-1], dice.pick(g.values))}
    last = g.values[-1]
    smooth = [_smooth(g, last, dice.between(0, last.rank - 1))] if dice.chance(0.2) else []
    outputs |= {x.name: x for x in smooth}
    model = _model(
        g.nodes,
        [Tensor(*feed).described() for feed in g.feeds.items()],
        [x.described() for x in outputs.values()],
        [numpy_helper.from_array(array, name) for name, array in g.weights.items()],
    )
    expected = {name: x.array for name, x in outputs.items()}
    ops, rounded = [node.op_type for node in g.nodes], frozenset(x.name for x in smooth)
    return Case(model, [Step(g.feeds, expected, {})] * 2, g.peak, ops, rounded)
