"""Each kernel's step as rows for the cycle loop: work, start a microthread, wait for one."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wafer_model import costs
from wafer_model.engines.cycle.loop import START, WAIT, WORK
from wafer_model.errors import Error
from wafer_model.loader.network import NONE
from wafer_model.loader.phase import LoadedPhase
from wafer_model.loader.streams import send_of
from wafer_model.program.collectives import ABSENT, Move, on_grid, pieces, stages
from wafer_model.program.instructions import (
    AllGather,
    AllReduce,
    Collective,
    Compute,
    End,
    Exchange,
    LineGather,
    Next,
    Recv,
    ReduceScatter,
    Repeat,
    Wait,
)
from wafer_model.program.kernel import Kernel
from wafer_model.program.layout import Axis

# From `sender` on, a row's fields say where their values for the PEs begin in the pool. A count
# includes the end marker, and is 0 for no part. A filter keeps the words from `keep_from` to
# `keep_to`. With `ahead` of 0 or more, sending may lead the next microthread's hearing by so much.
_FIELDS = (
    *("kind", "cycles", "thread", "lead"),
    *("sender", "to_send", "receiver", "to_hear", "keep_from", "keep_to", "ahead"),
)
_ROW = np.dtype([(name, np.int32) for name in _FIELDS], align=True)
_EVERYTHING = 2**31 - 1
_MOST_VALUES, _MOST_INSTRUCTIONS = 2**30, 2**22


class Label(NamedTuple):
    """What a row belongs to."""

    instruction: int
    name: str


class Microcode(NamedTuple):
    """Cores are PEs and the host's ends of I/O channels. A kernel's rows are consecutive."""

    rows: np.ndarray
    pool: np.ndarray
    first_row: np.ndarray
    kernel_of: np.ndarray
    member: np.ndarray
    # A sender's wavelets carry first_id + (words sent so far) % id_count.
    first_id: np.ndarray
    id_count: np.ndarray
    # The network's sender, and its receiver, behind each of the ends that rows name.
    senders: np.ndarray
    receivers: np.ndarray


# Second legs of several prefetch depths take turns on one color in another order than their steps'.
# So each depth has ends of its own, found by (kernel, depth, color, whether it sends).
Aliases = dict[tuple[int, int, int, bool], int]


class _Transfer(NamedTuple):
    """One microthread's part. Each field broadcasts over the kernel's PEs."""

    send_colors: object = ABSENT
    sent: object = 0
    recv_colors: object = ABSENT
    heard: object = 0
    keep_from: object = 0
    keep_to: object = _EVERYTHING
    ahead: object = NONE


def first_cores(kernels: Sequence[Kernel]) -> np.ndarray:
    return np.cumsum([0] + [kernel.width * kernel.height for kernel in kernels])


def _along(move: Move, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
    return on_grid(move.send_colors[None], axis), on_grid(move.recv_colors[None], axis)


def _line_transfers(
    kernel: Kernel, step: Collective | LineGather, own: np.ndarray
) -> list[list[_Transfer]]:
    """The stages of a collective in which each PE's piece has `own` words."""
    total = own.sum(2, keepdims=True) + 0 * own
    words, found = lambda array: on_grid(array, step.axis), []
    for number, stage in enumerate(stages(step, kernel.grid.length(step.axis))):
        if isinstance(step, Exchange) and step.algorithm == "ring":
            reduces = not isinstance(step, AllGather) and number == 0
            first, unsent = np.roll(own, -reduces, 2), np.roll(own, 1 - reduces, 2)
            sizes = [(total - unsent, 0, 0, _EVERYTHING, first), (0, total - first)]
        elif isinstance(step, AllGather | LineGather):
            sizes = [(own, 0), (0, total)]
        elif isinstance(step, ReduceScatter):
            sizes = [(total, total), (0, total, own.cumsum(2) - own, own.cumsum(2))]
        else:
            sizes = [(total, total)] * (1 + isinstance(step, AllReduce))
        found.append([])
        for move, counts in zip(stage, sizes):
            sends, hears = _along(move, step.axis)
            sent, heard, *rest = (words(x) if np.ndim(x) else x for x in counts)
            found[-1].append(_Transfer(sends, sent, hears, heard, *rest))
    return found


