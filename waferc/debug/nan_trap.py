"""Finds the instruction that spoils a step with a NaN, an overflow or an index out of range.

Sound models make both on the way: masks and the identities of max are infinite, and a select may
discard a NaN. So each is followed, and only one that reaches an output or a state is an alarm.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wafer_model import isa
from wafer_model.errors import Error
from wafer_model.isa.halves import decode
from wafer_model.isa.operation import widened
from waferc.debug.arithmetic import Arithmetic, Arrays, Executable, Tensor, Work, fed
from waferc.debug.stray_indices import Moved, moved, strays


class NanError(Error):
    """`layer` is the source layer at fault; it is empty if an input or a state is."""

    def __init__(self, message: str, layer: str) -> None:
        super().__init__(message)
        self.layer = layer


class _Origin(NamedTuple):
    work: Work
    what: str
    # The overflow that led to a NaN.
    earlier: "_Origin | None" = None


class _Taint(NamedTuple):
    """`decided` marks a finite tensor that a comparison, a sort or a cast made from a NaN."""

    nan: _Origin | None = None
    overflow: _Origin | None = None
    decided: _Origin | None = None
    clamp: Moved | None = None


def _floats(array: np.ndarray, half: isa.Half | None) -> np.ndarray | None:
    if array.dtype.name in isa.FLOATS:
        return widened(array)
    return decode(array, half) if half and array.dtype == np.uint16 else None


def _first(work: Work, found: np.ndarray, what: str) -> str:
    index = [int(n) for n in np.unravel_index(found.argmax(), found.shape)]
    verb = "makes" if work.operation else "holds"
    return f"{verb} {what} in {int(found.sum()):,} of {found.size:,} elements, first at {index}"


def _chosen(work: Work, operands: Sequence[Tensor], found: np.ndarray | None) -> Sequence[Tensor]:
    """The operands that the elements `found` (None is all) can have come from."""
    if work.operation != isa.Map("select"):
        return operands
    condition = operands[0].array
    used = [(side if found is None else side & found).any() for side in (condition, ~condition)]
    return [operands[0], *(x for x, chosen in zip(operands[1:], used) if chosen)]


class _Watch(Arithmetic):
    def __init__(self) -> None:
        # The first lookup with an index out of range.
        self.stray: _Origin | None = None

    def apply(self, work: Work, operands: Sequence[Tensor]) -> Tensor:
        """What a stray index reads becomes NaN, so that a select can still discard it."""
        operation, arrays = work.operation, [x.array for x in operands]
        result, note = super().apply(work, operands)
        assert operation is not None
        if not isinstance(operation, isa.Gather | isa.Scatter):
            clamp = moved(operation, arrays, [x.note.clamp for x in operands], result)
            return Tensor(result, note._replace(clamp=clamp))
        if not (found := strays(operation, arrays, operands[1].note.clamp)):
            return Tensor(result, note)
        origin = _Origin(work, found[1])
        self.stray = self.stray or origin
        if isinstance(operation, isa.Scatter) or result.dtype.name not in isa.FLOATS:
            return Tensor(result, note._replace(decided=origin))
        result = result.copy()
        result[found[0]] = np.nan
        return Tensor(result, note._replace(nan=origin))

    def note(self, work: Work, operands: Sequence[Tensor], result: np.ndarray) -> _Taint:
        def inherited(part: str, found: np.ndarray | None = None) -> _Origin | None:
            origins = (getattr(x.note, part) for x in _chosen(work, operands, found))
            return next(filter(None, origins), None)

        operation, decided = work.operation, inherited("decided")
        half = getattr(operation, "half", None)
        if (values := _floats(result, half)) is None:
            if isinstance(operation, isa.View | isa.Bitcast) or work.name == "copy":
                return operands[0].note
            # `x != x` is how a model asks whether x is a NaN.
            asks = work.name == "is_finite" or (len(operands) == 2 and operands[0] is operands[1])
            return _Taint(decided=decided or (None if asks else inherited("nan")))
        if np.isfinite(values).all():
            return _Taint(decided=decided)
        nans, infinities, nan, overflow = np.isnan(values), np.isinf(values), None, None
        given = [x for x in (_floats(x.array, half) for x in operands) if x is not None]
        if nans.any() and not (nan := inherited("nan", nans)):
            what = _first(work, nans, "NaN")
            if any(np.isnan(x).any() for x in given):
                what = "reads a NaN from its 16-bit weights"
            elif any(np.isinf(x).any() for x in given):
                what += ", from an infinite operand"
            nan = _Origin(work, what, inherited("overflow"))
        if infinities.any() and not (overflow := inherited("overflow", infinities)):
            # Constants and padding are infinite on purpose, and so is what follows from them.
            computes = operation and not isinstance(operation, isa.View | isa.Bitcast)
            if computes and all(np.isfinite(x).all() for x in given):
                overflow = _Origin(work, _first(work, infinities, "an infinity"))
        return _Taint(nan, overflow, decided)


def _is_stray(origin: _Origin) -> bool:
    return "out of range" in origin.what


def _alarm(origin: _Origin, reached: str) -> NanError:
    cause = f"{origin.work} {origin.what}, and that reaches {reached}."
    if earlier := origin.earlier:
        cause += f"\nBefore it, {earlier.work} {earlier.what}."
    root = (earlier or origin).work
    if _is_stray(earlier or origin):
        remedy = "Keep indices and labels below the table's size, or mask what they give."
    elif root.name == "constant":
        remedy = "Frameworks put one in for an index or a label out of range, so check those."
    elif isinstance(root.operation, isa.Narrow):
        remedy = "Scale the values down, or compile with --half bfloat16."
    else:
        remedy = "Check the range of its operands." if root.operation else "Replace those values."
    return NanError(f"{cause} {remedy}", origin.work.layer)


def trap_nans(step: Executable, feeds: Arrays, state: Arrays) -> None:
    """Tries the step, which changes nothing, and raises NanError if it would be spoiled."""
    watch = _Watch()
    outcome = step(watch, fed(watch, feeds), state)
    results = [(f"output {name!r}", x) for name, x in outcome.outputs.items()]
    results += [(f"state {name!r}", x) for name, copies in outcome.state.items() for x in copies]
    for part in ("nan", "decided", "overflow"):
        for name, tensor in results:
            if origin := getattr(tensor.note, part):
                decided = part == "decided" and not _is_stray(origin)
                way = " through a comparison, sort or cast" if decided else ""
                if origin.work.name == "constant":  # As jnp.take fills in for a stray index.
                    origin = origin._replace(earlier=watch.stray)
                raise _alarm(origin, name + way)
