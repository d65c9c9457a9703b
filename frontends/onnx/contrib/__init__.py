"""The ops that onnxruntime's optimiser and quantiser write. ONNX has no schemas for them."""

from frontends.onnx.contrib import attention, fused, quantized
from frontends.onnx.definition import Definition, Family
from frontends.onnx.ops import normalization

DOMAIN = "com.microsoft"
FAMILIES: tuple[Family, ...] = (fused.ops, attention.ops, quantized.ops)
# By domain and op. Two are written into the default domain, whatever its opset.
DEFINITIONS: dict[tuple[str, str], Definition] = {
    **{(DOMAIN, name): found for family in FAMILIES for name, found in family.ops.items()},
    ("", "LayerNormalization"): normalization.ops.ops["LayerNormalization"],
    ("", "SimplifiedLayerNormalization"): normalization.ops.ops["RMSNormalization"],
}
