"""Work that no request waits for, and events that other parts follow."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, Generic, ParamSpec, TypeVar

from sandboxd.errors import HostError, SandboxdError
from sandboxd.host import journal

T = TypeVar("T")
P = ParamSpec("P")


def as_error(error: Exception) -> SandboxdError:
    """The typed form of any failure. One that nobody foresaw is logged with its traceback."""
    if isinstance(error, SandboxdError):
        return error
    if isinstance(error, OSError):
        where = f": {error.filename}" if error.filename else ""
        return HostError(f"the host failed: {error.strerror or error}{where}")
    trace = "".join(traceback.format_exception(error))
    journal.log("error", "bug", f"internal error: {trace}")
    return SandboxdError(f"internal error: {error!r}", "see `journalctl -u sandboxd`, and report it")


async def to_its_end(work: Callable[..., T], *arguments: object) -> T:
    """Run `work` on a worker thread. A cancelled caller waits too, or its clean-up would race the work."""
    running = asyncio.get_running_loop().run_in_executor(None, work, *arguments)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.wait([running])
        running.exception()
        raise


class Listeners(Generic[P]):
    """An event of one part, to which the parts that are built on it subscribe."""

    def __init__(self) -> None:
        self._callbacks: list[Callable[P, object]] = []

    def add(self, callback: Callable[P, object]) -> None:
        self._callbacks.append(callback)

    def notify(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for callback in self._callbacks:
            callback(*args, **kwargs)


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._done)
        return task

    async def finish(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.finish()

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        # A typed error is for whoever awaits the task.
        if isinstance(error, Exception) and not isinstance(error, SandboxdError):
            journal.log("error", "background_failed", str(as_error(error)))
