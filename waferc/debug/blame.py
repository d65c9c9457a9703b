"""Names the op behind a wrong result or a crash.

A pass may rename, transpose and split values, so the two sides are matched by what they compute:
the op at fault is the first on the way to the wrong result whose value the trusted side never
makes, and which leads to nothing that it does make.
"""

import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dialects import nn
from passes.analysis.graph import Node
from passes.simplify.rewriter import Rewriter
from wafer_model import isa
from wafer_model.program.instructions import Compute
from waferc.debug.arithmetic import Arithmetic, Outcome, Tensor, Work

# Well below what bisect calls a change, for a fault may fade and grow again on its way out.
_TOLERANCE = 1e-5
# A prime length keeps in step with no dimension of a tensor.
_PROJECTIONS = np.random.default_rng(0).standard_normal((4, 4099))


class _Digest(NamedTuple):
    """Sums of |x|, its square and x, which ignore the elements' order, and some that do not."""

    size: int
    moments: np.ndarray
    ordered: np.ndarray

    def same_values(self, other: "_Digest") -> bool:
        scales = np.maximum(self.moments, other.moments)[[0, 1, 0]]
        return bool((np.abs(self.moments - other.moments) <= _TOLERANCE * scales).all())

    def same_order(self, other: "_Digest") -> bool:
        return np.abs(self.ordered - other.ordered).max() <= _TOLERANCE * self.moments[1] ** 0.5


def _digest(array: np.ndarray) -> _Digest:
    x = array.astype(np.float64).ravel()
    # Masks would drown all other elements.
    x = np.where(np.abs(x) < 1e30, x, np.where(x < 0, -1.5, 2.5))
    length = _PROJECTIONS.shape[1]
    folded = np.pad(x, (0, -x.size % length)).reshape(-1, length).sum(0)
    return _Digest(x.size, np.array([np.abs(x).sum(), x @ x, x.sum()]), _PROJECTIONS @ folded)


@dataclass(eq=False)
class _Record:
    work: Work
    operands: list["_Record"]
    spec: isa.TensorSpec
    digest: _Digest


class Trace(Arithmetic):
    def __init__(self, inner: Arithmetic) -> None:
        self.compute = inner.compute
        self.records: list[_Record] = []

    def note(self, work: Work, operands: Sequence[Tensor], result: np.ndarray) -> _Record:
        notes = [x.note for x in operands]
        self.records.append(_Record(work, notes, isa.spec_of_array(result), _digest(result)))
        return self.records[-1]


def _agreeing(trusted: list[_Record], judged: list[_Record]) -> set[_Record]:
    by_size: dict[int, list[_Record]] = defaultdict(list)
    for record in trusted:
        by_size[record.digest.size].append(record)

    def twins(digest: _Digest) -> list[_Record]:
        return [other for other in by_size[digest.size] if digest.same_values(other.digest)]

    def agrees(record: _Record) -> bool:
        found = twins(record.digest)
        alike = [other for other in found if other.spec.shape == record.spec.shape]
        # With no twin of its own shape, it is taken for a change of layout.
        return any(record.digest.same_order(x.digest) for x in alike) if alike else bool(found)

    agreeing = set(filter(agrees, judged))
    # Replicas make one value in shares, each after the other.
    for _, run in itertools.groupby(judged, lambda x: (x.work.name, x.work.layer, x.spec)):
        shares = list(run)
        moments = np.sum([x.digest.moments for x in shares], 0)
        size = sum(x.digest.size for x in shares)
        if len(shares) > 1 and twins(shares[0].digest._replace(size=size, moments=moments)):
            agreeing.update(shares)
    return agreeing


def wrong_op(
    trusted: Trace, judged: Trace, outcome: Outcome, pick: Callable[[Outcome], Tensor]
) -> Work:
    """`outcome` is that of the run that `judged` traced, and `pick` takes its wrong tensor."""
    records, wrong = judged.records, pick(outcome).note
    agreeing = _agreeing(trusted.records, records) - {wrong}
    # Masks and zeros can agree by luck, so only other floats speak for their operands.
    sound = {x for x in agreeing if x.spec.dtype in isa.FLOATS and x.digest.moments[0]}
    suspects = {wrong}
    for record in reversed(records):
        if record in sound:
            sound.update(record.operands)
        elif record in suspects and record not in agreeing:
            suspects.update(record.operands)
    found = (x for x in records if x in suspects and x not in sound and x not in agreeing)
    # A folded weight is new whether it is right or not, so its user answers for it.
    blamed = next((record for record in found if record.operands), wrong)
    if blamed.work.layer:
        return blamed.work
    users = (x for x in records if blamed in x.operands)
    layers = (x.work.layer for x in itertools.chain(users, blamed.operands))
    return blamed.work._replace(layer=next(filter(None, layers), ""))


def _works(value: object) -> Iterator[Work]:
    if isinstance(value, Node | Rewriter):
        value = value.op if isinstance(value, Node) else value.current
    if isinstance(value, nn.ComputeOp):
        yield Work(value.record.name, value.layer)
    elif isinstance(value, Compute):
        yield Work(value.operation.name, value.layer)


def op_at_hand(error: BaseException) -> Work | None:
    """The op that the innermost frame with any had in a variable when it raised."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if works := [work for value in frame.f_locals.values() for work in _works(value)]:
            return works[0]
    return None
