"""One wafer behind a port. Jobs take it in the order that they ask, and their workers feed it."""

import dataclasses
import itertools
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from wafer_model.errors import Error
from wafer_model.runtime.feeds import to_wafer_dtype
from wafer_model.runtime.machine import Machine
from wafer_model.server.access import LOOPBACK, Address
from wafer_model.server.admission import admit
from wafer_model.server.inbox import Inbox
from wafer_model.server.listener import Certificate, Listener, log
from wafer_model.server.messages import Malformed, Message
from wafer_model.target import Target

MOST_STREAMS = 1024
_PATIENCE_SECONDS = 1.0
_WIDE = {"int32": "int64", "uint32": "uint64", "float32": "float64"}


@dataclass(frozen=True)
class Limits:
    message_bytes: int = 2**30
    # For the artifacts that one job has loaded.
    job_bytes: int = 2**33
    # For the batches that wait for their steps.
    inbox_bytes: int = 2**30


class Server:
    """Serves from its creation until `stop`. Port 0 takes any free port."""

    def __init__(
        self,
        target: Target,
        address: Address = Address(LOOPBACK, 0),  # noqa: B008
        token: str | None = None,
        limits: Limits = Limits(),
        certificate: Certificate | None = None,
    ) -> None:
        self.target, self.limits = target, limits
        # The first job has the wafer.
        self.queue: list[_Job] = []
        self.queue_changed = threading.Condition()
        self.inboxes: dict[str, Inbox] = {}
        topics = {"Job": lambda peer: _Job(self, peer), "Feed": lambda _: _Feed(self)}
        self._listener = Listener(
            address, topics, token, limits.message_bytes, MOST_STREAMS, certificate
        )
        self.address = self._listener.address

    def stop(self) -> None:
        self._listener.stop()


class _Job:
    """Lives as long as its client's stream, so a client that vanishes frees the wafer."""

    def __init__(self, system: Server, peer: str) -> None:
        self._system, self._peer = system, peer
        self._has_wafer = False
        self._loaded: dict[int, tuple[Machine, int]] = {}
        self._numbers = itertools.count()
        self._inbox_key = ""

    def answer(self, request: Message) -> Message:
        on_the_wafer: dict[str, Callable[[Message], Message]] = {
            "load": self._load,
            "unload": self._unload,
            "open_inbox": self._open_inbox,
            "step": self._step,
            "get_state": self._get_state,
            "set_state": self._set_state,
        }
        op, system = request.need("op", str), self._system
        if op == "describe":
            limits, target = dataclasses.asdict(system.limits), system.target.model_dump()
            return Message({"target": target, "limits": limits, "jobs": len(system.queue)})
        if op == "acquire":
            return self._acquire()
        if op not in on_the_wafer:
            raise Malformed(f"the op {op[:40]!r} is unknown")
        if not self._has_wafer:
            raise Error(f"{op}: this job does not have the wafer. Ask with `acquire` first.")
        return on_the_wafer[op](request)

    def close(self) -> None:
        system = self._system
        self._loaded.clear()
        system.inboxes.pop(self._inbox_key, None)
        with system.queue_changed:
            if self in system.queue:
                system.queue.remove(self)
                system.queue_changed.notify_all()
                log.info("%s: its job has ended", self._peer)

    def _acquire(self) -> Message:
        queue = self._system.queue
        with self._system.queue_changed:
            if self not in queue:
                queue.append(self)
            self._system.queue_changed.wait_for(lambda: queue[0] is self, _PATIENCE_SECONDS)
            ahead = queue.index(self)
        if not (ahead or self._has_wafer):
            self._has_wafer = True
            log.info("%s: its job has the wafer", self._peer)
        return Message({"ahead": ahead})

    def _load(self, request: Message) -> Message:
        room = self._system.limits.job_bytes - sum(size for _, size in self._loaded.values())
        number = next(self._numbers)
        self._loaded[number] = admit(request.arrays, self._system.target, room)
        return Message({"program": number})

    def _unload(self, request: Message) -> Message:
        self._loaded.pop(request.need("program", int), None)
        return Message()

    def _machine(self, request: Message) -> Machine:
        if (number := request.need("program", int)) not in self._loaded:
            raise Error(f"program {number} is not loaded. Load its artifact first.")
        return self._loaded[number][0]

    def _open_inbox(self, request: Message) -> Message:
        self._system.inboxes.pop(self._inbox_key, None)
        self._inbox_key = secrets.token_hex(16)
        self._system.inboxes[self._inbox_key] = Inbox(self._system.limits.inbox_bytes)
        return Message({"inbox": self._inbox_key})

    def _step(self, request: Message) -> Message:
        machine, feeds = self._machine(request), request.arrays
        if "worker" in request.fields:
            inbox = _inbox(self._system, self._inbox_key)
            batch = inbox.take(request.need("worker", int), request.need("number", int))
            feeds = _as_inputs(batch, machine)
        return Message({}, machine.run(feeds))

    def _get_state(self, request: Message) -> Message:
        return Message({}, self._machine(request).get_state())

    def _set_state(self, request: Message) -> Message:
        self._machine(request).set_state(request.arrays)
        return Message()


class _Feed:
    """An input worker's stream. The inbox's key shows that it belongs to the running job."""

    def __init__(self, system: Server) -> None:
        self._system = system

    def answer(self, request: Message) -> Message:
        if request.need("op", str) != "put":
            raise Malformed("a feed takes only the op 'put'")
        inbox = _inbox(self._system, request.need("inbox", str))
        ticket = request.need("worker", int), request.need("number", int)
        return Message({"stored": inbox.put(*ticket, request.arrays, _PATIENCE_SECONDS)})

    def close(self) -> None:
        pass


def _inbox(system: Server, key: str) -> Inbox:
    if (inbox := system.inboxes.get(key)) is None:
        raise Error("the inbox is not open, or its job has ended. Open one with `open_inbox`.")
    return inbox


def _as_inputs(batch: Mapping[str, np.ndarray], machine: Machine) -> dict[str, np.ndarray]:
    """Workers send what input_fn gave them, which may be 64 bits wide where the model is not."""
    feeds = dict(batch)
    for port in machine.inputs:
        if port.name in feeds and (wide := feeds[port.name].dtype.name) == _WIDE.get(port.dtype):
            feeds[port.name] = to_wafer_dtype(
                feeds[port.name], dataclasses.replace(port, declared=wide)
            )
    return feeds
