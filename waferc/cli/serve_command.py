"""`waferc serve`: the wafer model as a system that jobs connect to."""

import logging
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from wafer_model.errors import Error
from wafer_model.server.access import DEFAULT_PORT, LOOPBACK, Address, read_token

MIB = 2**20


def serve(
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")
    ] = DEFAULT_PORT,
    host: Annotated[
        str, typer.Option(metavar="ADDR", help="Where to listen. Beyond loopback, give a token.")
    ] = LOOPBACK,
    target: Annotated[
        str, typer.Option(metavar="wse2|wse3|WxH|FILE.json", help="The wafer.")
    ] = "wse2",
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What clients must show; or WAFERC_TOKEN.")
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE.pem", help="The certificate chain, for TLS.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE.pem", help="The certificate's private key.")
    ] = None,
    max_message_mib: Annotated[
        int, typer.Option(min=1, metavar="N", help="The largest artifact, batch or state.")
    ] = 1024,
    max_job_mib: Annotated[
        int, typer.Option(min=1, metavar="N", help="Memory for a job's loaded artifacts.")
    ] = 8192,
    max_inbox_mib: Annotated[
        int, typer.Option(min=1, metavar="N", help="Memory for batches that await their steps.")
    ] = 1024,
) -> None:
    """Serve the wafer model as a system, for --cs_ip."""
    from wafer_model.server.listener import Certificate, log
    from wafer_model.server.system import Limits, Server
    from wafer_model.target import resolve_target

    if bool(tls_cert) != bool(tls_key):
        raise Error("TLS needs a certificate and its key. Give both --tls-cert and --tls-key.")
    certificate = Certificate(tls_cert, tls_key) if tls_cert and tls_key else None
    fabric, address = resolve_target(target), Address(host.strip(" []"), port)
    limits = Limits(max_message_mib * MIB, max_job_mib * MIB, max_inbox_mib * MIB)
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    system = Server(fabric, address, read_token(token_file), limits, certificate)
    print(
        f"Serving {fabric.name} ({fabric.width}x{fabric.height} PEs) at {system.address}",
        flush=True,
    )
    if not (certificate or address.is_loopback):
        log.warning("Without --tls-cert, the token and the data cross the network unencrypted")
    stopping.wait()
    system.stop()
