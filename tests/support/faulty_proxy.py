"""Stands between one caller and a daemon, and spoils one reply when told to."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

_HEAD = 120


@dataclass
class Fault:
    """For the first reply to a request that has `request` in its first line.

    `share` of the reply's head, or over 1 of the rest, goes through. Then the reply stalls for `seconds`,
    or is cut where that is None.
    """

    request: bytes
    share: float
    seconds: float | None
    struck: bool = False

    def position(self, size):
        head = min(_HEAD, size - 1)
        return int(head * self.share if self.share <= 1 else head + (size - 1 - head) * (self.share - 1))


class FaultyProxy:
    def __init__(self, target):
        self.url = self.fault = None
        self._target = urlsplit(target)
        self._tasks = set()

    @asynccontextmanager
    async def listening(self):
        async with await asyncio.start_server(self._accept, "127.0.0.1") as server:
            self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            try:
                yield self
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)

    def _accept(self, reader, writer):
        self._tasks.add(task := asyncio.create_task(self._relay(reader, writer)))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _relay(self, from_caller, to_caller):
        target, fault = self._target, None
        if target.scheme == "unix":
            from_daemon, to_daemon = await asyncio.open_unix_connection(target.path)
        else:
            from_daemon, to_daemon = await asyncio.open_connection(target.hostname, target.port)

        async def requests():
            nonlocal fault
            with suppress(ConnectionError):
                while data := await from_caller.read(1 << 18):
                    if self.fault and self.fault.request in data[:200].partition(b"\r\n")[0]:
                        fault = self.fault
                    to_daemon.write(data)
                    await to_daemon.drain()

        async def replies():
            nonlocal fault
            with suppress(ConnectionError):
                while data := await from_daemon.read(1 << 18):
                    if (now := fault) and not now.struck:
                        fault, now.struck, position = None, True, now.position(len(data))
                        to_caller.write(data[:position])
                        if now.seconds is None:
                            return
                        await asyncio.sleep(now.seconds)
                        data = data[position:]
                    to_caller.write(data)
                    await to_caller.drain()

        directions = [asyncio.create_task(direction()) for direction in (requests, replies)]
        try:
            await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for direction in directions:
                direction.cancel()
            to_daemon.close()
