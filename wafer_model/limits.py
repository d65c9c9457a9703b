"""The limits on the size and nesting of all that waferc reads. docs/using/limits.md states them."""

import math
from collections.abc import Sequence
from pathlib import Path

from wafer_model.errors import Error

MIB, GIB = 2**20, 2**30

MOST_ELEMENTS = 2**31 - 1  # PEs index with 32 bits.
MOST_IR_ELEMENTS = 2**44  # Of a stack of layers' weights, or a batch before it is cut.
MOST_RANK = 24
MOST_NESTING = 32
MOST_LOOP_TURNS = 1024
MOST_FABRIC_SIDE = 2048
MOST_WAFERS = 192
MOST_TURNS = 2**16  # Of a PE's loop, whose counter has 16 bits.
MOST_RUN = 256  # Of terms that a product sums in 16 bits.

MOST_ONNX_BYTES = 2 * GIB  # Protobuf's own limit.
MOST_ONNX_NODES = 100_000
MOST_TABLE_ELEMENTS = 2**26  # Of an array that an import itself computes.
MOST_STABLEHLO_OPS = 500_000
MOST_IR_BYTES = 64 * MIB

MOST_ARTIFACT_TEXT_BYTES = 256 * MIB
MOST_NPZ_BYTES = 4 * GIB
MOST_SETTINGS_BYTES = 1 * MIB
MOST_KGRAPH_LINE = 4096

MOST_CONFIG_BYTES = 16 * MIB
MOST_LAYERS = 4096
MOST_LABELS = 2**20
MOST_MODULES = 200_000
# An HDF5 checkpoint may unpack to so many times its size, or else to so many bytes.
MOST_UNPACKED_RATIO, MOST_UNPACKED_BYTES = 1000, 1 * GIB


def shape_excess(shape: Sequence[int], most: int = MOST_ELEMENTS) -> str | None:
    """Why a tensor of this shape is too large, if it is."""
    if len(shape) > MOST_RANK:
        return f"{len(shape)} dimensions are past the limit of {MOST_RANK}"
    # An empty side must not hide the others, for tables are built along each.
    if math.prod([abs(int(size)) or 1 for size in shape]) > most:
        return f"the shape {list(shape)} is past the limit of {most:,} elements"
    if max(shape, default=0) > MOST_ELEMENTS:
        return f"the shape {list(shape)} is past the limit of {MOST_ELEMENTS:,} elements on a side"
    return None


def too_large(path: object, most: int, wanted: str) -> Error:
    size = f"{most // GIB} GiB" if most >= GIB else f"{most // MIB} MiB"
    return Error(
        f"{path} is past the limit of {size} for {wanted}. Check that it is the right file."
    )


def read_at_most(path: Path, most: int, wanted: str) -> bytes:
    """A file's contents. It may be a pipe, whose size is known only once it has been read."""
    if path.stat().st_size <= most:
        with path.open("rb") as file:
            contents = bytearray()
            while len(contents) <= most and (piece := file.read(MIB)):
                contents += piece
        if len(contents) <= most:
            return bytes(contents)
    raise too_large(path, most, wanted)
