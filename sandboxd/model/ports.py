"""The names under which a sandbox's servers are reached: `PORT-ID.`, followed by what `suffix` gives."""

import re
from typing import NamedTuple

from msgspec import Struct

#: On every reply that a server in a sandbox gave, and on none of the daemon's own.
PORT_HEADER = "Sandboxd-Port"
#: Of such a reply, at each host that it passes.
LONGEST_HEADER = 64 << 10
_NAME = re.compile(r"([0-9]{1,5})-(sb-[0-9a-f-]{16,25})\.(?:(?:port:)?([0-9a-f]{32})\b)?")


class PortAccess(Struct, kw_only=True):
    """`token` opens the sandbox's ports and nothing else. `domain` is the daemon's `api.domain`."""

    token: str | None
    domain: str | None

    def suffix(self, daemon: str) -> str:
        """Without a domain, the name is the user and password of a URL of `daemon`, which is HOST:PORT."""
        if self.domain:
            return f"{self.token}.{self.domain}" if self.token else self.domain
        return f"port:{self.token or 'none'}@{daemon}"


class PortName(NamedTuple):
    port: str
    sandbox_id: str
    token: str


def parse_name(text: str) -> PortName | None:
    """From a Host header, or the USER:PASSWORD of Basic authentication."""
    match = _NAME.match(text)
    return PortName(*match.groups("")) if match else None
