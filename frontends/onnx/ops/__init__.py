"""Every ONNX op that has a definition here. Others use the function body that ONNX gives them."""

from frontends.onnx.definition import Definition, Family
from frontends.onnx.ops import (
    activations,
    arithmetic,
    constants,
    control_flow,
    convolution,
    indexing,
    layout,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    signal,
)

FAMILIES: tuple[Family, ...] = (
    *(arithmetic.ops, activations.ops, constants.ops, layout.ops, indexing.ops, reductions.ops),
    *(products.ops, convolution.ops, pooling.ops, normalization.ops, resize.ops, sampling.ops),
    *(quantization.ops, recurrent.ops, signal.ops, control_flow.ops, sequences.ops),
)
DEFINITIONS: dict[str, Definition] = {
    op_type: definition for family in FAMILIES for op_type, definition in family.ops.items()
}
