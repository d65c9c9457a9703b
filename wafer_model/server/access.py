"""Where a system is, and what a client shows to be let in."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from wafer_model.errors import Error

DEFAULT_PORT = 9000
LOOPBACK = "127.0.0.1"
TOKEN_VARIABLE, TOKEN_FILE_VARIABLE = "WAFERC_TOKEN", "WAFERC_TOKEN_FILE"
AUTHORITY_VARIABLE = "WAFERC_TLS_CA"
_IN_PROCESS = ("local", "0.0.0.0")


@dataclass(frozen=True)
class Address:
    host: str
    port: int = DEFAULT_PORT

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        found = _ip_address(self.host)
        return found.is_loopback if found else self.host.lower() == "localhost"


def _ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


def is_in_process(cs_ip: object) -> bool:
    """Whether `cs_ip` leaves the wafer to the caller's own process."""
    return not cs_ip or str(cs_ip).strip().lower().partition(":")[0] in _IN_PROCESS


def parse_address(text: str) -> Address:
    text = text.strip()
    if _ip_address(text):
        return Address(text)
    match = re.fullmatch(r"(?:([\w.-]+)|\[([\da-fA-F:.]+)\])(?::(\d{1,5}))?", text, re.ASCII)
    if not match or not 0 < int(match[3] or DEFAULT_PORT) < 2**16:
        raise Error(f"cs_ip: {text!r} is no address. Write HOST or HOST:PORT, or `local`.")
    return Address(match[1] or match[2], int(match[3] or DEFAULT_PORT))


def read_credential(path: str | Path, what: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise Error(f"{path}: {error.strerror}. Check the path of the {what}.") from None


def read_token(path: str | Path | None = None) -> str | None:
    """From the file given, or else from the environment."""
    if path is None and os.environ.get(TOKEN_VARIABLE):
        place, token = TOKEN_VARIABLE, os.environ[TOKEN_VARIABLE]
    elif place := path or os.environ.get(TOKEN_FILE_VARIABLE):
        token = read_credential(place, "token file").decode("utf-8-sig", "replace")
    else:
        return None
    if not re.fullmatch(r"[ -~]{1,1024}", token.strip()):
        raise Error(f"{place}: it holds no token. Write one line of printable ASCII.")
    return token.strip()


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    # The PEM certificate to trust. With one, the connection uses TLS.
    authority: bytes | None = None

    @staticmethod
    def from_environment() -> "Credentials":
        path = os.environ.get(AUTHORITY_VARIABLE)
        return Credentials(read_token(), read_credential(path, "certificate") if path else None)
