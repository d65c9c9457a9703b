"""Task 0's end of a job: it tells the workers what to read, and takes in what they send."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import json
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from estimator_api.cluster.shards import Order, Streams
from estimator_api.cluster.task import Task, task_name
from estimator_api.loop.inputs import InputError
from wafer_model.files import write_atomically
from wafer_model.server.access import LOOPBACK, Address
from wafer_model.server.listener import Listener
from wafer_model.server.messages import Malformed, Message

TOPIC = "Chief"
# Fewer than a system's inbox holds, so that a worker waits here and not there.
BATCHES_AHEAD = 4
JOIN_SECONDS = 600
_MOST_MESSAGE_BYTES = 2**34
_WATCH_SECONDS, _FAREWELL_SECONDS = 1.0, 3.0


@dataclass
class _Pass:
    number: int
    order: Order
    queues: list[collections.deque[Message]]
    # Where on a system the workers deliver their arrays, once the job has its wafer.
    inbox: dict[str, str] = field(default_factory=dict)


class Chief:
    """The tasks run one script, so they number the estimator's calls alike."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.workers = task.workers
        # Cleared once the workers can no longer keep up with the script.
        self.followed = True
        self._changed = threading.Condition()
        self._results: list[Message] = []
        self._pass: _Pass | None = None
        self._passes, self._over = 0, False
        self._joined: set[int] = set()
        self._left: set[int] = set()
        one_node = task.nodes == 1
        self._listener = Listener(
            Address(LOOPBACK if one_node else "0.0.0.0", 0),
            {TOPIC: lambda _: _WorkerConversation(self)},
            task.token,
            _MOST_MESSAGE_BYTES,
            4 * task.count,
        )
        host = LOOPBACK if one_node else socket.gethostname()
        self._announce({"host": host, "port": self._listener.address.port})
        atexit.register(self.dismiss)

    def _announce(self, notice: dict[str, Any]) -> None:
        write_atomically(self._task.notice, json.dumps(notice).encode())

    def begin_call(self) -> None:
        """Lets the workers return from the call before."""
        with self._changing():
            self._results.append(Message())

    def end_call(self, result: Message) -> None:
        with self._changing():
            self._results[-1], self._pass = result, None

    @contextlib.contextmanager
    def streams(self, order: Order) -> Iterator[Streams]:
        with self._changing():
            self._passes += 1
            queues = [collections.deque[Message]() for _ in range(self.workers)]
            opened = self._pass = _Pass(self._passes, order, queues)
        try:
            yield [
                iter(functools.partial(self._take, opened, w), None) for w in range(self.workers)
            ]
        finally:
            with self._changing():
                self._pass = None if self._pass is opened else self._pass

    def deliver_to(self, system: Address, inbox: str) -> None:
        with self._changed:
            if self._pass:
                self._pass.inbox = {"system": str(system), "inbox": inbox}

    def dismiss(self) -> None:
        with self._changing():
            self._over, self._pass = True, None
        # For workers that have not yet started.
        with contextlib.suppress(Exception):
            self._announce({"over": True})
        with self._changed:
            self._changed.wait_for(lambda: self._joined <= self._left, _FAREWELL_SECONDS)
        self._listener.stop()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self._changed.notify_all()

    def _take(self, opened: _Pass, worker: int) -> Message:
        queue, since = opened.queues[worker], time.monotonic()
        with self._changing():
            while not (queue or self._left):
                if worker not in self._joined and time.monotonic() - since > JOIN_SECONDS:
                    raise InputError(
                        f"{task_name(worker + 1)} has not joined in {JOIN_SECONDS} s. Check that "
                        f"its node sees {self._task.folder} and can reach the chief's."
                    )
                self._changed.wait(_WATCH_SECONDS)
            if self._left:
                raise InputError(
                    f"{task_name(min(self._left) + 1)} is gone. Run the job again; training "
                    "resumes from the last checkpoint."
                )
            item = queue.popleft()
        if item.need("kind", str) == "failed":
            raise InputError(f"{task_name(worker + 1)}: {item.need('cause', str)}")
        return item

    def _news(self) -> dict[str, Any]:
        news = {"over": self._over, "call": len(self._results), "pass": self._passes}
        return news | ({"order": dataclasses.asdict(self._pass.order)} if self._pass else {})

    def watch(self, worker: int, known: dict[str, Any]) -> Message:
        def differs() -> bool:
            return any(known.get(key) != self._news()[key] for key in ("over", "call", "pass"))

        with self._changed:
            self._joined.add(worker)
            self._changed.wait_for(differs, _WATCH_SECONDS)
            return Message(self._news())

    def put(self, worker: int, number: int, item: Message) -> Message:
        """Holds the worker back while it is far enough ahead."""
        with self._changing():
            while (current := self._pass) and current.number == number:
                if len(current.queues[worker]) < BATCHES_AHEAD:
                    current.queues[worker].append(item)
                    return Message({"more": True, **current.inbox})
                self._changed.wait()
        return Message({"more": False})

    def result_of(self, call: int) -> Message:
        return self._results[call - 1]

    def note_left(self, worker: int) -> None:
        with self._changing():
            self._left.add(worker)


class _WorkerConversation:
    def __init__(self, chief: Chief) -> None:
        self._chief = chief
        self._watcher: int | None = None

    def answer(self, request: Message) -> Message:
        op, worker = request.need("op", str), request.need("worker", int)
        if worker not in range(self._chief.workers) or op not in ("watch", "put", "result"):
            raise Malformed("its op or its worker is unknown")
        if op == "watch":
            self._watcher = worker
            return self._chief.watch(worker, request.need("known", dict))
        if op == "put":
            return self._chief.put(worker, request.need("in_pass", int), request)
        return self._chief.result_of(request.need("call", int))

    def close(self) -> None:
        if self._watcher is not None:
            self._chief.note_left(self._watcher)
