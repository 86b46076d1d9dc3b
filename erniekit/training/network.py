"""The addresses at which the nodes of a job meet.

Paddle's launcher opens the master's port only where `--master` and `--host` are the same text.
"""

import ipaddress
import socket
from typing import NamedTuple

import psutil

from erniekit.errors import ConfigError

LOOPBACK = "127.0.0.1"


class Meeting(NamedTuple):
    #: `ip:port`, or None for a job on one node.
    master: str | None = None
    #: The address at which the other nodes reach this one.
    host: str = LOOPBACK
    warning: str | None = None

    @property
    def interface(self) -> str | None:
        return _own_addresses().get(self.host)


def meeting_at(master: str, node: int) -> Meeting:
    name, _, port = master.partition(":")
    if not 0 < int(port) < 1 << 16:
        raise ConfigError(f"master: {port} is no port. Choose one from 1024 to 65535.")
    address = _resolved(name)
    if address in _own_addresses():
        return Meeting(f"{address}:{port}", address)
    host = _address_towards(address)
    if node:
        return Meeting(f"{address}:{port}", host)
    return Meeting(
        f"{host}:{port}",
        host,
        f"Warning: master is {address}, and this node, which has node_rank 0, is {host}. The other "
        "nodes will wait for ever, unless that address is forwarded to this one.",
    )


def _resolved(name: str) -> str:
    try:
        address = socket.gethostbyname(name)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"master: this machine knows no host '{name}'. Check the spelling, or give node 0's IP."
        ) from None
    if not _is_loopback(address):
        return address
    if name in (address, "localhost"):
        return LOOPBACK
    # Debian and Ubuntu give a machine's own name a loopback address, which no other node can use.
    outer = [own for own in _own_addresses() if not _is_loopback(own)]
    if len(outer) > 1:
        raise ConfigError(
            f"master: '{name}' is {address} here, which other nodes cannot reach. Give the "
            f"address that they can, on every node: one of {', '.join(outer)}."
        )
    return outer[0] if outer else LOOPBACK


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _own_addresses() -> dict[str, str]:
    """Each with its interface."""
    return {
        entry.address: interface
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }


def _address_towards(address: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 9))  # This picks a route, and sends nothing.
        except OSError:
            raise ConfigError(f"master: this machine has no route to {address}.") from None
        return str(probe.getsockname()[0])
