"""What the launchers' --compat has every Python run as it starts."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

# A job may also start a Python that lacks waferc, such as the system's own.
if importlib.util.find_spec("estimator_api"):
    importlib.import_module("estimator_api.compat").install()

# Python runs only the first module of this name, and the site may have one of its own.
_others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
if (_spec := importlib.machinery.PathFinder.find_spec("sitecustomize", _others)) and _spec.loader:
    _spec.loader.exec_module(importlib.util.module_from_spec(_spec))
