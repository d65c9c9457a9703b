"""One rejection for each constraint that an operation puts on its operands and attributes."""

import re

import pytest

from wafer_model import isa
from wafer_model.errors import Error, ShapeError


def typed(dtype):
    return lambda *shape: isa.TensorSpec(shape, dtype)


f32, i32, flags = typed("float32"), typed("int32"), typed("bool")
CONV = isa.Conv((1,), (1,))

REJECTIONS = [
    (isa.Map("add"), [f32(2)], "2 operand(s)"),
    (isa.Map("add"), [f32(2), i32(2)], "one element type"),
    (isa.Map("exp"), [i32(2)], "another element type"),
    (isa.Map("add"), [f32(2), f32(3)], "shapes that match"),
    (isa.Map("add"), [f32(2), f32(2, 2)], "shapes that match"),
    (isa.Map("select"), [i32(2), f32(2), f32(2)], "a bool condition"),
    (isa.Convert("float64"), [f32(2)], "one of the types"),
    (isa.Bitcast("int16"), [f32(2)], "a number as wide as"),
    (isa.Bitcast("uint8"), [flags(2)], "a number as wide as"),
    (isa.Narrow("fp16"), [i32(2)], "float32"),
    (isa.Widen("fp16"), [f32(2)], "as uint16"),
    (isa.Contract("k,k->"), [f32(2), i32(2)], "one numeric type"),
    (isa.Contract("k,k->"), [flags(2), flags(2)], "one numeric type"),
    (isa.Contract("k,k"), [f32(2), f32(2)], "each letter"),
    (isa.Contract("kk,k->"), [f32(2, 2), f32(2)], "each letter"),
    (isa.Contract("mk,k->"), [f32(2, 2), f32(2)], "each letter"),
    (isa.Contract("1,1->"), [f32(2), f32(2)], "each letter"),
    (isa.Contract("k,k->"), [f32(2), f32(3)], "shapes that agree"),
    (isa.Contract("k,k->"), [f32(2, 2), f32(2)], "shapes that agree"),
    (CONV, [f32(1, 4, 1, 2), i32(3, 1, 2, 5)], "one numeric type"),
    (CONV, [f32(1, 4, 1, 2), f32(3, 1, 3, 5)], "x[N, *S, G, C]"),
    (CONV, [f32(1, 4, 4, 1, 2), f32(3, 3, 1, 2, 5)], "x[N, *S, G, C]"),
    (CONV, [f32(1, 2, 1, 2), f32(3, 1, 2, 5)], "a window [3] that fits"),
    (isa.Conv((0,), (1,)), [f32(1, 4, 1, 2), f32(3, 1, 2, 5)], "a positive window"),
    (isa.Reduce("add", (1,)), [f32(2)], "distinct axes"),
    (isa.Reduce("add", (0, 0)), [f32(2)], "distinct axes"),
    (isa.Reduce("add", (0,)), [flags(2)], "max or min for bool"),
    (isa.Pool((2,), (1,), (1,), "mul"), [flags(2)], "max or min for bool"),
    (isa.Pool((2,), (1,), (1,), "max"), [f32(2, 2)], "a positive window"),
    (isa.Pool((2,), (1,), (3,), "max"), [f32(3)], "a window [2] that fits"),
    (isa.Patches((4,), (1,), (1,)), [f32(3)], "a window [4] that fits"),
    (isa.Cumulative(-1, "add"), [f32(2)], "distinct axes"),
    (isa.Cumulative(0, "add"), [flags(2)], "max or min for bool"),
    (isa.Argsort(0), [f32()], "distinct axes"),
    (isa.Iota((2,), 0, "int32"), [f32(2)], "0 operand(s)"),
    (isa.Iota((2,), 0, "bool"), [], "a numeric type"),
    (isa.Iota((-2,), 0, "int32"), [], "sizes of 0 or more"),
    (isa.Iota((2,), 1, "int32"), [], "distinct axes"),
    (isa.Concat(0), [], "an operand"),
    (isa.Concat(1), [f32(2)], "distinct axes"),
    (isa.Concat(0), [f32(2, 3), f32(2, 4)], "types that differ only"),
    (isa.Concat(0), [f32(2), i32(2)], "types that differ only"),
    (isa.Gather(0), [f32(2), f32(2)], "table[*B, V, *D]"),
    (isa.Gather(1), [f32(2), i32(2)], "table[*B, V, *D]"),
    (isa.Gather(1), [f32(2, 3), i32(3, 3)], "table[*B, V, *D]"),
    (isa.Scatter(0, "add"), [f32(4, 3), i32(2), f32(2, 2)], "updates[*B, *I, *D]"),
    (isa.Scatter(0, "add"), [flags(4), i32(2), flags(2)], "set, max or min for bool"),
    (isa.MergeRank(), [f32(2, 3), f32(3, 3)], "two tensors of the same runs"),
    (isa.Reshape((5,)), [f32(2, 3)], "as many elements"),
    (isa.Reshape((-2, -3)), [f32(2, 3)], "as many elements"),
    (isa.Transpose((0, 0)), [f32(2, 3)], "a permutation"),
    (isa.Slice((0,), (3,), (1,)), [f32(2)], "inside each dimension"),
    (isa.Slice((2,), (1,), (1,)), [f32(2)], "inside each dimension"),
    (isa.Slice((0,), (1,), (0,)), [f32(2)], "inside each dimension"),
    (isa.Slice((0,), (1,), (1,)), [f32(2, 2)], "inside each dimension"),
    (isa.Pad((-1,), (0,), (0,)), [f32(2)], "amounts of 0 or more"),
    (isa.Pad((1,), (0,), (0,)), [f32(2, 2)], "amounts of 0 or more"),
    (isa.Reverse((1,)), [f32(2)], "distinct axes"),
    (isa.Broadcast((3,)), [f32(2)], "a shape that stretches"),
    (isa.Broadcast((2, 2)), [f32(2)], "a shape that stretches"),
    (isa.Broadcast((-1,)), [f32()], "a shape that stretches"),
]


@pytest.mark.parametrize(("operation", "operands", "message"), REJECTIONS)
def test_rejection(operation, operands, message):
    with pytest.raises(ShapeError, match=f"^{operation.name} needs .*{re.escape(message)}"):
        operation.infer(*operands)


def test_every_operation_has_a_rejection():
    assert {type(case[0]) for case in REJECTIONS} == set(isa.OPERATIONS.values())


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("teleport", {}, "not an operation"),
        ("reduce", {"combine": "mean", "axes": [0]}, "combine"),
        ("reshape", {}, "shape"),
        ("reshape", {"shape": [2], "order": "F"}, "order"),
    ],
)
def test_bad_attributes(name, attributes, message):
    with pytest.raises(Error, match=message):
        isa.make_operation(name, attributes)
