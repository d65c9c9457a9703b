"""Reads the checkpoints that TensorFlow wrote. Each is known by the prefix of its files."""

import glob
import math
import re
from pathlib import Path

import numpy as np

from estimator_api.capture.steps import GLOBAL_STEP, Arrays
from frontends.extras import require
from wafer_model.errors import Error
from wafer_model.limits import shape_excess

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"


class Unreadable(Exception):
    pass


def is_prefix(path: Path) -> bool:
    return Path(f"{path}.index").is_file()


def prefix_of(path: Path) -> Path:
    """People also name one of a checkpoint's files, or a SavedModel's folder."""
    shorter = Path(re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path)))
    return next(filter(is_prefix, (shorter, path / "variables" / "variables")), path)


def prefixes_in(folder: Path) -> dict[int, Path]:
    """By the number that ends each name. One with no number counts as the oldest."""
    prefixes = [path.with_suffix("") for path in sorted(folder.glob("*.index"))]
    whole = [path for path in prefixes if any(folder.glob(f"{glob.escape(path.name)}.data-*"))]
    return {int(n[1]) if (n := re.search(r"-(\d+)$", path.name)) else -1: path for path in whole}


def _check_sizes(prefix: Path, shapes: dict[str, list[int]]) -> None:
    """TensorFlow makes room for a tensor before it looks at what the files hold."""
    stored = sum(x.stat().st_size for x in prefix.parent.glob(f"{glob.escape(prefix.name)}.data-*"))
    for name, shape in sorted(shapes.items()):
        if excess := shape_excess(shape):
            raise Error(f"{prefix}: in {name!r}, {excess}. Check that it is the right file.")
        if math.prod(shape) > stored:
            raise Unreadable(f"{name!r} has more elements than its data files have bytes")


def read(prefix: Path) -> Arrays:
    try:
        tf = require("tensorflow")
    except Error as error:
        raise Error(f"{prefix}: it is a TensorFlow checkpoint, and {error}") from None
    try:
        reader = tf.compat.v1.train.NewCheckpointReader(str(prefix))
        types = reader.get_variable_to_dtype_map()
        _check_sizes(prefix, reader.get_variable_to_shape_map())
        keys = {key: key for key in types}
        if _OBJECT_GRAPH in types:
            # tf.train.Checkpoint files a value under its attribute path, and notes its name.
            saver = require("tensorflow.python.training.saver")
            named = saver.object_graph_key_mapping(str(prefix))
            keys = {key: key for key in types if key not in named.values()} | named
        variables = {
            name: np.asarray(reader.get_tensor(key))
            for name, key in sorted(keys.items())
            if types[key].is_numeric or types[key].is_bool
        }
    except (tf.errors.OpError, IndexError, RuntimeError, ValueError) as error:
        raise Unreadable(str(error).partition("\n")[0][:200]) from None
    return {GLOBAL_STEP: np.zeros((), np.int64)} | variables
