"""Blocking HTTP, with a pool of connections that threads share. None of its coroutines ever suspends."""

import http.client
import os
import select
import socket
import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from sandboxd.client.blocking import iterate
from sandboxd.client.calls import CHUNK, Call, error_in
from sandboxd.client.endpoint import CONNECT_TIMEOUT, Endpoint, keep_alive
from sandboxd.client.transport import NotSent, Transport, Upload

_HUNG_UP = (BrokenPipeError, ConnectionResetError, ssl.SSLEOFError, ssl.SSLZeroReturnError)


class BlockingTransport(Transport):
    interruption = KeyboardInterrupt

    def __init__(self, endpoint: Endpoint, retry_for: float) -> None:
        super().__init__(endpoint, retry_for)
        self._idle: deque[http.client.HTTPConnection] = deque()
        self._pid = os.getpid()

    async def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def _attempt(self, call: Call[Any], upload: Upload | None) -> AsyncGenerator[bytes, None]:
        connection, reusable = self._reuse() or self._connect(), False
        body = iterate(aiter(upload)) if upload else call.body
        headers = self._endpoint.headers | call.headers
        try:
            try:
                connection.request(call.method, self._endpoint.prefix + call.target, body, headers)
            except _HUNG_UP:  # the daemon may have refused early, and its reply says why
                if upload and upload.error:
                    raise
            response = connection.getresponse()
            if response.status >= 300:
                raise error_in(response.status, response.read())
            while chunk := response.read1(CHUNK):
                yield chunk
            if response.length:  # read1 takes an early end for the end
                raise http.client.IncompleteRead(b"", response.length)
            response.read()
            reusable = not response.will_close
        except (OSError, http.client.HTTPException) as error:
            if type(error) is http.client.BadStatusLine and not "HTTP/".startswith(error.args[0][:5]):
                raise self._endpoint.foreign() from None
            raise self._endpoint.unreachable(error) from None
        finally:
            if reusable:
                self._idle.append(connection)
            else:
                connection.close()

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
        except OSError as error:
            connection.close()
            raise NotSent(endpoint.unreachable(error)) from None
        connection.sock.settimeout(None)
        self._has_connected = True
        return connection
