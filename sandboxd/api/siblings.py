"""Pass a request to the daemon's process that must serve it. It arrives there as it arrived here."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from yarl import URL

from sandboxd.config import Config
from sandboxd.errors import DaemonUnavailable
from sandboxd.model.ports import LONGEST_HEADER
from sandboxd.model.roster import MAIN, Roster
from sandboxd.service import Body
from sandboxd.streams import SocketStream, Stream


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


def _restarting() -> DaemonUnavailable:
    return DaemonUnavailable("one of the daemon's processes is restarting")
