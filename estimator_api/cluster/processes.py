"""Starts processes that cannot outlive the launcher, and says how one ended."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from wafer_model.errors import Error

PASSED_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2),
)
NOT_STOPPING = (signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG = 1


class CannotRun(Error):
    def __init__(self, program: str, error: OSError) -> None:
        missing = isinstance(error, FileNotFoundError)
        # As a shell would exit.
        self.status = 127 if missing else 126
        cause = "there is no such command" if missing else error.strerror
        super().__init__(f"{program}: {cause}. Check its name, its rights and PATH.")


def _pin(cpus: Collection[int] | None) -> None:
    if cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)


def become(
    command: Sequence[str], environment: Mapping[str, str], cpus: Collection[int] | None = None
) -> NoReturn:
    """Replaces the launcher, so the terminal, signals and the exit code are the command's own."""
    _pin(cpus)
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        raise CannotRun(command[0], error) from None


def start(
    command: Sequence[str],
    environment: Mapping[str, str],
    if_orphaned: signal.Signals,
    cpus: Collection[int] | None = None,
    **streams: Any,
) -> subprocess.Popen[Any]:
    """In a session of its own: a terminal's signal reaches it once, through the launcher."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None

    def prepare() -> None:
        _pin(cpus)
        if libc:
            libc.prctl(_PR_SET_PDEATHSIG, int(if_orphaned))

    try:
        return subprocess.Popen(
            command, env=environment, start_new_session=True, preexec_fn=prepare, **streams
        )
    except OSError as error:
        raise CannotRun(command[0], error) from None


@contextlib.contextmanager
def catching_signals(handle: Callable[[int], None]) -> Iterator[None]:
    # One that is ignored, as under nohup, stays so.
    heard = [number for number in PASSED_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda got, _: handle(got)) for number in heard}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def exit_status(returncode: int) -> int:
    return 128 - returncode if returncode < 0 else returncode


def how_it_ended(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with code {returncode}"
    return f"was ended by signal {-returncode} ({signal.strsignal(-returncode)})"


def tell(launcher: str, text: str) -> None:
    # A terminal that has hung up must not keep the launcher from ending its tasks.
    with contextlib.suppress(OSError):
        print(f"{launcher}: {text}", file=sys.stderr, flush=True)
