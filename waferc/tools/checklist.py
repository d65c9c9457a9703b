"""What `waferc verify` has proved of an artifact, and the rules from which it is excused."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from wafer_model.loader.checks.delivery import picking_of
from wafer_model.loader.checks.rules import fixed_merges, unrelayed_swaps
from wafer_model.loader.phase import LoadedPhase
from wafer_model.program.instructions import Collective, FabricInstruction, Loop, Recv
from wafer_model.target import WSE3, Target


def _tables(phases: Sequence[LoadedPhase]) -> Iterator[tuple[int, int]]:
    """For each receive that needs an index table: the bytes that it needs, and those it has."""
    for loaded in phases:
        for k, kernel in enumerate(loaded.kernels):
            for index, step in enumerate(kernel.program):
                if isinstance(step, Recv):
                    source = loaded.phase.maps[k, index].source
                    if needed := picking_of(kernel, step, source).table_bytes:
                        yield needed, step.table_bytes


def checked(phases: Sequence[LoadedPhase], target: Target) -> list[str]:
    kernels = [kernel for loaded in phases for kernel in loaded.kernels if not kernel.on_host]
    steps = [step for kernel in kernels for step in kernel.program]
    loops, collectives = (sum(isinstance(x, kind) for x in steps) for kind in (Loop, Collective))
    overlapped = sum(isinstance(step, FabricInstruction) and bool(step.token) for step in steps)
    fullest = max((kernel.bytes_per_pe(target) for kernel in kernels), default=0)
    tables = sum(needed <= given for needed, given in _tables(phases))
    most: Counter[str] = Counter()
    for loaded in phases:
        most |= loaded.most_needs
    queues = ", ".join(
        f"{most[name]} of {getattr(target, name)} {name.replace('_', ' ')}"
        for name in ("input_queues", "output_queues", "microthreads", "filters")
    )
    merges = sum(int(np.count_nonzero(loaded.network.fan_in > 1)) for loaded in phases)
    relays = sum(len(loaded.relays.x) for loaded in phases)
    return [
        "Files: each matches its checksum.",
        f"Memory: the fullest PE uses {fullest:,} of {target.sram_bytes:,} bytes; "
        f"{tables:,} index table(s) have their room.",
        f"Tiles: each operation is covered exactly once, through {loops:,} loop(s) and "
        f"{collectives:,} collective(s).",
        f"Overlap: {overlapped:,} asynchronous transfer(s) touch no buffer that is in use.",
        f"Queues: a PE takes at most {queues}.",
        f"Routes: each joins the PEs that expect it, with {merges:,} merge(s) and {relays:,} "
        "relay(s).",
        "Order: no kernel can wait for ever.",
    ]


def excused(phases: Sequence[LoadedPhase], target: Target) -> list[str]:
    """Format 1 knew fewer rules. Its artifacts still run, though no wafer could load these."""
    found = []
    if lacking := [needed for needed, given in _tables(phases) if needed > given]:
        found.append(
            f"Index tables: format 1 set no memory aside for them, and {len(lacking):,} "
            f"receive(s) need one, of up to {max(lacking):,} bytes."
        )
    if target.preset is WSE3 and any(loaded.phase.untabled for loaded in phases):
        swaps, merges = (
            sum(len(find(loaded.network, WSE3)) for loaded in phases)
            for find in (unrelayed_swaps, fixed_merges)
        )
        if swaps or merges:
            found.append(
                f"Routers: this WSE-3 was routed by a WSE-2's rules, as all were in format 1. A "
                f"real one could not make {swaps:,} color swap(s) and {merges:,} merge(s)."
            )
    return found
