"""Blocking HTTP, with a pool of connections that threads share."""

import http.client
import os
import select
import socket
import ssl
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from sandboxd.client.calls import Call, error_in
from sandboxd.client.endpoint import CONNECT_TIMEOUT, Endpoint, Retries, keep_alive
from sandboxd.client.handles import CHUNK
from sandboxd.errors import DaemonUnavailable

T = TypeVar("T")
_HUNG_UP = (BrokenPipeError, ConnectionResetError, ssl.SSLEOFError, ssl.SSLZeroReturnError)


class Transport:
    def __init__(self, endpoint: Endpoint, retry_for: float) -> None:
        self._endpoint = endpoint
        self._retry_for = retry_for
        self._idle: deque[http.client.HTTPConnection] = deque()
        self._pid = os.getpid()
        # Until then a failure more likely means a wrong address than a restart, and is reported at once.
        self._has_connected = False

    def send(self, call: Call[T], chunks: Iterable[bytes] | None = None) -> T:
        retries = Retries(self._retry_for)
        while True:
            began = time.monotonic()
            try:
                with self._exchange(call, chunks, retries) as response, self._network():
                    data = response.read()
                return call.decode(response.status, data)
            except DaemonUnavailable:
                delay = retries.next_delay(began) if call.repeatable and self._has_connected else None
                if delay is None:
                    raise
                call = replace(call, first_try=False)
                time.sleep(delay)

    def receive(self, call: Call[T]) -> Iterator[bytes]:
        """The reply's body in pieces. One that is cut short raises."""
        with self._exchange(call, None, Retries(self._retry_for)) as response, self._network():
            if response.status >= 300:
                raise error_in(response.status, response.read())
            while chunk := response.read1(CHUNK):
                yield chunk
            if response.length:  # read1 takes an early end for the end
                raise http.client.IncompleteRead(b"", response.length)
            response.read()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def _network(self) -> Iterator[None]:
        try:
            yield
        except (OSError, http.client.HTTPException) as error:
            if type(error) is http.client.BadStatusLine and not "HTTP/".startswith(error.args[0][:5]):
                raise self._endpoint.foreign() from None
            raise self._endpoint.unreachable(error) from None

    @contextmanager
    def _exchange(
        self, call: Call[T], chunks: Iterable[bytes] | None, retries: Retries
    ) -> Iterator[http.client.HTTPResponse]:
        with self._network():
            connection = self._reuse() or self._connect_patiently(call, retries)
        try:
            self._request(connection, call, chunks)
            with self._network():
                response = connection.getresponse()
            yield response
        except BaseException:
            connection.close()
            raise
        # After a refusal the daemon may not have read the whole body.
        if response.will_close or response.status >= 300:
            connection.close()
        else:
            self._idle.append(connection)

    def _request(
        self, connection: http.client.HTTPConnection, call: Call[T], chunks: Iterable[bytes] | None
    ) -> None:
        headers = {**self._endpoint.headers, **call.headers}
        if chunks is not None:
            headers["Transfer-Encoding"] = "chunked"
        # On a broken pipe the daemon may have refused early, and its reply says why.
        with self._network(), suppress(*_HUNG_UP):
            connection.request(call.method, self._endpoint.prefix + call.target, call.body, headers)
        if chunks is None:
            return
        for chunk in filter(None, chunks):  # outside _network: the caller's own errors stay its own
            if not self._send_chunk(connection, chunk):
                return
        self._send_chunk(connection, b"")

    def _send_chunk(self, connection: http.client.HTTPConnection, chunk: bytes) -> bool:
        with self._network(), suppress(*_HUNG_UP):
            connection.send(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            return True
        return False

    def _reuse(self) -> http.client.HTTPConnection | None:
        if self._pid != os.getpid():  # a forked worker would read its parent's replies
            self._pid, self._idle = os.getpid(), deque()
        with suppress(IndexError):
            while True:
                connection = self._idle.pop()
                poll = select.poll()
                poll.register(connection.sock, select.POLLIN)
                if not poll.poll(0):  # an idle connection is readable only once it is closed
                    return connection
                connection.close()
        return None

    def _connect_patiently(self, call: Call[T], retries: Retries) -> http.client.HTTPConnection:
        while True:
            try:
                return self._connect()
            except OSError:
                delay = retries.next_delay(time.monotonic()) if call.patient and self._has_connected else None
                if delay is None:
                    raise
                time.sleep(delay)

    def _connect(self) -> http.client.HTTPConnection:
        endpoint = self._endpoint
        connection = (
            http.client.HTTPSConnection(
                endpoint.host, endpoint.port, timeout=CONNECT_TIMEOUT, context=endpoint.tls_context
            )
            if endpoint.tls
            else http.client.HTTPConnection(endpoint.host, endpoint.port, timeout=CONNECT_TIMEOUT)
        )
        try:
            if endpoint.socket_path:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.connect(endpoint.socket_path)
            else:
                connection.connect()
                keep_alive(connection.sock)
        except BaseException:
            connection.close()
            raise
        connection.sock.settimeout(None)
        self._has_connected = True
        return connection
