"""The proxy's process: it takes the daemon's requests, and serves each slot's guest."""

import asyncio
import encodings.idna  # noqa: F401 (as the rest, it must be imported while the process is still root)
import os
import socket
import sys
from contextlib import closing, suppress

import dns.asyncbackend
import dns.rdata
import uvloop

from sandboxd.host.net.firewall import PROXY_UID
from sandboxd.host.net.proxy.guest import Guest
from sandboxd.host.net.proxy.messages import Reply, Request, decode, encode


class Server:
    def __init__(self) -> None:
        self._guests: dict[int, Guest] = {}

    async def serve(self, listener: socket.socket) -> None:
        """A request that fails ends the process, which closes every name until the daemon starts another."""
        listener.setblocking(False)
        async with asyncio.TaskGroup() as calls:
            while True:
                link, _ = await asyncio.get_running_loop().sock_accept(listener)
                calls.create_task(self._answer(link))

    async def _answer(self, link: socket.socket) -> None:
        sockets = await _receive_sockets(link)
        reader, writer = await asyncio.open_unix_connection(sock=link)
        # The daemon may die at any point of a call.
        with closing(writer), suppress(ConnectionError):
            try:
                request = decode(await reader.read(), Request)
            except ValueError:
                return
            reply = await self._do(request, sockets)
            writer.write(encode(reply))

    async def _do(self, request: Request, sockets: list[socket.socket]) -> Reply:
        if request.op == "slots":
            return Reply(slots=list(self._guests))
        if request.op == "log":
            return Reply(log=self._guests[request.slot].log.read())
        if request.op == "drop":
            await self._guests.pop(request.slot).close()
        elif request.grant and sockets:
            self._guests[request.slot] = guest = Guest(request.grant)
            await guest.listen(*sockets)
        elif request.grant:
            await self._guests[request.slot].change(request.grant)
        return Reply()


async def _receive_sockets(link: socket.socket) -> list[socket.socket]:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(link.fileno(), readable.set)
    await readable.wait()
    loop.remove_reader(link.fileno())
    return [socket.socket(fileno=descriptor) for descriptor in socket.recv_fds(link, 1, 2)[1]]


def main() -> None:
    os.umask(0o077)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(sys.argv[1])
    listener.listen(socket.SOMAXCONN)
    # Later, its modules may be closed to it, or replaced by an upgrade.
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.set_default_backend("asyncio")
    os.setgroups([])
    os.setgid(PROXY_UID)
    os.setuid(PROXY_UID)
    uvloop.run(Server().serve(listener))
