"""Kernels fit on the fabric, and their buffers fit in SRAM."""

from collections.abc import Sequence

import numpy as np

from wafer_model.errors import Fault
from wafer_model.program.instructions import Recv
from wafer_model.program.kernel import Kernel
from wafer_model.program.lifetimes import lifetimes, overwritable
from wafer_model.target import Target


def check_rectangles(kernels: Sequence[Kernel], target: Target) -> None:
    if len({kernel.name for kernel in kernels}) < len(kernels):
        raise Fault("two kernels have the same name")
    owner = np.full((target.height, target.width), -1, np.int32)
    unusable = target.unusable_mask()
    for index, kernel in enumerate(kernels):
        x, y, width, height = kernel.x, kernel.y, kernel.width, kernel.height
        if kernel.on_host:
            rows = range(y, y + height * kernel.pitch, kernel.pitch)
            one_edge = x in (-1, target.width) and width == 1
            both_edges = (x, width, kernel.gap) == (-1, 2, target.width + 1)
            beside = (one_edge or both_edges) and height <= target.io_channels
            if not (beside and all(row in target.channel_rows for row in rows)):
                raise Fault(f"host port {kernel.name!r} at ({x}, {y}) is not on I/O channels")
            continue
        if (
            min(x, y) < 0
            or x + width > target.width
            or y + height > target.height
            or (kernel.pitch, kernel.gap) != (1, 1)
        ):
            raise Fault(
                f"kernel {kernel.name!r}, {width}x{height} at ({x}, {y}), "
                f"leaves the {target.width}x{target.height} fabric"
            )
        if (damaged := unusable[y : y + height, x : x + width]).any():
            down, right = np.argwhere(damaged)[0]
            raise Fault(
                f"kernel {kernel.name!r} covers PE ({x + right}, {y + down}), "
                "which the target marks as unusable"
            )
        area = owner[y : y + height, x : x + width]
        if (other := area.max()) >= 0:
            down, right = np.argwhere(area == other)[0]
            raise Fault(
                f"kernels {kernels[other].name!r} and {kernel.name!r} "
                f"overlap at PE ({x + right}, {y + down})"
            )
        area[...] = index


def check_memory(kernel: Kernel, target: Target) -> None:
    if kernel.on_host:
        return
    place = f"kernel {kernel.name!r} at PE ({kernel.x}, {kernel.y})"
    if (needed := kernel.bytes_per_pe(target)) > target.sram_bytes:
        raise Fault(f"{place} needs {needed:,} bytes of SRAM, and a PE has {target.sram_bytes:,}")
    for start, length in kernel.overlays().items():
        load = kernel.program[start] if len(kernel.overlays()) > 1 else None
        is_code = isinstance(load, Recv) and load.code
        brought = (
            kernel.by_name[load.buffer].bytes_per_pe if isinstance(load, Recv) and is_code else 0
        )
        if load and brought < length * target.instruction_bytes:
            raise Fault(f"{kernel.place_of(start)}: must bring the code of {length} instructions")
    loads = set(kernel.overlays()) - {0}
    for start, end in kernel.repeats.items():
        if start + 1 not in loads and any(start < at < end for at in loads):
            raise Fault(
                f"{kernel.place_of(start)}: its code is replaced, so each turn must load it"
            )
    lives = lifetimes(kernel)
    buffers = [b for b in kernel.buffers if b.name in lives and b.bytes_per_pe]
    spans = [(b.address, b.address + b.bytes_per_pe, *lives[b.name]) for b in buffers]
    low, high, born, dead = np.array(spans, np.int64).reshape(-1, 4).T
    in_place = set(map(frozenset, overwritable(kernel, lives)))
    for index, buffer in enumerate(buffers):
        if buffer.address < kernel.code_bytes(target):
            raise Fault(f"{place}: buffer {buffer.name!r} overwrites the code")
        clash = (
            (low < high[index])
            & (low[index] < high)
            & (born <= dead[index])
            & (born[index] <= dead)
        )
        for other in map(buffers.__getitem__, np.flatnonzero(clash[:index]).tolist()):
            if other.address != buffer.address or {other.name, buffer.name} not in in_place:
                raise Fault(
                    f"{place}: buffers {other.name!r} and {buffer.name!r} share memory while in use"
                )
