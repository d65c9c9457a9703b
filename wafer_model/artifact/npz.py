"""Reads an .npz file that may be damaged, or unpack to far more than its size."""

import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from wafer_model.limits import GIB, MOST_NPZ_BYTES

# The other methods can unpack gigabytes from one small read.
_NUMPYS_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (
    *(EOFError, OverflowError, RuntimeError, SyntaxError, TypeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Raises OSError, or a ValueError that gives the cause."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > MOST_NPZ_BYTES:
                raise ValueError(f"unpacked, it is past the limit of {MOST_NPZ_BYTES // GIB} GiB")
            return {m.filename.removesuffix(".npy"): _read_array(archive, m) for m in members}
    except MemoryError:
        raise ValueError("it declares arrays too large for the free memory") from None
    except _DAMAGE as error:
        raise ValueError(str(error) or "it is cut short") from None


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    if member.compress_type not in _NUMPYS_METHODS:
        raise ValueError("its compression is not NumPy's")
    with archive.open(member) as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
        # Reaching the end is what makes zipfile compare the checksum.
        if file.read(1):
            raise ValueError(f"{member.filename} is longer than its array")
    return array
