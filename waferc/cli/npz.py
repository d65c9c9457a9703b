"""The .npz files of inputs and outputs that the command line reads and writes."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from wafer_model.artifact.npz import read_npz
from wafer_model.errors import Error
from wafer_model.files import write_atomically


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    remedy = "Write it with numpy.savez(file, name=array, ...)"
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise Error(f"{path} is not a whole .npz file. {remedy}.")
        return {
            name: x.astype(x.dtype.newbyteorder("="), copy=False)
            for name, x in read_npz(path).items()
        }
    except OSError as error:
        raise Error(f"{path}: {error.strerror or error}. Check the path.") from None
    except ValueError as error:
        raise Error(f"{path} cannot be read ({error}). {remedy}.") from None


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Unlike numpy.savez, this keeps the file's name and takes any name for an array."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, array in arrays.items():
            # The .npy format has no bfloat16; float32 holds each value exactly.
            stored = array.astype(np.float32) if array.dtype.kind == "V" else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stored, allow_pickle=False)
    write_atomically(path, packed.getvalue())
