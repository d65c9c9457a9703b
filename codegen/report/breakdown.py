"""Where a step's cycles go. Each part is a mean over all usable PEs, so they add up to the step."""

from collections.abc import Sequence
from typing import NamedTuple

from codegen.estimate import Occupation
from codegen.report.arithmetic import Work

LABELS = {
    "multiply_adds": "the model's multiply-adds",
    "other_arithmetic": "its other arithmetic",
    "repeats": "padding, copies and repeats",
    "start_up": "start-up of instructions",
    "communication": "communication",
    "waiting": "imbalance and waiting",
    "idle": "idle PEs",
}


class Share(NamedTuple):
    """A kernel's `pes`, and the `cycles` of a step for which its phase has the wafer."""

    pes: int
    cycles: float
    occupation: Occupation
    work: Work


def transfers_kept(compute: float, transfers: float, step: float) -> float:
    """The share of a kernel's transfers' times that fits in a step beside its arithmetic.

    A transfer is timed by its longest lane. PEs that finish sooner go on, which hides the rest.
    """
    return max(step - compute, 0) / transfers if transfers and compute + transfers > step else 1


def within(occupation: Occupation, step: float) -> Occupation:
    compute, *transfers = vars(occupation).values()
    kept = transfers_kept(compute, sum(transfers), step)
    return Occupation(compute, *(cycles * kept for cycles in transfers))


def breakdown(shares: Sequence[Share], step: int, pes: int, multiplying: float) -> dict[str, float]:
    """`multiplying` is the time that one PE would take for the multiply-adds, at the peak."""
    own, tiled = sum(x.work.own for x in shares), sum(x.work.tiled for x in shares)
    computing = sum(x.pes * x.occupation.compute for x in shares)
    busy = sum(x.pes * x.occupation.total for x in shares)
    held = sum(x.pes * x.cycles for x in shares)
    # Each of these holds the one before.
    totals = (0, multiplying, own, tiled, computing, busy, held, pes * step)
    return {part: max(totals[n + 1] - totals[n], 0) / pes for n, part in enumerate(LABELS)}
