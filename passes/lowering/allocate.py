"""Gives each buffer an address. Buffers that are never in use together may share one."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from dialects.fabric import target_of
from dialects.pe import read_kernels, write_kernels
from passes.sizing.remedies import LARGER, LESS_INPUT, can_grow, remedy
from wafer_model.errors import Error
from wafer_model.program.kernel import Kernel, word_aligned
from wafer_model.program.lifetimes import lifetimes, overwritable
from wafer_model.target import Target

_MOST_ORDERS = 24


class OutOfMemory(Error):
    """A kernel's buffers do not fit in a PE."""


def _first_fit(sizes: np.ndarray, born: np.ndarray, dead: np.ndarray, base: int) -> np.ndarray:
    low, high = np.zeros((2, len(sizes)), np.int64)
    for index, size in enumerate(sizes.tolist()):
        alive = np.flatnonzero((born[:index] <= dead[index]) & (born[index] <= dead[:index]))
        alive = alive[np.argsort(low[alive])]
        starts = np.maximum.accumulate(np.append(base, high[alive]))
        low[index] = starts[np.append(low[alive] - starts[:-1] >= size, True).argmax()]
        high[index] = low[index] + size
    return low


def _packed(buffers: np.ndarray, base: int, end: int) -> np.ndarray:
    """The addresses of rows of (size, born, dead), taken in order. If gaps push some past `end`,
    those that are alive at the fullest moments go first, and then those that still do not fit."""
    sizes, born, dead = buffers.T
    found = [_first_fit(sizes, born, dead, base)]
    changes = np.zeros(dead.max(initial=0) + 2, np.int64)
    np.add.at(changes, np.append(born, dead + 1), np.append(sizes, -sizes))
    used = base + changes.cumsum()
    if used.max() <= end < (found[0] + sizes).max(initial=0):
        fullest = np.array([used[first : last + 1].max() for first, last in zip(born, dead)])
        rank = np.lexsort((born - dead, -fullest)).argsort().astype(float)
        for _ in range(_MOST_ORDERS):
            order = np.argsort(rank, kind="stable")
            found.append(_first_fit(sizes[order], born[order], dead[order], base)[order.argsort()])
            if not (over := found[-1] + sizes > end).any():
                break
            rank[over] /= 2
    return min(found, key=lambda low: (low + sizes).max(initial=0))


def with_addresses(kernel: Kernel, target: Target) -> Kernel:
    """First fit: what lasts the whole step, and then the largest. Elementwise ops work in place."""
    spans = lifetimes(kernel)
    always = (0, len(kernel.program))
    home = {name: name for name in spans}
    for old, new in overwritable(kernel, dict(spans)):
        if home[new] == new:
            home[new] = home[old]
            spans[home[old]] = (spans[home[old]][0], spans[new][1])
    buffers = [buffer for buffer in kernel.buffers if home.get(buffer.name) == buffer.name]
    buffers.sort(key=lambda buffer: (spans[buffer.name] != always, -buffer.bytes_per_pe))
    rows = np.array([(b.bytes_per_pe, *spans[b.name]) for b in buffers], np.int64).reshape(-1, 3)
    base = word_aligned(kernel.code_bytes(target), "uint8")
    low = _packed(rows, base, target.sram_bytes)
    address = {buffer.name: int(start) for buffer, start in zip(buffers, low)}
    placed = (
        dataclasses.replace(b, address=address[home[b.name]]) if b.name in home else b
        for b in kernel.buffers
        if kernel.storage(b.name) in home
    )
    return kernel.with_contents(placed, kernel.program)


def spare_bytes(kernel: Kernel, target: Target) -> int:
    return target.sram_bytes - with_addresses(kernel, target).bytes_per_pe(target)


def free_bytes(kernel: Kernel, target: Target) -> np.ndarray:
    """What is not in use during each instruction, though it may lie in several gaps."""
    changes = np.zeros(len(kernel.program) + 2, np.int64)
    for name, (first, last) in lifetimes(kernel).items():
        changes[[first, last + 1]] += np.array([1, -1]) * kernel.by_name[name].bytes_per_pe
    return target.sram_bytes - kernel.code_bytes(target) - changes.cumsum()


@dataclass(frozen=True)
class AllocatePass(ModulePass):
    name = "allocate"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        kernels, weights = read_kernels(op)
        kernels = [k if k.on_host else with_addresses(k, target) for k in kernels]
        for kernel in kernels:
            if not kernel.on_host and (needed := kernel.bytes_per_pe(target)) > target.sram_bytes:
                raise OutOfMemory(
                    f"kernel {kernel.name!r} needs {needed:,} bytes on each PE, and "
                    f"{target.sram_bytes:,} bytes are available. "
                    f"{remedy({LARGER: can_grow(target), LESS_INPUT: True})}."
                )
        write_kernels(op, kernels, weights)