class _Assembler:
    def __init__(self, loaded: LoadedPhase) -> None:
        self.loaded = loaded
        self.rows: list[tuple[int, ...]] = []
        self.labels: list[Label] = []
        self.words = np.zeros(len(loaded.network.senders), np.int64)
        self.behind = [
            np.arange(len(ends)) for ends in (loaded.network.receivers, loaded.network.senders)
        ]
        self.aliases: Aliases = {}
        self.pool: dict[bytes, int] = {}
        self.pooled = 0
        self._ends: dict[tuple[int, bool, bytes], np.ndarray] = {}

    def _add(self, kind: int, cycles: int = 0, thread: int = 0, *pointers: int) -> None:
        row = (kind, cycles, thread, self.lead, *pointers)
        self.rows.append(row + (0,) * (len(_FIELDS) - len(row)))
        self.labels.append(self.label)

    def _pointer(self, values: object) -> int:
        data = np.broadcast_to(values, self.kernel.grid).astype(np.int32).tobytes()  # pyright: ignore
        if data not in self.pool:
            self.pool[data], self.pooled = self.pooled, self.pooled + len(data) // 4
            if self.pooled > _MOST_VALUES:
                raise Error("a step has too many transfers to simulate. Use the fast engine.")
        return self.pool[data]

    def _side(self, colors: object, words: object, sends: bool) -> tuple[np.ndarray, np.ndarray]:
        kernel, network = self.kernel, self.loaded.network
        each = np.broadcast_to(colors, kernel.grid).astype(np.int8)  # pyright: ignore
        if (key := (self.k, sends, each.tobytes())) not in self._ends:
            table = network.senders if sends else network.receivers
            ends = table.find(
                *kernel.coordinates(np.arange(each.size)), np.maximum(each.ravel(), 0)
            )
            self._ends[key] = np.where(each == ABSENT, 0, ends.reshape(kernel.grid))
        ends = self._ends[key]
        if self.lead and self.label.name == AllGather.mnemonic and each.min() != ABSENT:
            ends = self._alias((self.k, self.lead, int(each.min()), sends), ends)
        return ends, np.where(each == ABSENT, 0, np.add(words, 1))  # pyright: ignore

    def _alias(self, key: tuple[int, int, int, bool], ends: np.ndarray) -> np.ndarray:
        if key not in self.aliases:
            self.aliases[key] = len(self.behind[sends := key[-1]])
            self.behind[sends] = np.append(self.behind[sends], ends)
            self.words = np.pad(self.words, (0, ends.size * sends))
        return self.aliases[key] + np.arange(ends.size).reshape(ends.shape)

    def _start(self, stage: list[_Transfer], token: str) -> None:
        threads = self.threads[token] if token else range(_BLOCKING)
        for thread, transfer in zip(threads, stage):
            ends, counts = self._side(transfer.send_colors, transfer.sent, True)
            self.words[ends[counts > 0]] += counts[counts > 0] - 1
            heard = self._side(transfer.recv_colors, transfer.heard, False)
            self._add(START, 0, thread, *map(self._pointer, (ends, counts, *heard, *transfer[4:])))
        for thread in () if token else threads[: len(stage)]:
            self._add(WAIT, 0, thread)

    def _collective(self, step: Collective, chunk: int | None) -> None:
        own = pieces(self.kernel, step, chunk)
        cost = costs.collective_cost(self.loaded.target, self.kernel, step)
        self._add(WORK, int(cost.setup(self.loaded.rebinds[self.k])))
        for stage in _line_transfers(self.kernel, step, own):
            self._start(stage, step.token)

    def _flow(self, index: int) -> None:
        loaded, key, step = self.loaded, (self.k, index), self.kernel.program[index]
        transfer, stage = loaded.transfer_at[key], []
        if send := send_of(step):
            words = loaded.sent_words(transfer)
            stage.append(_Transfer(np.where(words == ABSENT, ABSENT, send.color), words))
        if isinstance(step, Recv):
            stage.append(_Transfer(recv_colors=step.color, heard=loaded.heard_words(transfer)))
        self._add(WORK, loaded.setup_cycles(transfer, key))
        self._start(stage, getattr(step, "token", ""))
        if isinstance(step, Recv):
            if second := step.spread:
                self.label = Label(index, AllGather.mnemonic)
                self._add(WORK, costs.setup_cycles(loaded.target, 2, True, loaded.rebinds[self.k]))
                given = loaded.shares[key].given
                own = (given if second.axis == "x" else given.T)[:, None]
                self._start(_line_transfers(self.kernel, second, own)[0], "")
            self._add(WORK, costs.picking_cycles(loaded.target, loaded.runs[key]))

    def add_kernel(self, k: int) -> None:
        loaded, target = self.loaded, self.loaded.target
        self.k, self.kernel, self.lead, self.label = k, loaded.kernels[k], 0, Label(0, "")
        tokens = (getattr(step, "token", "") for step in self.kernel.program)
        self.threads = _thread_pairs([token for token in tokens if token])
        self._add(WORK)
        cycles: dict[int, int] = {}
        for index, chunk in loaded.trace(k):
            step = self.kernel.program[index]
            name = step.operation.name if isinstance(step, Compute) else step.mnemonic
            self.lead, self.label = getattr(step, "lead", 0), Label(index, name)
            if isinstance(step, Compute):
                cycles[index] = cycles.get(index) or loaded.compute_cycles(k, step)
                self._add(WORK, cycles[index])
            elif isinstance(step, Repeat):
                continue
            elif isinstance(step, End | Next):
                self._add(WORK, costs.turn_cycles(target))
            elif isinstance(step, Wait):
                # This takes no time. It marks for the timeline where the work before it ends.
                self._add(WORK)
                for thread in self.threads[step.token]:
                    self._add(WAIT, 0, thread)
                self._add(WORK, target.issue_cycles)
            elif isinstance(step, Collective):
                self._collective(step, chunk)
            else:
                self._flow(index)


