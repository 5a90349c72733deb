"""Published ports: listeners on the host's loopback, each joined to a port on the sandbox's."""

import asyncio
import re
import socket
from contextlib import closing, suppress
from functools import partial
from ipaddress import ip_address

from sandboxd.api.docker.calls import unsupported
from sandboxd.api.docker.options import Binding, Config, HostConfig
from sandboxd.api.docker.record import Port
from sandboxd.background import Background
from sandboxd.errors import HostError, InvalidRequest, LimitExceeded, SandboxdError
from sandboxd.service import Sandbox
from sandboxd.streams import PIECE, SocketStream, join

_LOOPBACK = "127.0.0.1"
_MOST_PORTS = 128
_BACKLOG = 1024
# The daemon may be root, and its callers are not.
_LOWEST = 1024


def wanted_ports(config: Config, host_config: HostConfig, warnings: list[str]) -> list[Port]:
    bindings = dict(host_config.port_bindings)
    if host_config.publish_all_ports:
        for name in config.exposed_ports:
            if not name.endswith("/udp"):
                bindings.setdefault(name, [Binding()])
    if sum(len(each or ()) for each in bindings.values()) > _MOST_PORTS:
        raise LimitExceeded(f"a container may publish at most {_MOST_PORTS} ports")
    return [_port(name, binding, warnings) for name, each in bindings.items() for binding in each or ()]


def _port(name: str, binding: Binding, warnings: list[str]) -> Port:
    inner, outer = name.removesuffix("/tcp"), binding.host_port or "0"
    if not all(re.fullmatch("[0-9]{1,5}", it) and int(it) < 65536 for it in (inner, outer)) or not int(inner):
        raise unsupported(f"publishing {name} on port {outer}", "publish one TCP port on one port")
    if 0 < int(outer) < _LOWEST:
        raise unsupported(f"publishing on port {outer}, which is root's", f"choose one from {_LOWEST}")
    try:
        address = ip_address(binding.host_ip or _LOOPBACK)
    except ValueError:
        raise InvalidRequest(f"{binding.host_ip!r} is not an IP address") from None
    if address.is_unspecified:
        warnings.append(f"{name} is published on the host's loopback only, not on {address}")
        address = ip_address(_LOOPBACK if address.version == 4 else "::1")
    if not address.is_loopback:
        raise unsupported(f"publishing on {address}", "publish on 127.0.0.1, and put a proxy before it")
    return Port(int(inner), str(address), int(outer))


class Listeners:
    """Those of one run of a container."""

    def __init__(self, box: Sandbox, work: Background) -> None:
        self._box, self._work = box, work
        self._servers: list[asyncio.Server] = []

    async def open(self, port: Port) -> Port:
        family = socket.AF_INET6 if ":" in port.host_ip else socket.AF_INET
        try:
            listener = socket.create_server((port.host_ip, port.host_port), family=family)
        except OSError:
            # Harnesses look for these words, and try another port.
            place = f"{port.host_ip}:{port.host_port}"
            raise HostError(f"Bind for {place} failed: port is already allocated") from None
        accept = partial(self._accept, port.port)
        self._servers.append(await asyncio.start_server(accept, sock=listener, backlog=_BACKLOG, limit=PIECE))
        return Port(port.port, port.host_ip, listener.getsockname()[1])

    def close(self) -> None:
        """Connections that are open go on, until the sandbox's end of them closes."""
        while self._servers:
            self._servers.pop().close()

    def _accept(self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._work.start(self._forward(SocketStream(reader, writer), port))

    async def _forward(self, outer: SocketStream, port: int) -> None:
        with closing(outer), suppress(SandboxdError):
            await join(outer, await self._box.connect(port))
