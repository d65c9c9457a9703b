"""Where a compile's time goes."""

import time
from collections.abc import Callable

from passes.manager.stages import Instrument, Stage, T


class TimePasses(Instrument):
    """`seconds` has the wall time of each run of each stage, failed attempts included.

    List it last, so that it does not time the other instruments.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = {}

    def around(self, stage: Stage, proceed: Callable[[], T]) -> T:
        start = time.perf_counter()
        try:
            return proceed()
        finally:
            self.seconds.setdefault(stage.name, []).append(time.perf_counter() - start)

    def __str__(self) -> str:
        every = [seconds for runs in self.seconds.values() for seconds in runs]
        rows, total = [*self.seconds.items(), ("total", every)], sum(every) or 1.0
        width = max(len(name) for name, _ in rows)
        lines = [
            f"{name:{width}}  {len(runs):4}  {sum(runs):8.3f}  {sum(runs) / total:6.1%}"
            for name, runs in rows
        ]
        return "\n".join([f"{'stage':{width}}  runs   seconds   share", *lines])
