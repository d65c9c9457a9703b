"""Runs the ops that `--allow-host` leaves to the host."""

import base64

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto

from dialects.diagnostics import Error
from dialects.nn import HostCall
from frontends.onnx.errors import require
from frontends.onnx.host import run_reference
from frontends.onnx.tensors import narrow, numpy_type
from frontends.refusals import Refusal


def run_host_op(call: HostCall, operands: list[np.ndarray]) -> list[np.ndarray]:
    """Operands and results have the types that PEs hold, whatever the model declares."""
    try:
        model = _decode(call.model)
        require(len(model.graph.input) == len(operands), "it is given the wrong count of operands")
        results = []
        for value, result in zip(model.graph.output, run_reference(model, operands)):
            declared = value.type.tensor_type
            shape = [dim.dim_value for dim in declared.shape.dim]
            if list(result.shape) != shape:
                cause = (
                    f"{value.name!r} has the shape {list(result.shape)}, not the declared {shape}"
                )
                raise Refusal(cause, "The wafer needs a shape that does not depend on the data")
            results.append(narrow(result.astype(numpy_type(declared.elem_type))))
        return results
    except Refusal as refusal:
        raise Error(f"host op {call.op_type}: {refusal.cause}. {refusal.remedy}.") from None


def _decode(text: str) -> ModelProto:
    try:
        return ModelProto.FromString(base64.b64decode(text, validate=True))
    except (DecodeError, ValueError):
        raise Refusal("its stored node is damaged", "Compile the model again") from None
