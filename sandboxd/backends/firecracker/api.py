"""Firecracker's control API. A restore needs one request, so an HTTP session would cost more than it does."""

import asyncio
import re
from collections.abc import Mapping
from typing import TypeVar

import msgspec

from sandboxd.errors import SandboxLost
from sandboxd.host.jail import Jail
from sandboxd.host.launcher.client import Process

T = TypeVar("T")

_MAX_REPLY = 1 << 16


class Refused(SandboxLost):
    """A request failed, and the VMM lives."""


def request(method: str, path: str, body: Mapping[str, object] | None) -> str:
    data = b"" if body is None else msgspec.json.encode(body)
    return f"{method} {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n{data.decode()}"


def check(answer: str, what: str) -> None:
    if not answer.startswith("HTTP/1.1 2"):
        head, _, fault = answer.partition("\r\n\r\n")
        raise Refused(f"Firecracker refused {what}: {fault or head}")


class Vmm:
    def __init__(self, jail: Jail, process: Process) -> None:
        self._jail = jail
        self._process = process

    async def get(self, path: str, reply: type[T]) -> T:
        try:
            return msgspec.json.decode(await self._request("GET", path, None), type=reply)
        except msgspec.DecodeError as error:
            raise Refused(f"Firecracker's answer to GET {path} makes no sense: {error}") from None

    async def put(self, path: str, body: Mapping[str, object]) -> None:
        await self._request("PUT", path, body)

    async def patch(self, path: str, body: Mapping[str, object]) -> None:
        await self._request("PATCH", path, body)

    async def _request(self, method: str, path: str, body: Mapping[str, object] | None) -> bytes:
        reader, writer = await self._connect()
        try:
            writer.write(request(method, path, body).encode())
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: *(\d{1,4})", head)
            content = await reader.readexactly(int(length[1]) if length else 0)
        except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            raise SandboxLost(f"Firecracker {await self._process.stop()}") from None
        finally:
            writer.close()
        check((head + content).decode(errors="replace"), f"{method} {path}")
        return content

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        while not self._process.ended.done():
            try:
                with self._jail.socket(Jail.API_SOCKET) as path:
                    return await asyncio.open_unix_connection(path, limit=_MAX_REPLY)
            except (FileNotFoundError, ConnectionRefusedError):
                await asyncio.sleep(0.02)
        raise SandboxLost(f"Firecracker {self._process.ended.result()}")
