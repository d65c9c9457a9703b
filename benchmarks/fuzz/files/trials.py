"""Damages copies of one sound file, and judges how each use of it ends."""

import contextlib
import io
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path

import waferc
from benchmarks.fuzz.cases import Dice
from benchmarks.fuzz.files.kinds import Kind

_MOST_CHARACTERS, _MOST_CPU_SECONDS = 2000, 30


class Endless(BaseException):
    """No `except Exception` can take it for a sign of damage."""


@contextlib.contextmanager
def _limited_time() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise Endless

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS)
    try:
        yield
    except Endless as error:
        failure = AssertionError(f"it took over {_MOST_CPU_SECONDS} CPU-seconds")
        raise failure.with_traceback(error.__traceback__) from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


class Sample:
    def __init__(self, kind: Kind, folder: Path) -> None:
        self._kind, self._sound, self._copy = kind, folder / "sound", folder / "damaged"
        self._sound.mkdir(parents=True)
        kind.make(self._sound / kind.name)

    def refusal(self, seed: int | None) -> str | None:
        """The error after this seed's damage, or None if the file still works. Raises any other."""
        shutil.rmtree(self._copy, ignore_errors=True)
        path = shutil.copytree(self._sound, self._copy) / self._kind.name
        try:
            with (
                contextlib.redirect_stderr(printed := io.StringIO()),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                if seed is not None:
                    self._kind.damage(Dice(seed), path)
                with _limited_time():
                    self._kind.use(path)
        except (waferc.Error, SystemExit) as error:
            message = str(error) if isinstance(error, waferc.Error) else printed.getvalue()
            assert 0 < len(message) <= _MOST_CHARACTERS, f"a long message: {message[:200]}"
            return message
        assert seed is None or not self._kind.checksummed, "the damage went unnoticed"
        return None
