"""The debugging flags that `waferc compile`, `waferc resume` and `waferc-opt` share."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import waferc
from passes.manager.stages import Instrument


@contextmanager
def instruments_for(flags: Mapping[str, Any]) -> Iterator[list[Instrument]]:
    """`flags` go by their names in Python. The times are printed even if the compile fails."""
    folder, diff = flags["dump_ir"], flags["diff"]
    before, after = flags["print_before"] or (), flags["print_after"] or ()
    if diff and not (folder or after):
        after = "all"
    # The verifier is outermost, so that IR which it refuses has been shown.
    instruments: list[Instrument] = [waferc.debug.VerifyEach()] if flags["verify_each"] else []
    instruments += [waferc.debug.DumpIR(folder, diff)] if folder else []
    instruments += [waferc.debug.PrintIR(before, after, diff)] if before or after else []
    timer = waferc.debug.TimePasses() if flags["time_passes"] else None
    try:
        yield [*instruments, timer] if timer else instruments
    finally:
        if timer and timer.seconds:
            print(timer, file=sys.stderr)
