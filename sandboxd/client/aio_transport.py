"""HTTP on asyncio."""

import asyncio
import os
import socket
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from yarl import URL

from sandboxd.client import silence as silences
from sandboxd.client.blocking import finish
from sandboxd.client.calls import CHUNK, Call, T, error_in
from sandboxd.client.endpoint import CONNECT_TIMEOUT, Endpoint, keep_alive
from sandboxd.client.silence import Silence, Stalled
from sandboxd.client.transport import CLEAN_UP_WAIT, NotSent, Transport, Upload

# A connection for each waiting call: any bound would let queued creates block the destroys they wait for.
_NO_LIMIT = 0


@dataclass(eq=False)
class _Pool:
    """The connections of one event loop, and its probes and clean-ups."""

    session: aiohttp.ClientSession
    tasks: set[asyncio.Task[None]]
    lifetime: AsyncGenerator[None, None]
    #: The tasks that `close` waits for.
    clean_ups: weakref.WeakSet[asyncio.Task[None]] = field(default_factory=weakref.WeakSet)


# A forked worker shares its parent's epoll. Collecting a pool there would unregister the parent's sockets.
_POOLS: weakref.WeakSet[_Pool] = weakref.WeakSet()
_INHERITED: list[_Pool] = []
os.register_at_fork(after_in_child=lambda: _INHERITED.extend(_POOLS))


class AsyncTransport(Transport):
    def __init__(self, endpoint: Endpoint, retry_for: float) -> None:
        super().__init__(endpoint, retry_for)
        scheme = "https" if endpoint.tls else "http"
        self._base = str(URL.build(scheme=scheme, host=endpoint.host, port=endpoint.port)) + endpoint.prefix
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop], _Pool] = {}

    async def close(self) -> None:
        """Of this event loop. Another loop's connections are closed when that loop ends."""
        key = os.getpid(), asyncio.get_running_loop()
        if (pool := self._pools.get(key)) and (clean_ups := pool.tasks.intersection(pool.clean_ups)):
            await asyncio.wait(clean_ups, timeout=CLEAN_UP_WAIT)
        if pool := self._pools.pop(key, None):
            await pool.lifetime.aclose()
        await self._forget_closed_loops()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        tasks = self._pool().tasks
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(tasks.discard)
        return task

    async def _wait(self, spawned: asyncio.Task[None], seconds: float) -> None:
        self._pool().clean_ups.add(spawned)
        await asyncio.wait([spawned], timeout=seconds)

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def _attempt(
        self, call: Call[Any], upload: Upload | None, silence: Silence
    ) -> AsyncGenerator[bytes, None]:
        if len(self._pools) > 1:
            await self._forget_closed_loops()
        if call.body and len(call.body) > 1 << 20:  # aiohttp warns of large bodies unless they are streamed
            upload = Upload([call.body], self._read)
        request = self._pool().session.request(
            call.method,
            URL(self._base + call.target, encoded=True),
            data=_Progress(upload, silence) if upload else call.body,
            headers=call.headers,
            allow_redirects=False,
        )
        try:
            async with await _unless_stalled(request, silence) as response:
                self._has_connected = True
                if response.status >= 300:
                    raise error_in(response.status, await _unless_stalled(response.read(), silence))
                body = response.content
                while chunk := body.read_nowait() or (
                    not body.at_eof() and await _unless_stalled(body.readany(), silence)
                ):
                    yield chunk
                if call.reply is bytes and not _has_length(response):
                    raise self._endpoint.cut_short()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise NotSent(error) from None
        except aiohttp.ClientResponseError:
            raise self._endpoint.foreign() from None
        except (aiohttp.ClientError, OSError) as error:
            self._has_connected = True
            raise self._endpoint.unreachable(error) from None

    def _pool(self) -> _Pool:
        if (key := (os.getpid(), asyncio.get_running_loop())) not in self._pools:
            session = open_session(self._endpoint)
            tasks: set[asyncio.Task[None]] = set()
            self._pools[key] = pool = _Pool(session, tasks, _lifetime(session, tasks))
            finish(pool.lifetime.asend(None))
            _POOLS.add(pool)
        return self._pools[key]

    async def _forget_closed_loops(self) -> None:
        for pid, loop in list(self._pools):
            if loop.is_closed() and (pool := self._pools.pop((pid, loop), None)):
                pool.tasks.clear()
                await pool.lifetime.aclose()


def open_session(endpoint: Endpoint) -> aiohttp.ClientSession:
    tls = endpoint.tls_context if endpoint.tls else True
    return aiohttp.ClientSession(
        connector=(
            aiohttp.UnixConnector(endpoint.socket_path, limit=_NO_LIMIT)
            if endpoint.socket_path
            else aiohttp.TCPConnector(limit=_NO_LIMIT, socket_factory=tcp_socket, ssl=tls)
        ),
        headers=endpoint.headers,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def _lifetime(
    session: aiohttp.ClientSession, tasks: set[asyncio.Task[None]]
) -> AsyncGenerator[None, None]:
    """An event loop closes its async generators when it ends, or when they are collected."""
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await session.close()


async def _unless_stalled(waiting: Awaitable[T], silence: Silence) -> T:
    loop, scope = asyncio.get_running_loop(), asyncio.timeout(None)
    timer: asyncio.TimerHandle

    def step() -> None:
        nonlocal timer
        if silence.step():
            scope.reschedule(0)
        else:
            timer = loop.call_later(silences.STEP, step)

    timer = loop.call_later(silences.STEP, step)
    try:
        async with scope:
            return await waiting
    except TimeoutError:
        if scope.expired():
            raise Stalled from None
        raise
    finally:
        timer.cancel()


@dataclass
class _Progress:
    """An upload that is moving is no silence."""

    upload: Upload
    silence: Silence

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self.upload:
            for start in range(0, len(chunk), CHUNK):
                self.silence.moved()
                yield chunk[start : start + CHUNK]


def _has_length(response: aiohttp.ClientResponse) -> bool:
    """Without a length or chunks, the end of a file looks like a broken connection."""
    return (
        response.status == 204
        or "Content-Length" in response.headers
        or "Transfer-Encoding" in response.headers
    )


def tcp_socket(address: tuple[Any, ...]) -> socket.socket:
    connection = socket.socket(*address[:3])
    keep_alive(connection)
    return connection
