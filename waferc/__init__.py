"""waferc compiles a neural network for a wafer, and runs it on a model of that wafer."""

import importlib
from typing import TYPE_CHECKING, Any

from wafer_model.errors import Error, Fault

if TYPE_CHECKING:
    from dialects.diagnostics import ValidationError
    from wafer_model.artifact.folder import seal
    from wafer_model.target import Target
    from waferc import debug, onnx_backend
    from waferc.compiler.driver import Validation, assemble, compile, validate
    from waferc.llm.generation import Generation, Generator, generate
    from waferc.llm.planning import plan
    from waferc.program import Program, load
    from waferc.remote import connect
    from waferc.simulation import Simulation
    from waferc.tools.differences import diff
    from waferc.tools.report_files import save_report
    from waferc.tools.sweeps import sweep

__version__ = "0.1.0"
__all__ = [
    "Error", "Fault", "Generation", "Generator", "Program", "Simulation", "Target", "Validation",
    "ValidationError", "assemble", "compile", "connect", "debug", "diff", "generate", "load",
    "onnx_backend", "plan", "save_report", "seal", "sweep", "validate",
]  # fmt: skip

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "ValidationError": "dialects.diagnostics",
    "seal": "wafer_model.artifact.folder",
    "Target": "wafer_model.target",
    **dict.fromkeys(("Validation", "assemble", "compile", "validate"), "waferc.compiler.driver"),
    **dict.fromkeys(("Program", "load"), "waferc.program"),
    "Simulation": "waferc.simulation",
    **dict.fromkeys(("Generation", "Generator", "generate"), "waferc.llm.generation"),
    "plan": "waferc.llm.planning",
    "connect": "waferc.remote",
    "diff": "waferc.tools.differences",
    "save_report": "waferc.tools.report_files",
    "sweep": "waferc.tools.sweeps",
}


def __getattr__(name: str) -> Any:
    if name in ("debug", "onnx_backend"):
        return importlib.import_module(f"waferc.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'waferc' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
