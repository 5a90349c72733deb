"""Firecracker's control API. A restore needs one request, so an HTTP session would cost more than it does."""

import asyncio
import re
from collections.abc import Mapping

import msgspec

from sandboxd.backends.firecracker.jail import Jail
from sandboxd.errors import SandboxLost
from sandboxd.host.launcher.client import Process

_MAX_REPLY = 1 << 16


class Refused(SandboxLost):
    """A request failed, and the VMM lives."""


class Vmm:
    def __init__(self, jail: Jail, process: Process) -> None:
        self._jail = jail
        self._process = process
        self._connection: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def wait_until_listening(self) -> None:
        """The next request uses the connection that this makes."""
        self._connection = await self._connect()

    async def put(self, path: str, body: Mapping[str, object]) -> None:
        await self._request("PUT", path, body)

    async def patch(self, path: str, body: Mapping[str, object]) -> None:
        await self._request("PATCH", path, body)

    async def _request(self, method: str, path: str, body: Mapping[str, object]) -> None:
        data = msgspec.json.encode(body)
        reader, writer = self._connection or await self._connect()
        self._connection = None
        try:
            writer.write(f"{method} {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"HTTP/1.1 2"):
                return
            length = re.search(rb"(?i)content-length: *(\d{1,4})", head)
            fault = await reader.readexactly(int(length[1])) if length else head
        except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            raise SandboxLost(f"Firecracker {await self._process.stop()}") from None
        finally:
            writer.close()
        raise Refused(f"Firecracker refused {method} {path}: {fault.decode(errors='replace')}")

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        # Firecracker signals nothing when it listens. Short steps at first keep a fast host fast.
        delay = 0.001
        while not self._process.ended.done():
            try:
                with self._jail.socket(Jail.API_SOCKET) as path:
                    return await asyncio.open_unix_connection(path, limit=_MAX_REPLY)
            except (FileNotFoundError, ConnectionRefusedError):
                await asyncio.sleep(delay)
                delay = min(delay * 1.5, 0.025)
        raise SandboxLost(f"Firecracker {self._process.ended.result()}")
