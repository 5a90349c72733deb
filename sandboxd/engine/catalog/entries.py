"""Add an image or a snapshot to the cache: made aside, published whole, and tried before it serves."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.engine.catalog.cache import Cache
from sandboxd.errors import HostError, SandboxLost
from sandboxd.host import journal
from sandboxd.templates.images import disk_usage
from sandboxd.templates.store import Note, Store

_ATTEMPTS = 3
_DISK_CHECK_EVERY = 0.1


@dataclass(frozen=True)
class Entry:
    """`fill` is given an empty folder. Its note's size is what the folder will grow by later."""

    key: str
    template: str
    fill: Callable[[Path], Awaitable[Note]]
    try_out: Callable[[], Awaitable[None]]
    progress: Callable[[str], None]
    #: It goes over the cache's budget rather than wait for room.
    always: bool


async def make_entry(store: Store, cache: Cache, entry: Entry) -> None:
    """The caller holds its key. What the host spoils is tried again."""

    async def assemble() -> None:
        async with store.work.workspace() as work:
            (folder := work / "image").mkdir()
            note = await entry.fill(folder)
            note.size += await asyncio.to_thread(disk_usage, folder)
            await cache.add(folder, entry.key, note, note.layers, entry.progress, always=entry.always)

    async def require() -> None:
        if not await cache.has(entry.key):
            raise HostError(f"{store.image(entry.key)} was damaged or deleted as soon as it was built")

    for attempt in range(1, _ATTEMPTS + 1):
        try:
            if entry.key not in cache.notes:
                await _watching_disk(cache, assemble())
            await require()
            await entry.try_out()
            await require()
            return
        except BaseException as error:
            if isinstance(error, SandboxLost | HostError | OSError) and attempt < _ATTEMPTS:
                journal.log("warning", "build_retried", f"{entry.template}: {error}", template=entry.template)
                continue
            if entry.key in cache.notes:
                cache.delete(entry.key)
            raise


async def _watching_disk(cache: Cache, work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    try:
        while not task.done():
            await cache.keep_disk_free()
            await asyncio.wait([task], timeout=_DISK_CHECK_EVERY)
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
