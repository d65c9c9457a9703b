"""The .npz files that the command line writes."""

import io
import os

import numpy as np
import pytest

from waferc import Error
from waferc.cli.npz import read_arrays, write_arrays

ARRAYS = {"y": np.arange(3)}


def test_a_pipe_gets_the_outputs_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_arrays(pipe, ARRAYS)
        assert pipe.is_fifo()
        assert np.load(io.BytesIO(reader.read()))["y"].tolist() == [0, 1, 2]


def test_a_link_is_followed(tmp_path):
    (link := tmp_path / "link.npz").symlink_to("real.npz")
    write_arrays(link, ARRAYS)
    assert link.is_symlink()
    assert read_arrays(tmp_path / "real.npz")["y"].tolist() == [0, 1, 2]


def test_folders_are_made_and_nothing_else_is_left(tmp_path):
    write_arrays(path := tmp_path / "new/out.npz", ARRAYS)
    with pytest.raises(Error, match="cannot be written"):
        write_arrays(path / "below.npz", ARRAYS)
    assert list(path.parent.iterdir()) == [path]
