"""Lets Ctrl-C and SIGTERM stop a run only where its state is sound."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """While active, SIGTERM raises SystemExit, so that the run can save on its way out."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._depth = 0
        self._waiting: list[int] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            caught = [n for n in _SIGNALS if signal.getsignal(n) not in (None, signal.SIG_IGN)]
            self._handlers = {number: signal.signal(number, self._receive) for number in caught}
        try:
            yield
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A signal waits for the end of this block. A second Ctrl-C does not."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if self._waiting and not self._depth:
                number, self._waiting = self._waiting[0], []
                self._deliver(number, None)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._depth and not (number == signal.SIGINT and number in self._waiting):
            self._waiting.append(number)
        else:
            self._deliver(number, frame)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        if not callable(handler := self._handlers[number]):
            raise SystemExit(128 + number)
        handler(number, frame)
