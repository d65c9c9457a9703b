"""Carries words between PEs, which are numbered row by row in their kernel."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque

import numpy as np

from wafer_model.errors import Fault
from wafer_model.loader.network import Ends
from wafer_model.loader.phase import LoadedPhase

NO_WORDS = np.zeros(0, np.uint32)


def _numbered(ends: Ends) -> dict[tuple[int, int, int], int]:
    places = zip(ends.x.tolist(), ends.y.tolist(), ends.color.tolist())
    return {place: end for end, place in enumerate(places)}


class Transport(ABC):
    def __init__(self, loaded: LoadedPhase) -> None:
        self._kernels, network = loaded.kernels, loaded.network
        self._senders, self._receivers = _numbered(network.senders), _numbered(network.receivers)

    def _end(self, k: int, pe: int, color: int, lead: int, sends: bool) -> int:
        kernel, ends = self._kernels[k], self._senders if sends else self._receivers
        return ends[
            kernel.x + pe % kernel.width * kernel.gap,
            kernel.y + pe // kernel.width * kernel.pitch,
            color,
        ]

    def put(self, k: int, pe: int, color: int, words: np.ndarray, lead: int = 0) -> None:
        """`lead` is the prefetch depth of the receive whose second leg this is."""
        self._put(self._end(k, pe, color, lead, True), words)

    def take(
        self, k: int, pe: int, color: int, count: int, kept: range | None = None, lead: int = 0
    ) -> np.ndarray:
        """The next `count` words, or those of them that a filter has `kept`."""
        kept = range(count) if kept is None else kept
        words = self._take(self._end(k, pe, color, lead, False), count, kept)
        if len(words) != len(kept):
            name = self._kernels[k].name
            raise Fault(f"kernel {name!r}: {len(words)} words came on color {color}, not {count}")
        return words

    @abstractmethod
    def _put(self, end: int, words: np.ndarray) -> None: ...

    @abstractmethod
    def _take(self, end: int, count: int, kept: range) -> np.ndarray: ...


class RoutedTransport(Transport):
    """Delivers along the traced lanes, without time."""

    def __init__(self, loaded: LoadedPhase) -> None:
        super().__init__(loaded)
        network = loaded.network
        self._lane_of = network.lane[network.senders.node].tolist()
        self._turns: dict[int, list[int]] = defaultdict(list)
        self._listeners: dict[int, list[int]] = defaultdict(list)
        for end in np.argsort(network.first[len(network) : -1], kind="stable").tolist():
            self._turns[self._lane_of[end]].append(end)
        for end, lane in enumerate(network.lane[network.receivers.node].tolist()):
            self._listeners[lane].append(end)
        self._sent: dict[int, deque[np.ndarray]] = defaultdict(deque)
        self._arrived: dict[int, deque[np.ndarray]] = defaultdict(deque)
        self._ready: Counter[int] = Counter()

    def _put(self, end: int, words: np.ndarray) -> None:
        lane = self._lane_of[end]
        self._ready[lane] += not self._sent[end]
        self._sent[end].append(words)
        if self._ready[lane] == len(turns := self._turns[lane]):
            stream = np.concatenate([self._sent[sender].popleft() for sender in turns])
            self._ready[lane] = sum(bool(self._sent[sender]) for sender in turns)
            for listener in self._listeners[lane]:
                self._arrived[listener].append(stream)

    def _take(self, end: int, count: int, kept: range) -> np.ndarray:
        words = self._arrived[end].popleft() if self._arrived[end] else NO_WORDS
        return words[kept.start : kept.stop] if len(words) == count else words