# A blocking instruction has microthreads 0 and 1, and each token another pair.
_BLOCKING = 2


def _thread_pairs(tokens: list[str]) -> dict[str, list[int]]:
    numbered = enumerate(dict.fromkeys(tokens), 1)
    return {token: [_BLOCKING * number, _BLOCKING * number + 1] for number, token in numbered}


def assemble(loaded: LoadedPhase) -> tuple[Microcode, list[Label], Aliases]:
    assembler, first_row = _Assembler(loaded), [0]
    traces = itertools.chain.from_iterable(kernel.trace() for kernel in loaded.kernels)
    if next(itertools.islice(traces, _MOST_INSTRUCTIONS, None), None):
        raise Error("a step's loops have too many turns to simulate. Use the fast engine.")
    for k in range(len(loaded.kernels)):
        assembler.add_kernel(k)
        first_row.append(len(assembler.rows))
    # Two steps' worth of ids, so that a word of the wrong step cannot pass for the right one.
    id_count = np.maximum(2 * assembler.words, 1)
    if id_count.sum() >= _MOST_VALUES:
        raise Error(
            "a step moves over half a billion words, too many to simulate. Use the fast engine."
        )
    starts = first_cores(loaded.kernels)
    kernel_of = np.repeat(np.arange(len(loaded.kernels)), np.diff(starts))
    columns = (
        np.frombuffer(b"".join(assembler.pool), np.int32),
        first_row,
        kernel_of,
        np.arange(starts[-1]) - starts[kernel_of],
        np.cumsum(id_count) - id_count,
        id_count,
        *assembler.behind[::-1],
    )
    return (
        Microcode(
            np.array(assembler.rows, _ROW), *(np.array(column, np.int32) for column in columns)
        ),
        assembler.labels,
        assembler.aliases,
    )
