"""What a sandbox may reach."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Network
from typing import Annotated, Literal

from msgspec import Meta, Struct

#: The guest agent's path, as seen when it starts a command. As a command it is a tool: see guest/tools.c.
AGENT = "/proc/self/exe"
#: In an allow-list: the host's resolvers.
DNS = "dns"
#: "none", "internet" (with DNS), or an allow-list of `ADDRESS[/PREFIX][:PORT[-PORT]]` and "dns".
Network = (
    Literal["none", "internet"] | Annotated[list[Annotated[str, Meta(max_length=64)]], Meta(max_length=1024)]
)

_DESTINATION = re.compile(r"([0-9.]+(?:/[0-9]{1,2})?)(?::([0-9]{1,5})(?:-([0-9]{1,5}))?)?")


class NetworkRequest(Struct, forbid_unknown_fields=True):
    """Replace the sandbox's network policy. Connections that the new one forbids stop at once."""

    network: Network


@dataclass(frozen=True)
class Destination:
    """Addresses that a sandbox may reach: by any protocol, or with `ports` by TCP and UDP."""

    addresses: IPv4Network
    ports: tuple[int, int] | None = None

    def overlaps(self, other: "Destination") -> bool:
        apart = (
            self.ports and other.ports and (self.ports[1] < other.ports[0] or other.ports[1] < self.ports[0])
        )
        return self.addresses.overlaps(other.addresses) and not apart


def parse_destination(text: str) -> Destination:
    """Raises ValueError with the cause and the fix."""
    match = _DESTINATION.fullmatch(text.strip())
    try:
        if match:
            addresses = IPv4Network(match[1], strict=False)
            if match[2] is None:
                return Destination(addresses)
            if 1 <= int(match[2]) <= int(match[3] or match[2]) <= 65535:
                return Destination(addresses, (int(match[2]), int(match[3] or match[2])))
    except ValueError:
        pass
    raise ValueError(f'{text!r} is not an IPv4 destination; write it like "192.0.2.7:443" or "192.0.2.0/24"')
