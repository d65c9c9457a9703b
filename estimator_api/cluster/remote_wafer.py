"""Runs an estimator's steps on a system from `waferc serve`."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass

from estimator_api.capture.steps import Arrays, Compilable
from estimator_api.loop.messages import log
from wafer_model.errors import Error
from wafer_model.server.access import Address
from waferc.program import Program
from waferc.remote import RemoteJob, RemoteProgram, RemoteSystem


@dataclass
class _Lease:
    job: RemoteJob
    users: int = 0


# A hook may evaluate in the middle of training. As a job of its own it would wait for ever.
_leases: dict[tuple[Address, int], _Lease] = {}


class RemoteWafer:
    """Compiles here and only then queues, so that the wafer never waits for a first compile."""

    def __init__(
        self, system: RemoteSystem, compile: Callable[[Compilable, Arrays], Program]
    ) -> None:
        self._system, self._compile = system, compile
        self._lease: _Lease | None = None
        self._programs: list[RemoteProgram] = []

    def load(self, step: Compilable, state: Arrays) -> RemoteProgram:
        program = self._compile(step, state)
        self._programs.append(self._job().load(program))
        log.info("Loaded the %s step on %s", step.mode, self._system)
        return self._programs[-1]

    def open_inbox(self) -> tuple[Address, str]:
        return self._system.address, self._job().open_inbox()

    def close(self) -> None:
        if (lease := self._lease) is None:
            return
        self._lease = None
        lease.users -= 1
        if not lease.users:
            lease.job.close()
        for program in () if lease.job.closed else self._programs:
            with contextlib.suppress(Error):
                program.unload()

    def _job(self) -> RemoteJob:
        if self._lease is None:
            key = self._system.address, threading.get_ident()
            if key not in _leases or _leases[key].job.closed:
                _leases[key] = _Lease(self._system.job(log))
            self._lease = _leases[key]
            self._lease.users += 1
        return self._lease.job
