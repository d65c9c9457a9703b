"""The .npz files of inputs and outputs that the command line reads and writes."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from wafer_model.errors import Error
from wafer_model.npz import read_npz


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    remedy = "Write it with numpy.savez(file, name=array, ...)"
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise Error(f"{path} is not a whole .npz file. {remedy}.")
        return read_npz(path)
    except OSError as error:
        raise Error(f"{path}: {error.strerror or error}. Check the path.") from None
    except ValueError as error:
        raise Error(f"{path} cannot be read ({error}). {remedy}.") from None


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Unlike numpy.savez, this keeps the file's name and takes any name for an array."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(scratch, "w") as archive:
            for name, array in arrays.items():
                # The .npy format has no bfloat16; float32 holds each value exactly.
                stored = array.astype(np.float32) if array.dtype.kind == "V" else array
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, stored, allow_pickle=False)
        os.replace(scratch, path)
    except OSError as error:
        if scratch.is_file():
            scratch.unlink()
        raise Error(
            f"{path}: cannot write the outputs ({error.strerror}). Choose another path."
        ) from None
