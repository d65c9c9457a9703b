"""The client of `waferc serve`: learn a system's fabric, queue for it, and run programs there."""

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from wafer_model.errors import Error
from wafer_model.runtime.feeds import checked_feeds
from wafer_model.server.access import Address, Credentials, parse_address
from wafer_model.server.admission import FILE_NAMES, check_fabric
from wafer_model.server.connection import Connection
from wafer_model.target import Target, resolve_target
from waferc.program import Program

_log = logging.getLogger("waferc")


class RemoteSystem:
    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address, self._credentials = address, credentials
        with self.open_connection() as connection:
            fabric = connection.ask("describe").need("target", dict)
        try:
            self.target = Target(**fabric)
        except ValueError:
            raise Error(
                f"{self}: its fabric is not understood. Use one release of waferc at both ends."
            ) from None

    def __str__(self) -> str:
        return f"the system at {self.address}"

    def open_connection(self, topic: str = "Job") -> Connection:
        return Connection(self.address, topic, self._credentials, str(self))

    def check(self, program: Program) -> None:
        """Refuses a program unless it is for this system's fabric."""
        try:
            check_fabric(program.target, (loaded.phase for loaded in program.phases), self.target)
        except Error as error:
            raise Error(f"{self}: {error}") from None

    def agreed_target(self, wanted: str | Path | Target | None) -> Target:
        """The system's fabric. A target that is named as well must be the same."""
        if wanted is not None:
            named = resolve_target(wanted).model_copy(update={"name": self.target.name})
            if named != self.target:
                raise Error(
                    f"target {getattr(wanted, 'name', wanted)}: {self} has another fabric, "
                    f"{self.target.name}. Leave the target out, or leave out cs_ip."
                )
        return self.target

    def job(self, log: logging.Logger = _log) -> "RemoteJob":
        """Waits for the wafer, and holds it until the job is closed."""
        return RemoteJob(self, log)


class RemoteJob:
    def __init__(self, system: RemoteSystem, log: logging.Logger) -> None:
        self._system, self._connection = system, system.open_connection()
        told = 0
        while ahead := self._connection.ask("acquire").need("ahead", int):
            if ahead != told:
                log.warning("Waiting for %s: %d job(s) ahead", system, ahead)
            told = ahead

    @property
    def closed(self) -> bool:
        return self._connection.closed

    def load(self, program: Program) -> "RemoteProgram":
        """Sends the program with its state as it now stands."""
        program.require_weights()
        self._system.check(program)
        with tempfile.TemporaryDirectory(prefix="waferc-") as scratch:
            program.save(folder := Path(scratch, "artifact"))
            files = {name: np.fromfile(folder / name, np.uint8) for name in FILE_NAMES}
        number = self._connection.ask("load", files).need("program", int)
        return RemoteProgram(self._connection, number, program)

    def open_inbox(self) -> str:
        """The key with which input workers deliver batches for `RemoteProgram.run_delivered`."""
        return self._connection.ask("open_inbox").need("inbox", str)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RemoteProgram:
    """A program on a system. Its state stays there between steps."""

    def __init__(self, connection: Connection, number: int, program: Program) -> None:
        self._connection, self._number = connection, number
        self.inputs, self.outputs, self.cached = program.inputs, program.outputs, program.cached
        self.report, self.report_text = program.report, program.report_text

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return self._ask("step", checked_feeds(feeds, self.inputs))

    def run_delivered(self, worker: int, number: int) -> dict[str, np.ndarray]:
        """One step on a batch that a worker has put in the job's inbox."""
        return self._ask("step", worker=worker, number=number)

    def get_state(self) -> dict[str, np.ndarray]:
        return self._ask("get_state")

    def set_state(self, values: Mapping[str, Any]) -> None:
        self._ask("set_state", values)

    def unload(self) -> None:
        self._ask("unload")

    def _ask(
        self, op: str, arrays: Mapping[str, Any] | None = None, **fields: int
    ) -> dict[str, np.ndarray]:
        if self._connection.closed:
            raise Error(
                f"{self._connection.peer}: the job has ended. Load the program in a new job."
            )
        reply = self._connection.ask(op, arrays, program=self._number, **fields)
        return {name: array.copy() for name, array in reply.arrays.items()}


def connect(cs_ip: str, credentials: Credentials | None = None) -> RemoteSystem:
    """The system at HOST[:PORT]. The token and certificate come by default from the environment."""
    return RemoteSystem(parse_address(str(cs_ip)), credentials or Credentials.from_environment())
