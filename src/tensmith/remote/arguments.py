"""Checks on the arguments that trackers, servers and clients share."""

import ipaddress
import numbers
from typing import Any

from tensmith.base.errors import InputError

MAX_SECONDS = 1e6  # about eleven days; longer waits overflow `poll`
MAX_LABEL = 200


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not (host and port.isascii() and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise InputError(f"an address must be like 'host:port', not {address!r}")
    return host.removeprefix("[").removesuffix("]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(numeric_host: str) -> bool:
    address = ipaddress.ip_address(numeric_host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def checked_seconds(name: str, value: Any, *, zero: bool = False) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= MAX_SECONDS and (zero or value)):
        least = "from 0" if zero else "above 0 and up"
        raise InputError(f"{name} must be a number of seconds {least} to {MAX_SECONDS:,.0f}, not {value!r}")
    return float(value)


def checked_label(name: str, value: Any) -> str:
    """Labels end up in other people's logs and terminals."""
    if not (isinstance(value, str) and 0 < len(value) <= MAX_LABEL and value.isprintable()):
        raise InputError(f"{name} must be 1 to {MAX_LABEL} printable characters, not {value!r:.250}")
    return value
