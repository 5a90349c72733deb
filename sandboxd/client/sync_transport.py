"""Blocking HTTP, with a pool of connections that threads share. None of its coroutines ever suspends."""

import http.client
import io
import os
import select
import socket
import ssl
import struct
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import suppress
from typing import Any

from sandboxd.client import silence as silences
from sandboxd.client.blocking import finish, iterate
from sandboxd.client.calls import CHUNK, Call, error_in
from sandboxd.client.endpoint import CONNECT_TIMEOUT, Endpoint, keep_alive
from sandboxd.client.silence import Silence, Stalled
from sandboxd.client.transport import NotSent, Transport, Upload

_HUNG_UP = (BrokenPipeError, ConnectionResetError, ssl.SSLEOFError, ssl.SSLZeroReturnError)


class BlockingTransport(Transport):
    def __init__(self, endpoint: Endpoint, retry_for: float) -> None:
        super().__init__(endpoint, retry_for)
        #: With the process that made each: a forked worker would read its parent's replies.
        self._idle: deque[tuple[int, socket.socket]] = deque()

    def __del__(self) -> None:
        # Nobody closes the client that comes with an unpickled sandbox.
        for _, connection in self._idle:
            connection.close()

    async def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[1].close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> threading.Thread:
        thread = threading.Thread(target=finish, args=(work,), name="sandboxd-client", daemon=True)
        thread.start()
        return thread

    async def _wait(self, spawned: threading.Thread, seconds: float) -> None:
        spawned.join(seconds)

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def _attempt(
        self, call: Call[Any], upload: Upload | None, silence: Silence
    ) -> AsyncGenerator[bytes, None]:
        endpoint, pid = self._endpoint, os.getpid()
        connection, reusable = self._reuse() or self._connect(), False
        exchange = http.client.HTTPConnection(endpoint.host, endpoint.port)
        exchange.default_port = 443 if endpoint.tls else 80
        exchange.sock = wire = _Wire(connection, silence)
        body = iterate(aiter(upload)) if upload else call.body
        try:
            try:
                exchange.request(
                    call.method, endpoint.prefix + call.target, body, endpoint.headers | call.headers
                )
            except _HUNG_UP:  # the daemon may have refused early, and its reply says why
                if upload and upload.error:
                    raise
            response = exchange.getresponse()
            wire.may_end = call.reply is not bytes and response.length is None and not response.chunked
            if response.status >= 300:
                raise error_in(response.status, response.read())
            while chunk := response.read1(CHUNK):
                yield chunk
            reusable = not response.will_close
        except (OSError, http.client.HTTPException) as error:
            if type(error) is TimeoutError and not error.errno:  # from the caller's handler of SIGALRM
                raise
            if type(error) is http.client.BadStatusLine:
                raise endpoint.foreign() from None
            raise endpoint.unreachable(error) from None
        finally:
            if reusable:
                self._idle.append((pid, connection))
            else:
                with connection, suppress(OSError):
                    if pid == os.getpid():  # a forked worker's copy would keep the daemon from seeing a close
                        connection.shutdown(socket.SHUT_RDWR)

    def _reuse(self) -> socket.socket | None:
        with suppress(IndexError):
            while True:
                pid, connection = self._idle.pop()
                # An idle connection is readable only once it is closed.
                if pid == os.getpid() and not _ready(connection, select.POLLIN, 0):
                    return connection
                connection.close()
        return None

    def _connect(self) -> socket.socket:
        endpoint, connection = self._endpoint, None
        try:
            if endpoint.socket_path:
                connection = socket.socket(socket.AF_UNIX)
                # Unlike settimeout, this waits for room in the listener's queue.
                limit = struct.pack("ll", int(CONNECT_TIMEOUT), 0)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
                connection.connect(endpoint.socket_path)
            else:
                tls = endpoint.tls_context if endpoint.tls else None
                connection = socket.create_connection((endpoint.host, endpoint.port), CONNECT_TIMEOUT)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                keep_alive(connection)
                connection = tls.wrap_socket(connection, server_hostname=endpoint.host) if tls else connection
        except OSError as error:
            if connection:
                connection.close()
            raise NotSent(error) from None
        connection.setblocking(False)
        self._has_connected = True
        return connection


class _Wire(io.RawIOBase):
    """A connection as http.client uses it for one exchange. It notices silence, and a reply that is cut."""

    def __init__(self, connection: socket.socket, silence: Silence) -> None:
        self._connection = connection
        self._silence = silence
        #: Set for JSON of no stated length, which shows by itself whether it is whole.
        self.may_end = False

    def makefile(self, _: str) -> io.BufferedReader:
        return io.BufferedReader(self)

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        """The connection is the transport's to close."""

    def readinto(self, buffer: Any) -> int:
        size = self._when_ready(self._connection.recv_into, buffer, select.POLLIN)
        if not (size or self.may_end):  # http.client would take it for the end of the headers or the body
            raise http.client.RemoteDisconnected("it closed the connection")
        return size

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._when_ready(self._connection.send, rest[:CHUNK], select.POLLOUT) :]

    def _when_ready(self, transfer: Callable[[Any], int], buffer: Any, event: int) -> int:
        while True:
            try:
                size = transfer(buffer)
            except ssl.SSLWantReadError:
                needs = select.POLLIN
            except ssl.SSLWantWriteError:
                needs = select.POLLOUT
            except BlockingIOError:
                needs = event
            else:
                self._silence.moved()
                return size
            if not _ready(self._connection, needs, silences.STEP) and self._silence.step():
                raise Stalled


def _ready(connection: socket.socket, event: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(connection, event)
    return bool(poll.poll(seconds * 1000))
