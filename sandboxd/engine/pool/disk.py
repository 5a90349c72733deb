"""The store's free space. To a guest, the host's full disk looks like a failure of its own."""

import asyncio
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandboxd.errors import HostOverloaded
from sandboxd.model.units import GIB, MIB, format_size

_FULL = 64 * MIB
# Saved states stay until someone removes them, so they must leave room for what runs.
_SHARE_KEPT_FREE = 0.05
_MOST_KEPT_FREE = 50 * GIB


class Disk:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._full_at = -math.inf
        self._promised = 0

    async def watch(self) -> None:
        while True:
            self._look()
            await asyncio.sleep(1)

    def check(self, since: float = math.inf) -> None:
        """Raises if it is full, or has been after that moment of the monotonic clock."""
        if (free := self._look()) < _FULL:
            raise HostOverloaded(
                f"the disk of {self._store} is full ({format_size(free)} free)",
                "free some space, and try again",
            )
        if self._full_at > since:
            raise HostOverloaded(
                f"the disk of {self._store} was full during this lease, and may have failed its writes",
                "run the rollout again in a new sandbox",
            )

    @contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        usage = shutil.disk_usage(self._store)
        kept = max(2 * _FULL, min(usage.total * _SHARE_KEPT_FREE, _MOST_KEPT_FREE))
        if usage.free - self._promised - size < kept:
            raise HostOverloaded(
                f"the disk of {self._store} is too full to save a sandbox of {format_size(size)}",
                "remove checkpoints or paused sandboxes, and try again",
            )
        self._promised += size
        try:
            yield
        finally:
            self._promised -= size

    def _look(self) -> int:
        if (free := shutil.disk_usage(self._store).free) < _FULL:
            self._full_at = time.monotonic()
        return free
