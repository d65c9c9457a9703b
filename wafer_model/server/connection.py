"""The calling end of the protocol."""

import contextlib
import queue
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Self

import grpc
import numpy as np

from wafer_model.errors import Error
from wafer_model.server.access import Address, Credentials
from wafer_model.server.messages import (
    FRAME_BYTES,
    PROTOCOL_VERSION,
    Malformed,
    Message,
    frames,
    read_message,
)

SERVICE = "waferc"
TOKEN_KEY, VERSION_KEY = "authorization", "waferc-protocol"
CONNECT_SECONDS = 5
_CLOSE_SECONDS = 1
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", FRAME_BYTES),
    # A peer that has lost its power or its network closes nothing: pings find it in about 15 s.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 10000),
    ("grpc.http2.ping_timeout_ms", 10000),
    ("grpc.http2.max_pings_without_data", 0),
]
# A site's web proxy is no way to its compute nodes. Without a pool of its own, a channel would
# inherit the back-off of an earlier failure.
_CLIENT_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
_REMEDIES = {
    grpc.StatusCode.UNAUTHENTICATED: "Set WAFERC_TOKEN or WAFERC_TOKEN_FILE to its token.",
    grpc.StatusCode.FAILED_PRECONDITION: "Use the same release of waferc at both ends.",
    grpc.StatusCode.INVALID_ARGUMENT: "Use the same release of waferc at both ends.",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "Send less, or have its administrator raise the limit.",
}


class PeerLost(Error):
    """The other end cannot be reached, or no longer."""


class Connection:
    """One conversation. `peer` names the other end in errors, as in "the system at HOST:9000"."""

    def __init__(self, address: Address, topic: str, credentials: Credentials, peer: str) -> None:
        self.peer, self._greeted, self._tls = peer, False, bool(credentials.authority)
        target, options = f"dns:///{address}", [*CHANNEL_OPTIONS, *_CLIENT_OPTIONS]
        if credentials.authority:
            trusted = grpc.ssl_channel_credentials(credentials.authority)
            self._channel = grpc.secure_channel(target, trusted, options)
        else:
            self._channel = grpc.insecure_channel(target, options)
        metadata = [(VERSION_KEY, str(PROTOCOL_VERSION))]
        metadata += [(TOKEN_KEY, f"Bearer {credentials.token}")] if credentials.token else []
        self._outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._threads: queue.SimpleQueue[threading.Thread] = queue.SimpleQueue()
        self._incoming: Any = self._channel.stream_stream(f"/{SERVICE}/{topic}")(
            self._requests(), metadata=tuple(metadata)
        )
        self._thread_count = 1 + self._incoming.add_callback(self._note_thread)
        self.closed = False
        deadline = threading.Timer(CONNECT_SECONDS, self._incoming.cancel)
        deadline.start()
        try:
            self._receive()
        finally:
            deadline.cancel()
        self._greeted = True

    def _note_thread(self) -> None:
        self._threads.put(threading.current_thread())

    def _requests(self) -> Iterator[bytes]:
        self._note_thread()
        yield from iter(self._outgoing.get, None)

    def ask(
        self, op: str, arrays: Mapping[str, np.ndarray] | None = None, /, **fields: Any
    ) -> Message:
        for frame in frames(Message({"op": op, **fields}, arrays or {})):
            self._outgoing.put(frame)
        reply = self._receive()
        if "error" in reply.fields:
            raise Error(f"{self.peer}: {reply.fields['error']}")
        return reply

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._outgoing.put(None)
            self._channel.close()
            # gRPC's threads are daemons. One that Python's exit stops while it holds the call's
            # lock would hang the call's destructor, and so the process.
            with contextlib.suppress(queue.Empty):
                for _ in range(self._thread_count):
                    self._threads.get(timeout=_CLOSE_SECONDS).join(_CLOSE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _receive(self) -> Message:
        try:
            if reply := read_message(self._incoming):
                return reply
            raise self._explained(grpc.StatusCode.UNAVAILABLE, "")
        except BaseException as error:
            # After an interrupt too, for the next reply would answer the wrong request.
            self.close()
            if isinstance(error, grpc.RpcError):
                raise self._explained(self._incoming.code(), self._incoming.details()) from None
            if isinstance(error, Malformed):
                raise Error(f"{self.peer}: its reply is malformed. Check the address.") from None
            raise

    def _explained(self, code: grpc.StatusCode, details: str) -> Error:
        if code in _REMEDIES:
            return Error(f"{self.peer}: it refused {details}. {_REMEDIES[code]}")
        if self._greeted:
            return PeerLost(
                f"{self.peer}: the connection is lost. When it is back, run the job again; "
                "training resumes from the last checkpoint."
            )
        causes = {
            "Connection refused": "nothing listens there",
            "esolv": "its name is unknown",
            "andshake": "the TLS handshake failed",
            "cancelled": f"no answer in {CONNECT_SECONDS} s",
        }
        known = (cause for sign, cause in causes.items() if sign in details)
        tls = "matches its certificate" if self._tls else "is set if it uses TLS"
        return PeerLost(
            f"{self.peer}: it cannot be reached ({next(known, 'it does not speak this protocol')})."
            f" Check the address, that `waferc serve` runs there, and that WAFERC_TLS_CA {tls}."
        )
