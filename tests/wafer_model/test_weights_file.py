import numpy as np
import safetensors.numpy

from wafer_model.artifact.weights_file import map_weights, write_weights
from wafer_model.isa import DTYPES


def test_tensors_of_any_size_are_aligned_and_safetensors_reads_them(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "weights.safetensors"
    tensors = {
        f"store/{name}{shape}": np.asarray(random.integers(9, size=shape)).astype(dtype).T
        for name, dtype in DTYPES.items()
        for shape in ((), (0, 3), (3, 7))
    }
    write_weights(path, tensors)
    read, mapped = safetensors.numpy.load_file(path), map_weights(path, "store/")
    assert len(mapped) == len(tensors)
    for name, expected in tensors.items():
        found = mapped[name.removeprefix("store/")]
        np.testing.assert_array_equal(read[name], expected, strict=True)
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found.ctypes.data % 64 == 0 or not found.size
