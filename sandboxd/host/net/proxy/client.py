"""The daemon's side of the proxy. A call about a slot needs the slot's `wiring` lock."""

import asyncio
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from sandboxd.errors import HostError
from sandboxd.host import journal
from sandboxd.host.launcher.client import Launcher, Process
from sandboxd.host.net.firewall import GATEWAY, PROXY_DNS_PORT, PROXY_TCP_PORT
from sandboxd.host.net.proxy.messages import Grant, Reply, Request, decode, encode
from sandboxd.host.slots import Slot
from sandboxd.host.tap import inside
from sandboxd.model.network import NetworkLog

#: Its name among the launcher's children.
PROXY = "proxy-1"
_PATIENCE = 60.0
_RETRY_AFTER = 1.0


class Proxy:
    """Its process starts when a sandbox first needs it."""

    def __init__(self, launcher: Launcher, path: Path) -> None:
        self._launcher, self._path = launcher, path
        self._grants: dict[Slot, Grant] = {}
        #: The process that holds each slot's sockets.
        self._served_by: dict[Slot, Process] = {}
        self._starting = asyncio.Lock()
        self._ended = asyncio.Event()

    async def take_over(self, leased: Mapping[Slot, Grant]) -> None:
        """Keep what an earlier daemon's proxy does for the leased slots, and end the rest."""
        for slot, grant in leased.items():  # before any wait, in which a sandbox may end
            self._remember(slot, grant)
        if process := self._launcher.children.get(PROXY):
            self._watch(process)
            by_index = {slot.index: slot for slot in leased}
            with suppress(HostError):
                for index in (await self._call(process, Request("slots"))).slots:
                    if by_index.get(index) in self._grants:
                        self._served_by[by_index[index]] = process
                    else:
                        await self._call(process, Request("drop", index))
        if not self._served_by:
            await self._launcher.stop(PROXY)  # so that the next one runs this daemon's code
            self._ended.set()

    async def keep_running(self) -> None:
        """Give a new proxy the slots of one that has ended."""
        while True:
            await self._ended.wait()
            self._ended.clear()
            for slot in list(self._grants):
                try:
                    async with slot.wiring:
                        if slot in self._grants and not self._serving(slot):
                            await self.grant(slot, self._grants[slot])
                except HostError as error:
                    journal.log("error", "proxy_failed", str(error))
                    self._ended.set()
                    await asyncio.sleep(_RETRY_AFTER)

    async def grant(self, slot: Slot, grant: Grant) -> None:
        """Replace the slot's names. Connections to other names have ended when this returns."""
        request, process = Request("grant", slot.index, grant), self._serving(slot)
        if process or grant.hosts or slot in self._grants:
            self._remember(slot, grant)
        if process:
            await self._call(process, request)
        elif grant.hosts:
            assert slot.namespace
            process, namespace = await self._start(), await self._launcher.namespace(slot.namespace)
            with ExitStack() as stack:
                await self._call(process, request, await asyncio.to_thread(_listen, namespace, stack))
            self._served_by[slot] = process

    async def log(self, slot: Slot) -> NetworkLog:
        process = self._serving(slot)
        return (await self._call(process, Request("log", slot.index))).log if process else NetworkLog()

    def _remember(self, slot: Slot, grant: Grant) -> None:
        self._grants[slot], slot.leave_proxy = grant, partial(self._drop, slot)

    async def _drop(self, slot: Slot) -> None:
        if process := self._serving(slot):
            with suppress(HostError):  # then the process has ended, and its sockets with it
                await self._call(process, Request("drop", slot.index))
        del self._grants[slot]
        self._served_by.pop(slot, None)
        slot.leave_proxy = None

    def _serving(self, slot: Slot) -> Process | None:
        process = self._served_by.get(slot)
        return process if process and not process.ended.done() else None

    async def _start(self) -> Process:
        async with self._starting:
            if process := self._launcher.children.get(PROXY):
                return process
            self._path.unlink(missing_ok=True)
            search = [*sys.path, str(Path(__file__).parents[4])]
            code = f"import sys; sys.path[:] = {search!r}; import {__package__}.server as s; s.main()"
            argv = [sys.executable, "-I", "-S", "-c", code, str(self._path)]
            self._watch(process := await self._launcher.spawn(PROXY, argv))
            return process

    def _watch(self, process: Process) -> None:
        def ended(_: object) -> None:
            if any(grant.hosts for grant in self._grants.values()):
                journal.log("warning", "proxy_ended", f"the proxy for host names {process.ended.result()}")
                self._ended.set()

        process.ended.add_done_callback(ended)

    async def _call(self, process: Process, request: Request, sockets: Sequence[socket.socket] = ()) -> Reply:
        """A proxy that does not answer is killed, since it might go on allowing what it should not."""
        try:
            async with asyncio.timeout(_PATIENCE):
                with socket.socket(socket.AF_UNIX) as link:
                    link.setblocking(False)
                    while link.connect_ex(str(self._path)):  # it is still starting
                        if process.ended.done():
                            raise ConnectionError
                        await asyncio.sleep(0.02)
                    socket.send_fds(link, [b"\n"], [each.fileno() for each in sockets])
                    reader, writer = await asyncio.open_unix_connection(sock=link.dup())
                with closing(writer):
                    writer.write(encode(request))
                    writer.write_eof()
                    return decode(await reader.read(), Reply)
        except (OSError, ValueError):
            ending = await process.stop()
            raise HostError(f"the proxy for host names did not answer, and {ending}") from None


def _listen(namespace: Path, stack: ExitStack) -> list[socket.socket]:
    try:
        with inside(namespace):
            connections = stack.enter_context(socket.create_server((GATEWAY, PROXY_TCP_PORT)))
            queries = stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            queries.bind((GATEWAY, PROXY_DNS_PORT))
    except OSError as error:
        raise HostError(f"cannot make the proxy's sockets: {error}") from None
    return [connections, queries]
