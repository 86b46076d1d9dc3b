"""Keeping web pages away from a server that was meant for this machine's programs.

A page can send a simple POST to any address, and then names itself in `Origin`. It can also point
its own name at 127.0.0.1, and then that name is in `Host`.
"""

import contextlib
import ipaddress
from collections.abc import Collection, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

from erniekit.messages import excerpt
from erniekit.serving.requests import Refusal


class OriginPolicy(NamedTuple):
    on_loopback: bool
    #: Further host names, in lower case.
    allowed: Collection[str] = ()

    def check(self, headers: Mapping[str, str]) -> None:
        host, port = host_and_port(headers.get("host", "localhost"))
        if self.on_loopback and not (_is_loopback(host) or host in self.allowed):
            raise _foreign("Host", headers["host"])
        if "origin" in headers:
            page, page_port = host_and_port(headers["origin"])
            is_here = page == host or (_is_loopback(page) and _is_loopback(host))
            if not (page and ((is_here and page_port == port) or page in self.allowed)):
                raise _foreign("Origin", headers["origin"])


def host_and_port(address: str) -> tuple[str, int | None]:
    """Of a URL or a bare `host:port`. The host is empty where it is malformed."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        if "@" not in parts.netloc:
            return parts.hostname or "", parts.port
    return "", None


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _foreign(header: str, value: str) -> Refusal:
    return Refusal(
        403,
        f"The {header} {excerpt(value)} is not this server's. If it is your proxy or page, start "
        "the server with --allow-host and that name.",
        "foreign_origin",
    )
