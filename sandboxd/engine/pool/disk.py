"""The store's free space. To a guest, the host's full disk looks like a failure of its own."""

import asyncio
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandboxd.background import Listeners
from sandboxd.errors import HostOverloaded
from sandboxd.model.units import GIB, MIB, format_size

_FULL = 64 * MIB
# Saved states stay until someone removes them, so they must leave room for what runs.
_SHARE_KEPT_FREE = 0.05
_MOST_KEPT_FREE = 50 * GIB


class Disk:
    def __init__(self, store: Path, *, guests_write: bool, share: float = 1.0) -> None:
        """`guests_write` is false where sandboxes keep what they write in memory.

        `share` is how much of the spare space this process may promise, beside the other workers.
        """
        #: Told each time that the disk has filled up under the guests.
        self.filled: Listeners[[]] = Listeners()
        self._store, self._guests_write = store, guests_write
        self._share = share
        self._full = False
        self._full_at = -math.inf
        self._promised = 0

    async def watch(self) -> None:
        while True:
            self.look()
            await asyncio.sleep(1)

    def look(self) -> int:
        """The free space."""
        free = _FULL
        with suppress(OSError):  # whatever uses a store that is gone says so itself
            free = shutil.disk_usage(self._store).free
        was_full, self._full = self._full, free < _FULL and self._guests_write
        if self._full or was_full:
            self._full_at = time.monotonic()
        if self._full and not was_full:
            self.filled.notify()
        return free

    def was_full(self, since: float) -> bool:
        """Under the guests, after that moment of the monotonic clock and by the last look."""
        return self._full or self._full_at > since

    def check(self) -> None:
        if (free := self.look()) < _FULL:
            raise HostOverloaded(
                f"the disk of {self._store} is full ({format_size(free)} free)",
                "free some space, and try again",
            )

    def check_since(self, since: float) -> None:
        self.look()
        if self.was_full(since):
            raise self.failed_writes()

    def failed_writes(self) -> HostOverloaded:
        return HostOverloaded(
            f"the disk of {self._store} was full under this sandbox, or under the one that it is a copy of,"
            " and may have failed its writes",
            "run the rollout again in a new sandbox",
        )

    @contextmanager
    def room_for(self, size: int) -> Iterator[None]:
        usage = shutil.disk_usage(self._store)
        kept = max(2 * _FULL, min(usage.total * _SHARE_KEPT_FREE, _MOST_KEPT_FREE))
        if self._promised + size > (usage.free - kept) * self._share:
            raise HostOverloaded(
                f"the disk of {self._store} is too full to save a sandbox of {format_size(size)}",
                "remove checkpoints or paused sandboxes, and try again",
            )
        self._promised += size
        try:
            yield
        finally:
            self._promised -= size
