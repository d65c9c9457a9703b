"""Stands in for the vendor's container, so that code written for it runs unedited.

`install()` changes only the calling process, and imports no framework.
"""

import os
import sys
from pathlib import Path

from estimator_api.compat.importing import Finder

# On PYTHONPATH, this folder has every Python call `install` as it starts.
STARTUP = Path(__file__).with_name("startup")
_FINDER = Finder()


def install() -> None:
    """Supplies `cerebras.*`, `tensorflow_estimator`, `tf.estimator` and Keras 2 as `tf.keras`."""
    if _FINDER not in sys.meta_path:
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
        sys.meta_path.insert(0, _FINDER)
        _FINDER.after_import("tensorflow", _extend_tensorflow)


def _extend_tensorflow() -> None:
    from estimator_api.compat.tensorflow import extend

    extend()
