"""The name that the proxy finds in what a guest sends, and what it passes on."""

import asyncio
import socket
import ssl
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.host.net.proxy.log import Log
from sandboxd.host.net.proxy.names import Refused
from sandboxd.host.net.proxy.protocols import OtherName, read_opening
from tests.support.web_server import Handler

CLIENT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
CLIENT.check_hostname = False
GET = b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: a.test\r\n"
OTHER = b"GET / HTTP/1.1\r\nHost: b.test\r\n\r\n"


def hello(name):
    sent = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        CLIENT.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


class Pieces:
    def __init__(self, data, size):
        self.pieces = (data[start : start + size] for start in range(0, len(data), size))

    async def read(self, _):
        return next(self.pieces, b"")


def through(data, size=1 << 16):
    """The name, what the server would get, and what ended that early."""

    async def run():
        name, passed = None, b""
        try:
            name = (opening := await read_opening(Pieces(data, size))).name
            async for piece in opening.stream:
                passed += piece
        except (Refused, OtherName) as error:
            return name, passed, str(error)
        return name, passed, None

    return asyncio.run(run())


@settings(max_examples=25)
@given(st.integers(1, 600), st.integers(1, 200))
def test_a_hello_is_read_however_it_is_cut(size, cut):
    head, message = hello("A.Test")[:3], hello("A.Test")[5:]
    records = b"".join(head + len(part).to_bytes(2) + part for part in (message[:cut], message[cut:]))
    assert through(records + b"more", size) == ("a.test", records + b"more", None)


@settings(max_examples=25)
@given(st.integers(1, 200))
def test_a_body_is_not_taken_for_a_request(size):
    data = GET + POST + b"Content-Length: %d\r\n\r\n" % len(OTHER) + OTHER + GET
    assert through(data, size) == ("a.test", data, None)
    assert through(data + OTHER, size) == ("a.test", data, "b.test")


def test_a_server_that_ignores_the_body_of_a_get_does_not_serve_it():
    head = b"GET / HTTP/1.1\r\nHost: a.test\r\nConnection: keep-alive\r\nContent-Length: %d\r\n\r\n"
    near, far = socket.socketpair()
    with near, far:
        near.sendall(through(GET + head % len(OTHER) + OTHER)[1])
        near.shutdown(socket.SHUT_WR)
        Handler(far, None, None)
        replies = near.recv(1 << 16)
    assert (replies.count(b"a.test"), replies.count(b"b.test")) == (2, 0)


def test_a_request_is_passed_on_as_it_was_understood():
    head = POST.replace(b"a.test", b"A.test.:80") + b"Transfer-Encoding: chunked\r\n"
    sent = head + b"Upgrade: h2c\n\n2;odd\r\nhi\r\n0\r\nHost: b.test\r\n\r\n"
    assert through(sent) == ("a.test", head + b"\r\n2\r\nhi\r\n0\r\n\r\n", None)


@pytest.mark.parametrize(
    "data",
    [
        hello(None),
        hello("a.test")[:-1],
        b"",
        b"SSH-2.0-client\r\n",
        b"GET / HTTP/1.0\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
        b"CONNECT b.test:80 HTTP/1.1\r\nHost: a.test\r\n\r\n",
        POST + b"Host: b.test\r\n\r\n",
        POST + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Long: " + b"x" * 200_000 + b"\r\n\r\n",
    ],
    ids=lambda data: str(len(data)),
)
def test_what_names_no_host_plainly_is_refused(data):
    name, passed, refusal = through(data)
    assert (name, passed) == (None, b"") and refusal


def test_the_log_is_bounded_and_printable():
    log = Log()
    for number in (*range(2000), 0):
        log.add(f"{number}\x1b" + "x" * 999, 80, "http", False)
    read = log.read()
    assert (len(read.attempts), read.truncated, read.attempts[0].count) == (1024, True, 2)
    assert read.attempts[0].host == "0\\x1b" + "x" * 251
