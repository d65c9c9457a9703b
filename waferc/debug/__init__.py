"""Shows what each pass did, and which one broke a model. See docs/internals/debugging.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from passes.manager.stages import Instrument, Stage
    from waferc.debug.bisection import Bisection, Finding, bisect
    from waferc.debug.dumps import DumpIR, PrintIR
    from waferc.debug.nan_trap import NanError
    from waferc.debug.reduction import Reduction, reduce
    from waferc.debug.resuming import SaveModel, advance, resume, stop_after
    from waferc.debug.timing import TimePasses
    from waferc.debug.verification import IllegalIR, VerifyEach

__all__ = [
    "Bisection", "DumpIR", "Finding", "IllegalIR", "Instrument", "NanError", "PrintIR", "Reduction",
    "SaveModel", "Stage", "TimePasses", "VerifyEach", "advance", "bisect", "reduce", "resume",
    "stop_after",
]  # fmt: skip

# Imported on first use, so that a compile pays for none of them.
_HOMES = {
    **dict.fromkeys(("Instrument", "Stage"), "passes.manager.stages"),
    **dict.fromkeys(("Bisection", "Finding", "bisect"), "waferc.debug.bisection"),
    **dict.fromkeys(("DumpIR", "PrintIR"), "waferc.debug.dumps"),
    **dict.fromkeys(("IllegalIR", "VerifyEach"), "waferc.debug.verification"),
    "NanError": "waferc.debug.nan_trap",
    **dict.fromkeys(("Reduction", "reduce"), "waferc.debug.reduction"),
    **dict.fromkeys(("SaveModel", "advance", "resume", "stop_after"), "waferc.debug.resuming"),
    "TimePasses": "waferc.debug.timing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'waferc.debug' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
