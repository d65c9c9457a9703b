"""The serving end of the protocol: each gRPC stream is a conversation of requests and replies."""

import hmac
import logging
import os
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import grpc

from wafer_model.errors import Error
from wafer_model.server.access import Address, read_credential
from wafer_model.server.connection import CHANNEL_OPTIONS, SERVICE, TOKEN_KEY, VERSION_KEY
from wafer_model.server.messages import (
    PROTOCOL_VERSION,
    Malformed,
    Message,
    Oversized,
    frames,
    read_message,
)

log = logging.getLogger("wafer_model.server")
_OPTIONS = [
    *CHANNEL_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # Otherwise a second server on a port would share it in silence.
    ("grpc.so_reuseport", 0),
]


class Conversation(Protocol):
    def answer(self, request: Message) -> Message:
        """An Error becomes the reply. No answer waits for long, so a lost peer is soon noticed."""
        ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Certificate:
    chain: Path
    key: Path

    def credentials(self) -> grpc.ServerCredentials:
        pair = read_credential(self.key, "TLS key"), read_credential(self.chain, "certificate")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.chain, self.key, "")
        except OSError:
            raise Error(
                f"{self.chain} and {self.key}: they are no certificate with its key. Give two "
                "PEM files, the key without a password."
            ) from None
        return grpc.ssl_server_credentials([pair])


class _DaemonThreads(ThreadPoolExecutor):
    """A pool's own threads are joined at exit, which would wait for every client to hang up."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


class Listener:
    """`topics` starts a conversation for each stream, given the peer's address."""

    def __init__(
        self,
        address: Address,
        topics: Mapping[str, Callable[[str], Conversation]],
        token: str | None,
        most_bytes: int,
        most_streams: int,
        certificate: Certificate | None = None,
    ) -> None:
        if not (token or address.is_loopback):
            raise Error(
                f"{address.host}: other machines could reach this address, so it needs a token. "
                "Give --token-file FILE, or set WAFERC_TOKEN."
            )
        self._token, self._most_bytes = token, most_bytes
        handlers = {name: self._handler(start) for name, start in topics.items()}
        self._server = grpc.server(
            _DaemonThreads(),
            [grpc.method_handlers_generic_handler(SERVICE, handlers)],
            options=_OPTIONS,
            maximum_concurrent_rpcs=most_streams,
        )
        try:
            if certificate:
                port = self._server.add_secure_port(str(address), certificate.credentials())
            else:
                port = self._server.add_insecure_port(str(address))
        except RuntimeError:
            raise Error(
                f"{address}: cannot listen there ({_why_not(address)}). Choose another address."
            ) from None
        self.address = Address(address.host, port)
        self._server.start()

    def stop(self, grace_seconds: float | None = None) -> None:
        self._server.stop(grace_seconds).wait()

    def _handler(self, start: Callable[[str], Conversation]) -> Any:
        def converse(incoming: Iterator[bytes], context: Any) -> Iterator[bytes]:
            self._admit(context)
            conversation = start(context.peer())
            try:
                # The greeting tells the client that it was let in.
                yield from frames(Message())
                while request := read_message(incoming, self._most_bytes):
                    yield from frames(_reply(conversation, request))
            except Oversized as error:
                _refuse(context, grpc.StatusCode.RESOURCE_EXHAUSTED, f"a message: {error}")
            except Malformed as error:
                _refuse(context, grpc.StatusCode.INVALID_ARGUMENT, f"a malformed message: {error}")
            except grpc.RpcError:
                pass
            finally:
                conversation.close()

        return grpc.stream_stream_rpc_method_handler(converse)

    def _admit(self, context: Any) -> None:
        """Runs before any of the stream is read."""
        metadata = dict(context.invocation_metadata())
        shown = metadata.get(TOKEN_KEY, "").removeprefix("Bearer ")
        if self._token and not hmac.compare_digest(shown.encode(), self._token.encode()):
            what = "a wrong token" if shown else "a client without a token"
            _refuse(context, grpc.StatusCode.UNAUTHENTICATED, what)
        if (version := metadata.get(VERSION_KEY, "")) != str(PROTOCOL_VERSION):
            what = f"protocol version {version[:20]!r}, for it speaks version {PROTOCOL_VERSION}"
            _refuse(context, grpc.StatusCode.FAILED_PRECONDITION, what)


def _refuse(context: Any, code: grpc.StatusCode, what: str) -> None:
    log.info("%s: refused %s", context.peer(), what)
    context.abort(code, what)


def _reply(conversation: Conversation, request: Message) -> Message:
    try:
        return conversation.answer(request)
    except Malformed:
        raise
    except Error as error:
        return Message({"error": str(error)})
    except Exception as error:
        # Whatever one client provokes, the others are still served.
        log.exception("A request failed")
        cause = f"{type(error).__name__}: {str(error)[:300]}"
        return Message({"error": f"the request failed ({cause}). The server's log has more."})


def _why_not(address: Address) -> str:
    """gRPC keeps the cause of a failed bind to itself."""
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        socket.create_server((address.host, address.port), family=family).close()
    except OSError as error:
        code = error.errno or 0
        return os.strerror(code) if code > 0 else "the name is unknown"
    return "the port is taken"
