"""Attach and exec take the connection over: raw stdin comes in, and output goes out in Docker's frames."""

import asyncio
import fcntl
import socket
import struct
import termios
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Protocol

from aiohttp import ClientResponse, web

from sandboxd.api.docker.calls import unsupported
from sandboxd.api.docker.peers import refusal
from sandboxd.api.siblings import TUNNEL_HEADER, Sibling
from sandboxd.api.upgrades import take_connection
from sandboxd.background import as_error
from sandboxd.errors import DaemonUnavailable, SandboxdError
from sandboxd.model.fleet import NODE_HEADER
from sandboxd.model.text import sendable
from sandboxd.service import OtherHost
from sandboxd.streams import PIECE, join

STDOUT, STDERR, _FAILURE = 1, 2, 3
# docker-py reads the reply's head through a buffer of this size and then reads the bare socket, so it loses
# any output that came with the head.
_PYTHONS_BUFFER = 8192
_HEAD_START = 0.02
_LINGER_SECONDS = 10.0


class Client(Protocol):
    async def read(self) -> bytes:
        """Empty at the end of stdin."""

    async def write(self, data: bytes) -> None: ...


def frame(stream: int, data: bytes, *, tty: bool) -> bytes:
    return data if tty or not data else struct.pack(">BxxxI", stream, len(data)) + data


def failure_frame(error: SandboxdError, *, tty: bool) -> bytes:
    """The CLI ends with it as an error. On a terminal there are no frames, and it is only shown."""
    return frame(_FAILURE, f"sandboxd: {sendable(str(error))}\r\n".encode(), tty=tty)


def content_type(*, tty: bool) -> str:
    return f"application/vnd.docker.{'raw' if tty else 'multiplexed'}-stream"


def is_relayed(request: web.Request) -> bool:
    return NODE_HEADER in request.headers


def is_cli(request: web.Request) -> bool:
    return request.headers.get("User-Agent", "").startswith("Docker-Client/")


def require_half_close(request: web.Request) -> None:
    """The CLI always ends its sending early, at which the event loop's TLS would drop all later output."""
    if request.secure and is_cli(request) and not is_relayed(request):
        raise unsupported("the CLI's exec and attach over TLS", "use the Unix socket, through ssh if need be")


async def serve(
    request: web.Request,
    output: Callable[[Client], Awaitable[None]],
    stdin: Callable[[Client], Awaitable[None]],
    *,
    tty: bool,
) -> web.StreamResponse:
    """The stream ends when `output` returns."""
    response = web.StreamResponse()
    async with (
        _Relayed.open(request, response) if is_relayed(request) else _Taken.open(request, tty)
    ) as client:
        feeder = asyncio.create_task(_quietly(stdin(client)))
        try:
            await output(client)
        except Exception as error:
            await _quietly(client.write(failure_frame(as_error(error), tty=tty)))
        finally:
            feeder.cancel()
    return response


async def relay(
    request: web.Request,
    host: OtherHost,
    target: str,
    body: bytes,
    *,
    tty: bool,
    on_cut: Callable[[SandboxdError], object] = lambda _: None,
) -> web.StreamResponse:
    """Between hosts it is one plain request, whose body is a line of JSON and then stdin."""
    taken: asyncio.Future[Client] = asyncio.get_running_loop().create_future()

    async def sent() -> AsyncIterator[bytes]:
        yield body + b"\n"
        client = await asyncio.shield(taken)  # aiohttp cancels this once the whole reply is in
        while data := await client.read():
            yield data

    async with host.exchange("POST", target, {}, sent(), patient=True) as reply:
        if not reply.ok:
            raise await refusal(reply)
        async with _Taken.open(request, tty) as client:
            taken.set_result(client)
            with suppress(OSError):  # the caller has hung up
                async for piece in _frames(reply, tty, on_cut):
                    await client.write(piece)
    return web.StreamResponse()


async def _frames(
    reply: ClientResponse, tty: bool, on_cut: Callable[[SandboxdError], object]
) -> AsyncIterator[bytes]:
    """Only whole ones, since a client would take a failure that follows half a frame for its other half."""
    content = reply.content
    try:
        while piece := await (content.readany() if tty else content.read(1)):
            if not tty:
                piece += await content.readexactly(7)
                piece += await content.readexactly(int.from_bytes(piece[4:]))
            yield piece
    except Exception:
        reply.close()  # which stops the reading of stdin
        on_cut(cut := DaemonUnavailable("the output was cut off between two hosts", "run it again"))
        yield failure_frame(cut, tty=tty)


