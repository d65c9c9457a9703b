"""An input worker: it runs input_fn on the chief's orders, and ends when the chief does."""

import atexit
import contextlib
import json
import math
import os
import random
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from estimator_api.cluster.chief import JOIN_SECONDS, TOPIC
from estimator_api.cluster.shards import Order, stream_of
from estimator_api.cluster.task import Task, task_name
from estimator_api.loop.input_function import InputFunction
from wafer_model.errors import Error
from wafer_model.server.access import Address, Credentials, parse_address
from wafer_model.server.connection import Connection, PeerLost
from wafer_model.server.messages import Message

# How long a worker may stay in input_fn or in the script after the job is over.
_LEAVING_SECONDS = 2
_VERDICT_SECONDS = 10


class Worker:
    def __init__(self, task: Task) -> None:
        self._task, self._index = task, task.index - 1
        self._changed = threading.Condition()
        self._news: Mapping[str, Any] = {"over": False, "call": 0, "pass": 0}
        self._calls = self._last_pass = 0
        self._leaving = False
        self._watch_connection, self._connection = self._join()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()
        atexit.register(self._leave)

    def follow_call(self, functions: Mapping[str, InputFunction]) -> Message:
        """Feeds the chief's next call, and gives its result once the chief starts another.

        So what a script does after its last call, only the chief does.
        """
        self._calls += 1
        self._serve(functions, self._calls, self._calls)
        try:
            return self._connection.ask("result", worker=self._index, call=self._calls)
        except PeerLost:
            self._await_the_end()
            raise SystemExit(0) from None

    def follow_to_the_end(self, functions: Mapping[str, InputFunction]) -> NoReturn:
        """Feeds every call, with the input_fn for its mode."""
        self._serve(functions, 0, math.inf)
        raise SystemExit(0)

    def _serve(self, functions: Mapping[str, InputFunction], first: int, last: float) -> None:
        def is_new_order(news: Mapping[str, Any]) -> bool:
            return "order" in news and news["call"] >= first and news["pass"] > self._last_pass

        while True:
            with self._changed:
                while not (
                    (news := self._news)["over"] or news["call"] > last or is_new_order(news)
                ):
                    self._changed.wait()
            if news["over"]:
                raise SystemExit(0)
            if news["call"] > last:
                return
            self._last_pass = news["pass"]
            try:
                self._feed(functions, Order(**news["order"]))
            except PeerLost:
                self._await_the_end()

    def _await_the_end(self) -> None:
        """The watcher says what the loss of the chief means, unless only the feeding broke."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._news["over"], _VERDICT_SECONDS):
                self._abandon(f"its connection to {task_name(0)} is lost, so this task ends.")

    def _feed(self, functions: Mapping[str, InputFunction], order: Order) -> None:
        def put(item: Message) -> Mapping[str, Any]:
            whose = {"worker": self._index, "in_pass": self._last_pass}
            return self._connection.ask("put", item.arrays, **item.fields, **whose).fields

        reply: Mapping[str, Any] = {}
        with contextlib.closing(_DirectFeed(self._index)) as feed:
            try:
                for item in self._stream(functions, order):
                    if not (reply := put(feed.deliver(item, reply)))["more"]:
                        return
            except PeerLost:
                raise
            except Error as error:
                put(Message({"kind": "failed", "cause": str(error)}))

    def _stream(self, functions: Mapping[str, InputFunction], order: Order) -> Iterator[Message]:
        if order.mode not in functions:
            raise Error(
                f"the chief is at a call in {order.mode} mode, and this task at another. Let "
                "every task make the same calls of the estimator, in the same order."
            )
        random.seed(order.seed)
        np.random.seed(order.seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(order.seed)
        return stream_of(functions[order.mode], order, self._index)

    def _join(self) -> tuple[Connection, Connection]:
        deadline, failure = time.monotonic() + JOIN_SECONDS, None
        # The chief can end just as a worker dials it, so a failure is tried once more.
        for _ in range(2):
            while not (notice := self._notice()) and time.monotonic() < deadline:
                time.sleep(0.05)
            if notice.get("over"):
                raise SystemExit(0)
            if not notice:
                self._abandon(f"the chief has not started. Do all nodes see {self._task.folder}?")
            address, token = Address(notice["host"], notice["port"]), Credentials(self._task.token)
            try:
                return Connection(address, TOPIC, token, "chief"), Connection(
                    address, TOPIC, token, "chief"
                )
            except Error:
                failure = f"{task_name(0)} cannot be reached at {address}."
        self._abandon(f"{failure} Check that it runs, and that the nodes reach one another.")

    def _notice(self) -> dict[str, Any]:
        try:
            # Listing the folder makes an NFS client forget that the file was missing.
            os.listdir(self._task.folder)
        except OSError as error:
            self._abandon(f"{self._task.folder}: {error.strerror}. All nodes must see this folder.")
        return json.loads(self._task.notice.read_bytes()) if self._task.notice.exists() else {}

    def _watch(self) -> None:
        while not self._news["over"]:
            try:
                news = self._watch_connection.ask(
                    "watch", worker=self._index, known=self._news
                ).fields
            except Error:
                if self._leaving:
                    return
                if not self._notice().get("over"):
                    self._abandon(f"{task_name(0)} is gone, so this task ends.")
                news = {**self._news, "over": True}
            with self._changed:
                self._news = news
                self._changed.notify_all()
        self._watch_connection.close()
        with self._changed:
            if not self._changed.wait_for(lambda: self._leaving, _LEAVING_SECONDS):
                os._exit(0)

    def _leave(self) -> None:
        with self._changed:
            self._leaving = True
            self._changed.notify_all()
        self._watch_connection.close()
        self._connection.close()
        self._watcher.join(_LEAVING_SECONDS)

    def _abandon(self, cause: str) -> NoReturn:
        print(f"error: {task_name(self._task.index)}: {cause}", file=sys.stderr, flush=True)
        # The main thread may be deep in input_fn.
        os._exit(1)


class _DirectFeed:
    """Takes a batch's arrays straight to the system. What it cannot deliver goes by the chief."""

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._connection: Connection | None = None
        self._given_up = False
        self._shapes: set[str] = set()

    def deliver(self, item: Message, directions: Mapping[str, Any]) -> Message:
        """What is left to send to the chief."""
        table = [[name, x.dtype.name, x.shape] for name, x in item.arrays.items()]
        # The chief compiles a step from the first batch of each shape.
        familiar = repr(table) in self._shapes
        self._shapes.add(repr(table))
        if not (table and familiar and "inbox" in directions) or self._given_up:
            return item
        ticket = {"worker": self._worker, "number": item.fields["number"]}
        try:
            self._connection = self._connection or Connection(
                parse_address(directions["system"]),
                "Feed",
                Credentials.from_environment(),
                "system",
            )
            reply = self._connection.ask("put", item.arrays, inbox=directions["inbox"], **ticket)
        except Error:
            # If the system is at fault, the chief meets the same fault and reports it once.
            self._given_up = True
            return item
        return Message({**item.fields, "delivered": table}) if reply.fields["stored"] else item

    def close(self) -> None:
        if self._connection:
            self._connection.close()
