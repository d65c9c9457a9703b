"""StableHLO, as JAX and TensorFlow emit it, to the nn dialect."""

from frontends.stablehlo.importer import Signature, held_dtype, import_stablehlo, narrowed
from frontends.stablehlo.reader import Functions, read_module, read_text

__all__ = [
    "Functions", "Signature", "held_dtype", "import_stablehlo", "narrowed", "read_module",
    "read_text",
]  # fmt: skip
