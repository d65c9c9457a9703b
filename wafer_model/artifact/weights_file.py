"""An artifact's safetensors file, laid out so that XLA reads mapped tensors without a copy."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from wafer_model import isa

# XLA copies a host array that starts anywhere else.
ALIGNMENT = 64
# The format allows no gaps, so tensors of bytes fill them.
_PADDING = "padding/"
# float32 is F32, bfloat16 is BF16, uint8 is U8.
_CODES = {
    name: name.upper().replace("FLOAT", "F").replace("UINT", "U").replace("INT", "I")
    for name in isa.DTYPES
}


def write_weights(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Holds a contiguous copy of at most one tensor at a time."""
    header, arrays, end = {}, [], 0

    def add(name: str, array: np.ndarray) -> None:
        nonlocal end
        start, end = end, end + array.nbytes
        code = _CODES[array.dtype.name]
        header[name] = {"dtype": code, "shape": array.shape, "data_offsets": [start, end]}
        arrays.append(array)

    for number, name in enumerate(sorted(tensors)):
        if gap := -end % ALIGNMENT:
            add(f"{_PADDING}{number}", np.zeros(gap, np.uint8))
        add(name, np.asarray(tensors[name]))
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for array in arrays:
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def map_weights(path: Path, prefix: str) -> dict[str, np.ndarray]:
    """The tensors under a prefix, left on the disk. Let safetensors check the file first."""
    contents = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int(contents[:8].view("<u8")[0])
    dtypes = {code: isa.DTYPES[name] for name, code in _CODES.items()}
    return {
        name.removeprefix(prefix): contents[start:][slice(*entry["data_offsets"])]
        .view(dtypes[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in json.loads(contents[8:start].tobytes()).items()
        if name.startswith(prefix)
    }
