"""Times an input_fn, and says how many workers would keep the wafer fed."""

import itertools
import math
import time
from dataclasses import dataclass

from estimator_api.loop.input_function import InputFunction
from estimator_api.loop.inputs import NO_BATCHES, InputError

MOST_BATCHES, MOST_SECONDS = 1000, 3.0


@dataclass(frozen=True)
class InputAnalysis:
    """`input_rate` is measured on this host, and `wafer_rate` is the compile's estimate."""

    input_rate: float
    wafer_rate: float
    batches: int
    start_seconds: float
    takes_context: bool

    @property
    def workers(self) -> int:
        return max(math.ceil(self.wafer_rate / self.input_rate), 1)

    def __str__(self) -> str:
        lines = [
            f"input_fn, measured on this host: {self.input_rate:,.0f} samples/s "
            f"({self.batches:,} batches; the first took {self.start_seconds:.2f} s)",
            f"The wafer, estimated:            {self.wafer_rate:,.0f} samples/s",
            f"Workers needed: {self.workers:,}, so {self.workers + 1:,} tasks with the chief.",
        ]
        if self.workers > 1 and not self.takes_context:
            lines.append(
                "They help only if input_fn takes input_context and reads just its shard. As it "
                "is, each of them would read everything."
            )
        return "\n".join(lines)


def analyze(function: InputFunction, seed: int, wafer_rate: float) -> InputAnalysis:
    """The first batch pays for opening the data, so it is timed apart unless it is the only one."""
    opened = time.perf_counter()
    batches = function.source().read(seed)
    if (first := next(batches, None)) is None:
        raise InputError(NO_BATCHES)
    started, sizes = time.perf_counter(), []
    ended = started
    for batch in itertools.islice(batches, MOST_BATCHES):
        sizes.append(batch.size)
        if (ended := time.perf_counter()) - started > MOST_SECONDS:
            break
    rate = sum(sizes) / (ended - started) if sizes else first.size / (started - opened)
    return InputAnalysis(rate, wafer_rate, len(sizes) + 1, started - opened, function.takes_context)
