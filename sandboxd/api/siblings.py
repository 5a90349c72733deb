"""Pass a request to the daemon's process that must serve it. It arrives there as it arrived here."""

import asyncio
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from sandboxd.config import Config
from sandboxd.errors import DaemonUnavailable
from sandboxd.model.ports import LONGEST_HEADER
from sandboxd.model.roster import MAIN, Roster
from sandboxd.service import Body
from sandboxd.streams import SocketStream, Stream

#: On a request whose connection goes on byte for byte, so that a caller cannot tell its end from a cut.
TUNNEL_HEADER = "Sandboxd-Tunnel"
_CREDENTIALS = struct.Struct("iII")
# A dying process closes its sockets before it is known to be dead.
_WATCH_AFTER_SECONDS = 0.1


def inner_socket(config: Config, process: int, name: str) -> Path:
    """Where a process listens for the daemon's others."""
    return Roster(me=process).own(config.runtime_dir) / f"{name}.sock"


def passed(trusted: bool) -> str:
    """The name of the listener for what others pass on. Requests from TCP show their token there too."""
    return "via-unix" if trusted else "via-tcp"


class Sibling:
    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._session = aiohttp.ClientSession(
            # Any bound would let waiting commands block the kills that they wait for.
            connector=aiohttp.UnixConnector(self._path, limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_field_size=LONGEST_HEADER,
        )

    @asynccontextmanager
    async def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: Body, *, patient: bool
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A process that is starting again has its socket already, so the call waits for it."""
        url = URL(f"http://localhost{target}", encoded=True)
        try:
            async with self._session.request(
                method, url, headers=headers, data=body, allow_redirects=False
            ) as reply:
                yield reply
        except (aiohttp.ClientError, OSError):
            raise _restarting() from None

    async def connect(self) -> Stream:
        try:
            return SocketStream(*await asyncio.open_unix_connection(self._path))
        except OSError:
            raise _restarting() from None

    async def close(self) -> None:
        await self._session.close()


class Siblings:
    def __init__(self, config: Config, roster: Roster) -> None:
        self._roster = roster
        # A fleet's creates are placed by the main process.
        self._for_any = MAIN if config.fleet.enabled else roster.me
        self._all = {
            (number, trusted): Sibling(inner_socket(config, number, passed(trusted)))
            for number in (MAIN, *roster.workers)
            for trusted in (False, True)
            if number != roster.me
        }

    def serving(self, sandbox_id: str | None, anywhere: bool, trusted: bool) -> Sibling | None:
        """None is this process."""
        number = (
            self._roster.owner(sandbox_id) if sandbox_id is not None else self._for_any if anywhere else MAIN
        )
        return self._all.get((number, trusted))

    async def aclose(self) -> None:
        for sibling in self._all.values():
            await sibling.close()


@contextmanager
def watching_tunnel(request: web.Request, on_death: Callable[[], object]) -> Iterator[None]:
    """If the request came through a tunnel. To its handler, that process's death looks like a hang-up."""
    sock = request.get_extra_info("socket")
    if TUNNEL_HEADER not in request.headers or sock is None or sock.family != socket.AF_UNIX:
        yield
        return
    pid = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[0]
    loop, pidfd = asyncio.get_running_loop(), os.pidfd_open(pid)

    def died() -> None:
        loop.remove_reader(pidfd)
        on_death()

    def stop() -> None:
        loop.remove_reader(pidfd)
        os.close(pidfd)

    loop.add_reader(pidfd, died)
    try:
        yield
    finally:
        loop.call_later(_WATCH_AFTER_SECONDS, stop)


def _restarting() -> DaemonUnavailable:
    return DaemonUnavailable("one of the daemon's processes is restarting")
