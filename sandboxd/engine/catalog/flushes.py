"""Flushes new layers to the disk in the background, so that no create waits for that.

Until then, a layer's note names the boot in which it was written, and no later boot trusts the layer.
"""

import asyncio
from contextlib import suppress

from sandboxd.background import Background
from sandboxd.engine.catalog.cache import Cache
from sandboxd.templates.store import Store

# The create that asked for a layer goes first.
_AFTER = 5.0


class Flushes:
    def __init__(self, store: Store, cache: Cache) -> None:
        self._store, self._cache = store, cache
        self._due: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._flushing = Background()
        for key, note in cache.notes.items():
            if note.unflushed_in:
                self.soon(key)

    def soon(self, key: str) -> None:
        self._due.add(key)
        self._timer = self._timer or asyncio.get_running_loop().call_later(
            _AFTER, lambda: self._flushing.start(self._flush())
        )

    async def close(self) -> None:
        """The next daemon flushes what is left."""
        if self._timer:
            self._timer.cancel()
        await self._flushing.cancel()

    async def _flush(self) -> None:
        while self._due:
            if note := self._cache.notes.get(key := self._due.pop()):
                with suppress(OSError):  # it has been deleted, or stays marked
                    await asyncio.to_thread(self._store.flush, key)
                    if self._cache.notes.get(key) is note:
                        note.unflushed_in = ""
                        self._store.amend(key, note)
        self._timer = None
