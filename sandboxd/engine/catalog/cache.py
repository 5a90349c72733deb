"""The built images in the store, held to a disk budget by evicting the one that was used longest ago."""

import asyncio
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandboxd.backends.base import Backend, Site
from sandboxd.background import Background
from sandboxd.engine.pool.clones import Clones
from sandboxd.errors import HostOverloaded, TemplateError
from sandboxd.host import journal
from sandboxd.host.files import remove_tree
from sandboxd.model.units import format_duration, format_size
from sandboxd.templates.store import Note, Store

_LOOK_AGAIN = 0.5


class Cache:
    """The cache never evicts an image that a sandbox uses, that is held, or that `needed` names."""

    def __init__(
        self,
        site: Site,
        backend: Backend,
        store: Store,
        clones: Clones,
        *,
        needed: Callable[[], set[str]],
        on_gone: Callable[[str], None],
        on_pressure: Callable[[], None],
    ) -> None:
        """`on_pressure` is called while only images in use are left, to free one that only a pool uses."""
        self._needed, self._on_gone, self._on_pressure = needed, on_gone, on_pressure
        #: In order of last use.
        self.notes = store.notes()
        self.used = sum(note.size for note in self.notes.values())
        self._site = site
        self._backend = backend
        self._store = store
        self._clones = clones
        self._disk = shutil.disk_usage(store.path).total
        self._unwanted = store.image_keys() - self.notes.keys()
        self._holds: Counter[str] = Counter()
        self._touched = ("", 0.0)
        self._changed = asyncio.Event()
        self._deleting = Background()
        self._next_tidy: asyncio.TimerHandle | None = None
        self._closed = True
        clones.image_unused.add(self.tidy)

    @property
    def budget(self) -> int:
        return self._site.config.images.cache_size or self._disk // 2

    @contextmanager
    def holding(self, key: str) -> Iterator[None]:
        self._holds[key] += 1
        try:
            yield
        finally:
            self._holds -= Counter([key])
            asyncio.get_running_loop().call_soon(self.tidy)

    def touch(self, key: str) -> None:
        """The folder's time carries the order over a restart."""
        self._unwanted.discard(key)
        if self._touched[0] != key or time.monotonic() - self._touched[1] > 60:
            self._touched = key, time.monotonic()
            self.notes[key] = self.notes.pop(key)
            with suppress(OSError):
                os.utime(self._store.image(key))

    async def add(self, folder: Path, key: str, note: Note, *, always: bool) -> None:
        """Publish an image once there is room. With `always`, go over the budget rather than wait."""
        if note.size > self.budget and not always:
            raise TemplateError(
                f"its image takes {format_size(note.size)}, and the whole cache {format_size(self.budget)}",
                "raise images.cache_size",
            )
        await self._store.seal(folder, note)
        patience = self._site.config.timeouts.create
        deadline = time.monotonic() + patience
        while not self._make_room(note.size) and not always:
            if time.monotonic() > deadline:
                raise HostOverloaded(
                    f"images in use have filled the cache's {format_size(self.budget)}"
                    f" for {format_duration(patience)}",
                    "use fewer images at once, or raise images.cache_size",
                )
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _LOOK_AGAIN)
        if self._store.image(key).exists():  # its note was unreadable
            self.delete(key)
        folder.rename(self._store.image(key))
        self.notes[key] = note
        self.used += note.size

    async def keep_disk_free(self) -> None:
        """Running sandboxes write to this disk too, so a build must stop well before it is full."""
        least = self._site.config.images.keep_free
        while (free := shutil.disk_usage(self._store.path).free) < least:
            evicted = self._evict()
            await self._deleting.finish()
            if not evicted and shutil.disk_usage(self._store.path).free < least:
                raise HostOverloaded(
                    f"the disk of {self._store.path} is too full for templates: {format_size(free)} is free,"
                    f" and images.keep_free is {format_size(least)}",
                    "free some space, and try again",
                )

    def retire(self, template: str, serving: str | None = None) -> None:
        """A template's other images go as soon as nothing needs them."""
        self._unwanted |= {k for k, note in self.notes.items() if note.template == template and k != serving}
        self.tidy()

    def tidy(self) -> None:
        self._changed.set()
        if self._closed:
            return
        if self._unwanted:
            for key in self._unwanted - self._busy():
                self.delete(key)
        # A pool that is still filling gives way only once it is full, and nothing tells of that.
        if not self._make_room(0) and self.notes.keys() - self._needed():
            if self._next_tidy:
                self._next_tidy.cancel()
            self._next_tidy = asyncio.get_running_loop().call_later(_LOOK_AGAIN, self.tidy)

    def delete(self, key: str) -> None:
        self._unwanted.discard(key)
        self._backend.forget(self._store.image(key))
        with suppress(FileNotFoundError):
            self._deleting.start(asyncio.to_thread(remove_tree, self._store.retire_image(key)))
        if note := self.notes.pop(key, None):
            self.used -= note.size
        self._on_gone(key)

    def open(self) -> None:
        """Nothing is deleted before this, while the leases of an earlier daemon are still being counted."""
        self._closed = False
        self.tidy()

    async def close(self) -> None:
        self._closed = True
        await self._deleting.cancel()

    def _busy(self) -> set[str]:
        return self._needed() | self._holds.keys() | self._clones.image_users.keys()

    def _make_room(self, size: int) -> bool:
        while self.used + size > self.budget:
            if not self._evict():
                self._on_pressure()
                return False
        return True

    def _evict(self) -> bool:
        busy = self._busy()
        for key, note in self.notes.items():
            if key not in busy:
                text = f"evicted the image of {note.template} ({format_size(note.size)})"
                journal.log("info", "evicted", text, template=note.template)
                self.delete(key)
                return True
        return False
