"""Find the name that a guest's connection is for: in TLS's first message, or in each HTTP request."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

import h11

from sandboxd.host.net.proxy.names import Refused

_CHUNK = 256 << 10
_LONGEST_HEAD = 64 << 10
_TLS_HANDSHAKE = b"\x16"


@dataclass(frozen=True)
class Opening:
    """`stream` is all that the guest sends, from its first byte. It raises `OtherName` or `Refused`."""

    protocol: str
    name: str
    stream: AsyncIterator[bytes]


class OtherName(Exception):
    """A later request on a connection names another host than the first did."""

    def __init__(self, name: str) -> None:
        self.name = name


async def read_opening(reader: asyncio.StreamReader) -> Opening:
    if not (data := await reader.read(_LONGEST_HEAD)):
        raise Refused("it sent nothing")
    if data.startswith(_TLS_HANDSHAKE):
        name, data = await _read_hello(reader, data)
        return Opening("tls", name, unchanged(reader, data))
    parser = _parser(data)
    request = await _next(parser, reader)
    assert isinstance(request, h11.Request)
    return Opening("http", _host(request), _requests(reader, parser, request))


def _plain(name: str) -> str:
    return name.lower().removesuffix(".")


class _Named(ssl.SSLObject):
    wanted: str | None = None


def _note_name(session: ssl.SSLObject, name: str | None, _: object) -> int:
    assert isinstance(session, _Named)
    session.wanted = name
    return ssl.ALERT_DESCRIPTION_ACCESS_DENIED


# OpenSSL reads the message as a server would, and is stopped once it has the name.
_HELLO_READER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_HELLO_READER.sslobject_class = _Named
_HELLO_READER.sni_callback = _note_name


async def _read_hello(reader: asyncio.StreamReader, data: bytes) -> tuple[str, bytes]:
    incoming, received = ssl.MemoryBIO(), bytearray()
    session = _HELLO_READER.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    assert isinstance(session, _Named)
    with suppress(ssl.SSLError):
        while data and len(received) < _LONGEST_HEAD:
            received += data
            incoming.write(data)
            with suppress(ssl.SSLWantReadError):
                session.do_handshake()
            data = await reader.read(_LONGEST_HEAD)
    if not session.wanted:
        raise Refused("TLS without a server name")
    return _plain(session.wanted), bytes(received)


async def unchanged(reader: asyncio.StreamReader, first: bytes = b"") -> AsyncIterator[bytes]:
    if first:
        yield first
    while data := await reader.read(_CHUNK):
        yield data


def _parser(data: bytes) -> h11.Connection:
    """For one request. Replies pass unread, so a parser never learns that its request was answered."""
    parser = h11.Connection(h11.SERVER, _LONGEST_HEAD)
    parser.receive_data(data)
    return parser


async def _next(parser: h11.Connection, reader: asyncio.StreamReader) -> object:
    await asyncio.sleep(0)  # a buffer full of tiny chunks must not hold up the other guests
    try:
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await reader.read(_CHUNK))
    except h11.RemoteProtocolError:
        raise Refused("neither TLS nor HTTP/1") from None
    return event


def _host(request: h11.Request) -> str:
    headers = dict(request.headers)
    # A server would put a name in the request's first line before the header's.
    if request.method == b"CONNECT" or not request.target.startswith(b"/"):
        raise Refused("a request for a proxy")
    # Here the server and the proxy might differ on where the next request begins.
    if b"transfer-encoding" in headers and (b"content-length" in headers or request.http_version != b"1.1"):
        raise Refused("a request of unclear length")
    if b"host" not in headers:
        raise Refused("HTTP without a host name")
    return _plain(re.sub(r":[0-9]+$", "", headers[b"host"].decode("latin-1")))


def _head(request: h11.Request) -> bytes:
    headers = dict(request.headers)
    # After an upgrade the proxy could check nothing, so the server is not asked for one.
    fields = [pair for pair in request.headers.raw_items() if pair[0].lower() != b"upgrade"]
    has_body = b"transfer-encoding" in headers or headers.get(b"content-length", b"0") != b"0"
    # A server that expects no body may read it as its next request, for any name.
    if has_body and request.method not in (b"POST", b"PUT", b"PATCH"):
        fields = [pair for pair in fields if pair[0].lower() != b"connection"] + [(b"Connection", b"close")]
    first = b"%s %s HTTP/%s\r\n" % (request.method, request.target, request.http_version)
    return first + b"".join(b"%s: %s\r\n" % pair for pair in fields) + b"\r\n"


async def _requests(
    reader: asyncio.StreamReader, parser: h11.Connection, request: h11.Request
) -> AsyncIterator[bytes]:
    """Each is written anew from its parts, so that the server sees what was checked and nothing else."""
    name = _host(request)
    while True:
        yield _head(request)
        chunked = b"transfer-encoding" in dict(request.headers)
        while isinstance(part := await _next(parser, reader), h11.Data):
            yield b"%x\r\n%s\r\n" % (len(part.data), part.data) if chunked else bytes(part.data)
        if chunked:
            yield b"0\r\n\r\n"
        parser = _parser(parser.trailing_data[0] or await reader.read(_CHUNK))
        if not isinstance(following := await _next(parser, reader), h11.Request):
            return
        request = following
        if _host(request) != name:
            raise OtherName(_host(request))
