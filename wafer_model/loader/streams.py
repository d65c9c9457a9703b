"""The words that each PE sends and hears in a flow, read from its program and index maps."""

import functools
from typing import NamedTuple

import numpy as np

from wafer_model import isa
from wafer_model.program.collectives import ABSENT
from wafer_model.program.index_maps import IndexMap
from wafer_model.program.instructions import Instruction, Recv, Send
from wafer_model.program.kernel import Kernel
from wafer_model.program.layout import AXES, Grid, Layout, axes_of, owned_sizes
from wafer_model.program.wire import word_count


def send_of(step: Instruction) -> Send | None:
    """The send that an instruction is, or runs meanwhile."""
    return step.own if isinstance(step, Recv) else step if isinstance(step, Send) else None


@functools.lru_cache(maxsize=64)
def _sent(
    spec: isa.TensorSpec, layout: Layout, grid: Grid, everyone: bool, sparse: bool
) -> np.ndarray:
    # If no weight is known to be zero, a sparse message is a dense one with a header.
    words = (word_count(owned_sizes(spec.shape, layout, grid), spec.dtype) + sparse).astype(
        np.int32
    )
    for axis in AXES:
        if not everyone and axis not in axes_of(layout):
            (words[:, 1:] if axis == "x" else words[1:])[...] = ABSENT
    words.flags.writeable = False
    return words


def sent_words(kernel: Kernel, send: Send) -> np.ndarray:
    """For each PE, the words before its end marker, or ABSENT."""
    buffer = kernel.by_name[send.buffer]
    return _sent(buffer.spec, buffer.layout, kernel.grid, send.everyone, send.sparse)


class Shares(NamedTuple):
    """The words that each PE gives to a receive's second leg, and those that it hears."""

    given: np.ndarray
    heard: np.ndarray


def shares_of(kernel: Kernel, recv: Recv, found: IndexMap) -> Shares:
    assert recv.spread is not None
    buffer, axis = kernel.by_name[recv.buffer], recv.spread.axis
    given = word_count(found.shares(buffer, recv.views, axis), buffer.dtype).astype(np.int32)
    return Shares(given, given.sum(int(axis == "x"), keepdims=True))
