"""A local port that leads to one in a sandbox. It goes through the API, so it needs no network policy."""

import asyncio
import socket
import threading
from contextlib import closing, suppress
from typing import Self

from sandboxd.client.endpoint import Endpoint
from sandboxd.errors import InvalidRequest, SandboxdError
from sandboxd.streams import PIECE, SocketStream, join

# What is on its way to the daemon is lost if the tunnel closes before the daemon says that it has all.
_LAST_WORDS = 600.0


class Forward:
    """Serves on a thread of its own until it is closed. `error` says why the last connection failed."""

    def __init__(self, endpoint: Endpoint, sandbox_path: str, port: int, local_port: int, host: str) -> None:
        if not (0 < port < 65536 and 0 <= local_port < 65536):
            raise InvalidRequest(
                f"there is no port {local_port if 0 < port < 65536 else port}", "use 1 to 65535"
            )
        self.error: str | None = None
        self._endpoint = endpoint
        self._url = f"{endpoint.base_url}{sandbox_path}/tunnel?port={port}"
        listener = socket.create_server((host, local_port), backlog=socket.SOMAXCONN)
        self.host, self.port = listener.getsockname()
        self._loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(RuntimeError):  # closed before
            self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._listen(listener))

    async def _listen(self, listener: socket.socket) -> None:
        # aiohttp is slow to import, and the blocking client needs it nowhere else.
        import aiohttp

        from sandboxd.client.aio_transport import open_session
        from sandboxd.websocket import WebSocketStream

        async def serve(local: SocketStream) -> None:
            with closing(local):
                try:
                    async with session.ws_connect(self._url, timeout=patience) as tunnel:
                        try:
                            await join(local, WebSocketStream(tunnel), raise_broken=True)
                        except SandboxdError as error:
                            self.error = str(error)
                except aiohttp.WSServerHandshakeError as error:
                    self.error = f"sandboxd at {self._endpoint.url} refused the tunnel (HTTP {error.status})"
                except (aiohttp.ClientError, OSError) as error:
                    self.error = str(self._endpoint.unreachable(error))

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            serving.add(task := asyncio.create_task(serve(SocketStream(reader, writer))))
            task.add_done_callback(serving.discard)

        serving: set[asyncio.Task[None]] = set()
        patience = aiohttp.ClientWSTimeout(ws_close=_LAST_WORDS)
        async with open_session(self._endpoint) as session:
            server = await asyncio.start_server(accept, sock=listener, limit=PIECE, backlog=socket.SOMAXCONN)
            with closing(server):
                await self._closed.wait()
