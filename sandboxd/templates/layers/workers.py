"""The processes that run `program`. One stays for a while after its job: starting Python takes several times
as long as converting a small layer. It only forks, so nothing of one layer reaches the next.
"""

import asyncio
import marshal
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from sandboxd.host.launcher.client import Launcher, Process
from sandboxd.templates.layers import program
from sandboxd.templates.layers.limits import Failure

_FIRST_STAYS, _OTHERS_STAY = 600.0, 5.0


class Pipe:
    """For a child of the launcher, which passes on no descriptors. The child opens an end by its path."""

    def __init__(self, closing: ExitStack) -> None:
        reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.reading = closing.enter_context(open(reading, "rb", buffering=0))  # noqa: SIM115
        self.writing = closing.enter_context(open(writing, "wb", buffering=0))  # noqa: SIM115
        self.path = f"/proc/{os.getpid()}/fd/{reading}"

    async def write(self, data: bytes, ended: asyncio.Future[Any]) -> None:
        """Gives up once the other side has `ended`."""
        loop, rest = asyncio.get_running_loop(), memoryview(data)
        while rest and not ended.done():
            if written := self.writing.write(rest):
                rest = rest[written:]
            else:
                await _ready(loop.add_writer, loop.remove_writer, self.writing.fileno(), ended)

    async def read(self, ended: asyncio.Future[Any]) -> bytes:
        """One short message, or nothing once the other side has `ended`."""
        loop = asyncio.get_running_loop()
        await _ready(loop.add_reader, loop.remove_reader, self.reading.fileno(), ended)
        return self.reading.read(program.LONGEST_REPLY) or b""


async def _ready(
    add: Callable[..., object], remove: Callable[[int], object], descriptor: int, ended: asyncio.Future[Any]
) -> None:
    ready = asyncio.get_running_loop().create_future()
    add(descriptor, ready.cancel)  # unlike a result, that can be repeated
    try:
        await asyncio.wait([ready, ended], return_when=asyncio.FIRST_COMPLETED)
    finally:
        remove(descriptor)


class _Worker:
    """It ends when its pipes are closed, and so with the daemon."""

    def __init__(self) -> None:
        self.name = f"helper-converter-{secrets.token_hex(4)}"
        self.pipes = ExitStack()
        self.requests, self.replies = Pipe(self.pipes), Pipe(self.pipes)


class Workers:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._idle: dict[_Worker, asyncio.TimerHandle] = {}

    async def run(self, arguments: Sequence[str]) -> tuple[int, str]:
        """Run `program.main`. Returns 0, or the status and the text of its failure."""
        worker = self._take()
        try:
            process = self._launcher.children.get(worker.name) or await self._spawn(worker)
            await worker.requests.write(marshal.dumps(list(arguments)), process.ended)
            reply = await worker.replies.read(process.ended)
        except BaseException:
            with worker.pipes:
                await self._launcher.stop(worker.name)
            raise
        if not reply:
            worker.pipes.close()
            return Failure.status, f"it {process.ended.result()}"
        stay = _OTHERS_STAY if self._idle else _FIRST_STAYS
        self._idle[worker] = asyncio.get_running_loop().call_later(stay, self._dismiss, worker)
        status, _, text = reply.decode(errors="replace").partition(" ")
        return (int(status), text) if status.isdecimal() else (Failure.status, f"{status} {text}")

    def close(self) -> None:
        while self._idle:
            self._take().pipes.close()

    def _take(self) -> _Worker:
        if not self._idle:
            return _Worker()
        worker, timer = self._idle.popitem()
        timer.cancel()
        return worker

    def _dismiss(self, worker: _Worker) -> None:
        del self._idle[worker]
        worker.pipes.close()

    async def _spawn(self, worker: _Worker) -> Process:
        path = [str(Path(__file__).parents[3]), *filter(os.path.isabs, sys.path)]
        code = f"import sys; sys.path += {path!r}; import {program.__name__} as p; p.serve(*sys.argv[1:])"
        argv = [sys.executable, "-I", "-S", "-c", code, worker.requests.path, worker.replies.path]
        return await self._launcher.spawn(worker.name, argv)
