"""The vendor's global flags that mean something here. Setting any other is an error."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class _Performance:
    micro_batch_size: int | str | None = "auto"


@dataclass(frozen=True, slots=True)
class _Csx:
    performance: _Performance = field(default_factory=_Performance)


csx = _Csx()
