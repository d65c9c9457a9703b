"""Ops that PEs cannot compute, and that the host can under `--allow-host`."""

from onnx import NodeProto, TensorProto, helper

from dialects.nn import HostCall, Value, isa
from frontends.onnx.host import encoded
from frontends.refusals import Unsupported
from frontends.torch.ops.call import Call, Handler


def _from_determinant(op: Call, x: Value, nodes: list[NodeProto], *results: str) -> list[Value]:
    """`nodes` go on from "det", which is in float64, since it soon leaves float32's range."""
    if any(user.users and user.args[1] not in range(len(results)) for user in op.node.users):
        raise Unsupported("a determinant has no gradient here", "Detach its operand")
    node, info, single = helper.make_node, helper.make_tensor_value_info, TensorProto.FLOAT
    first = [node("Cast", ["x"], ["wide"], to=TensorProto.DOUBLE), node("Det", ["wide"], ["det"])]
    last = [node("Cast", [name], [f"{name}32"], to=single) for name in results]
    outputs = [info(f"{name}32", single, op.shape) for name in results]
    graph = helper.make_graph(first + nodes + last, "det", [info("x", single, x.shape)], outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)])
    call = HostCall("Det", "PEs do not compute determinants", encoded(model))
    return op.builder.host(call, [op.wide(x)], [isa.TensorSpec(op.shape, "float32")] * len(results))


def _signed_logarithm(op: Call, x: Value) -> list[Value | None]:
    steps = ("Sign", "det", "sign"), ("Abs", "det", "size"), ("Log", "size", "log")
    nodes = [helper.make_node(kind, [operand], [result]) for kind, operand, result in steps]
    return [*_from_determinant(op, x, nodes, "sign", "log"), None, None]


# The last two results of each are the matrix's factors, which only its gradient reads.
HANDLERS: dict[str, Handler] = {
    "_linalg_det": lambda op, x: [*_from_determinant(op, x, [], "det"), None, None],
    "_linalg_slogdet": _signed_logarithm,
}
