"""What a sandbox may reach."""

import re
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sandboxd.errors import InvalidRequest

#: The guest agent's path, as seen when it starts a command. As a command it is a tool: see guest/tools.c.
AGENT = "/proc/self/exe"
#: In an allow-list: the host's resolvers.
DNS = "dns"
# Released clients cannot decode a sandbox whose policy has a longer entry.
_LONGEST_ENTRY = 64
#: "none", "internet" (with DNS), or an allow-list of `ADDRESS[/PREFIX]`, `NAME` and `*.NAME`, each with or
#: without `:PORT[-PORT]`, and "dns".
Network = (
    Literal["none", "internet"]
    | Annotated[list[Annotated[str, Meta(max_length=_LONGEST_ENTRY)]], Meta(max_length=1024)]
)
#: The entries that a sandbox's log keeps of each kind.
LOG_ENTRIES = 1024

Ports = tuple[int, int]
_WEB_PORTS = ((80, 80), (443, 443))
_PORTS = r"(?::([0-9]{1,5})(?:-([0-9]{1,5}))?)?"
_DESTINATION = re.compile(r"([0-9.]+(?:/[0-9]{1,2})?)" + _PORTS)
# The last label begins with a letter, so that no spelling of an address passes for a name.
_NAME = r"(?:[a-z0-9_-]{1,63}\.)*[a-z][a-z0-9-]{0,62}"
_HOSTS = re.compile(rf"(\*|(?:\*\.)?{_NAME})\.?{_PORTS}")


class NetworkRequest(Struct, forbid_unknown_fields=True):
    """Replace the sandbox's network policy. Connections that the new one forbids stop at once."""

    network: Network


class Attempt(Struct, kw_only=True):
    """What a sandbox tried to reach, `count` times. `host` is a name or an address.

    `protocol` is `dns` for the look-up of a name, `tls` or `http` for a connection to a name, and else an IP
    protocol such as `tcp`. `reason` says why it was refused, or why an allowed one failed.
    """

    host: str
    port: int | None = None
    protocol: str
    allowed: bool
    count: int = 1
    reason: str = ""


class NetworkLog(Struct):
    """`truncated` says that the log is full, and may have left later attempts out."""

    attempts: list[Attempt] = []
    truncated: bool = False


@dataclass(frozen=True)
class Destination:
    """Addresses that a sandbox may reach: by any protocol, or with `ports` by TCP and UDP."""

    addresses: IPv4Network
    ports: Ports | None = None

    def overlaps(self, other: "Destination") -> bool:
        apart = (
            self.ports and other.ports and (self.ports[1] < other.ports[0] or other.ports[1] < self.ports[0])
        )
        return self.addresses.overlaps(other.addresses) and not apart


@dataclass(frozen=True)
class Hosts:
    """Names that a sandbox may reach by TLS and HTTP. `*.NAME` is every name below NAME, and `*` any name."""

    pattern: str
    ports: tuple[Ports, ...]

    def covers(self, name: str, port: int | None = None) -> bool:
        """`name` is in lower case, with no final dot."""
        wild = self.pattern.startswith("*")
        return (
            (name.endswith(self.pattern[1:]) if wild else name == self.pattern)
            and (port is None or any(first <= port <= last for first, last in self.ports))
            and len(name) <= 253
            and bool(re.fullmatch(_NAME, name))
        )


def parse_destination(text: str) -> Destination:
    """Raises ValueError with the cause and the fix."""
    with suppress(ValueError):
        if match := _DESTINATION.fullmatch(text.strip()):
            return Destination(IPv4Network(match[1], strict=False), _ports(match))
    raise ValueError(f'{text!r} is not an IPv4 destination; write it like "192.0.2.7:443" or "192.0.2.0/24"')


def parse_entry(text: str) -> Destination | Hosts:
    """An entry of an allow-list, other than "dns". Raises ValueError with the cause and the fix."""
    if len(text) > _LONGEST_ENTRY:
        raise ValueError(f"{text!r} has over {_LONGEST_ENTRY} characters; shorten it with a wildcard")
    with suppress(ValueError):
        match = _HOSTS.fullmatch(text.strip().lower()) if text.isascii() else None
        if not match:
            return parse_destination(text)
        if ports := _ports(match):
            return Hosts(match[1], (ports,))
        if "." in match[1] or match[1] == "*":  # a bare word is more likely a slip, such as "internet"
            return Hosts(match[1], _WEB_PORTS)
    raise ValueError(
        f"{text!r} is neither an IPv4 destination nor a host name; "
        'write it like "192.0.2.0/24", "example.com:443" or "*.example.com"'
    )


def read_entry(text: str) -> Destination | Hosts:
    """As `parse_entry`, for a request."""
    try:
        return parse_entry(text)
    except ValueError as error:
        raise InvalidRequest(*str(error).rsplit("; ", 1)) from None


def hosts_in(network: Network) -> tuple[Hosts, ...]:
    entries = () if isinstance(network, str) else (read_entry(entry) for entry in network if entry != DNS)
    return tuple(entry for entry in entries if isinstance(entry, Hosts))


def _ports(match: re.Match[str]) -> Ports | None:
    if match[2] is None:
        return None
    first, last = int(match[2]), int(match[3] or match[2])
    if not 1 <= first <= last <= 65535:
        raise ValueError
    return first, last
