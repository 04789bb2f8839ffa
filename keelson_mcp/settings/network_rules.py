"""The entries of a `sandbox.network` list, and the addresses that each allows."""

import contextlib
import ipaddress
import re
from typing import NamedTuple

WEB_PORTS = (80, 443)
_ENTRY = re.compile(r"(\*\.)?(\[[0-9a-f:.]+\]|[^\s:/@*\[\]]+)(?::([0-9]{1,5}))?")
_NAME = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z_][a-z0-9_-]{0,62}")
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


class HostRule(NamedTuple):
    """A rule, or an address that a child requests. `parse_host` parses both, so they compare equally."""

    host: str
    port: int | None = None
    """`None` means ports 80 and 443."""
    subdomains: bool = False

    def __str__(self) -> str:
        return f"{'*.' * self.subdomains}{self.host}{f':{self.port}' if self.port else ''}"

    def admits(self, asked: "HostRule") -> bool:
        if asked.port not in ((self.port,) if self.port else (None, *WEB_PORTS)):
            return False
        if self.subdomains:
            return asked.host.endswith(f".{self.host}")
        return asked.host == self.host or (asked.host in _LOOPBACK and self.host in _LOOPBACK)

    @property
    def direct_port(self) -> int | None:
        """The port to open without the proxy. That opens it to every address, so it is never a web port."""
        return None if self.subdomains or self.port in WEB_PORTS else self.port

    @property
    def needs_lookup(self) -> bool:
        return self.host not in _LOOPBACK and bool(_NAME.fullmatch(self.host))


def parse_host(entry: str) -> HostRule:
    """Raises `ValueError`."""
    if match := _ENTRY.fullmatch(entry.strip().lower()):
        wild, name, port = bool(match[1]), match[2].removesuffix("."), match[3] and int(match[3])
        if not match[3] or 0 < int(port) < 65536:
            with contextlib.suppress(ValueError):
                if _NAME.fullmatch(name := name.encode("idna").decode()):
                    return HostRule(name, int(port) if port else None, wild)
                address = ipaddress.ip_address(name.strip("[]"))
                if not wild:
                    spelled = f"[{address}]" if address.version == 6 else str(address)
                    return HostRule(spelled, int(port) if port else None)
    shown = "a URL" if "/" in entry or "@" in entry else repr(entry[:100])
    raise ValueError(
        f"{shown} is not a host; write one like api.example.com, *.example.com or localhost:5432, "
        "with no scheme or path"
    )