async def tunnel(request: web.Request, body: bytes, sibling: Sibling) -> web.StreamResponse:
    """Between this daemon's processes, the rest of the connection goes byte for byte."""
    require_half_close(request)
    framing = (b"content-length", b"transfer-encoding")
    lines = [f"POST {request.rel_url.raw_path_qs} HTTP/1.1".encode(), b"Content-Length: %d" % len(body)]
    lines += [f"{TUNNEL_HEADER}: 1".encode()]
    lines += [name + b": " + value for name, value in request.raw_headers if name.lower() not in framing]
    with closing(await sibling.connect()) as far:
        await far.write(b"\r\n".join([*lines, b"", body]))
        head = await far.read()
        with closing(take_connection(request)) as near, suppress(OSError):
            await near.write(head)
            await asyncio.sleep(0 if is_cli(request) else _HEAD_START)
            await join(near, far)
    return web.StreamResponse()


async def _quietly(call: Awaitable[None]) -> None:
    with suppress(OSError, SandboxdError):
        await call


class _Relayed:
    def __init__(self, request: web.Request, response: web.StreamResponse) -> None:
        self.read, self.write = request.content.readany, response.write

    @staticmethod
    @asynccontextmanager
    async def open(request: web.Request, response: web.StreamResponse) -> AsyncIterator[Client]:
        response.force_close()
        await response.prepare(request)
        yield _Relayed(request, response)


class _Taken(asyncio.StreamReaderProtocol):
    """Stands in for aiohttp's protocol, which closes a connection as soon as its client stops sending."""

    def __init__(self, transport: asyncio.Transport, careful: bool) -> None:
        self._reader = asyncio.StreamReader(limit=PIECE)
        super().__init__(self._reader)
        self._http, self._socket, self._careful = transport.get_protocol(), transport, careful
        self._writer = asyncio.StreamWriter(transport, self, self._reader, asyncio.get_running_loop())
        self._began = asyncio.get_running_loop().time()
        transport.set_protocol(self)
        self.connection_made(transport)

    @staticmethod
    @asynccontextmanager
    async def open(request: web.Request, tty: bool) -> AsyncIterator[Client]:
        if not (transport := request.transport) or transport.is_closing():
            raise ConnectionResetError("the client has gone")
        careful = not is_cli(request)
        head = "HTTP/1.1 200 OK\r\n"
        if "Upgrade" in request.headers:
            head = "HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n"
        head += f"Content-Type: {content_type(tty=tty)}\r\n"
        if careful:
            head = (head + "X-Padding: ").ljust(_PYTHONS_BUFFER - 4, "-") + "\r\n"
        taken = _Taken(transport, careful)
        transport.write(head.encode() + b"\r\n")
        try:
            yield taken
            await taken._linger()
        finally:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._http.connection_lost(exc)

    async def read(self) -> bytes:
        return await self._reader.read(PIECE)

    async def write(self, data: bytes) -> None:
        if data and self._careful:
            await self._head_read()
            self._careful = False
        if self._socket.is_closing():  # uvloop would raise RuntimeError
            raise ConnectionResetError("the client has gone")
        self._writer.write(data)
        await self._writer.drain()

    async def _linger(self) -> None:
        """Closing with stdin unread would reset the connection, and the client would call that a failure."""
        if self._socket.can_write_eof() and not (self._socket.is_closing() or self._reader.at_eof()):
            self._socket.write_eof()
            await asyncio.sleep(0)  # for the reader before us to be cancelled
            with suppress(OSError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while await self.read():
                        pass

    async def _head_read(self) -> None:
        """A Unix socket tells. On TCP the head fills the client's buffer exactly, and gets a start too."""
        sock, pause = self._socket.get_extra_info("socket"), 0.0005
        if sock is None or sock.family != socket.AF_UNIX:
            await asyncio.sleep(self._began + _HEAD_START - asyncio.get_running_loop().time())
            return
        while not self._socket.is_closing() and any(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4))):
            await asyncio.sleep(pause := min(2 * pause, _HEAD_START))
