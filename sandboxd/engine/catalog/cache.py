"""The layers, images and snapshots in the store, held to a budget by evicting what was used longest ago."""

import asyncio
import os
import shutil
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandboxd.backends.base import Backend, Site
from sandboxd.background import Background
from sandboxd.engine.pool.image_watch import ImageWatch
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.errors import HostOverloaded, TemplateError
from sandboxd.host import journal
from sandboxd.host.stamps import stamp
from sandboxd.model.units import format_duration, format_size
from sandboxd.templates.store import Note, Store

_LOOK_AGAIN = 0.5
# An image that is being deleted by hand is left alone until it has not changed for this long.
_QUIET = 2.0
# A bubblewrap layer takes one for each of its folders, out of an allowance that other programs share.
_MOST_WATCHES = 16384


class Cache:
    """It never evicts what a sandbox uses, what is held or `needed`, or a layer of an image that it has."""

    def __init__(
        self,
        site: Site,
        backend: Backend,
        store: Store,
        reaper: Reaper,
        watch: ImageWatch,
        *,
        needed: Callable[[], set[str]],
        on_gone: Callable[[str], None],
        on_pressure: Callable[[], None],
    ) -> None:
        """`on_pressure` is called while only images in use are left, to free one that only a pool uses."""
        self._needed, self._on_gone, self._on_pressure = needed, on_gone, on_pressure
        #: In order of last use.
        self.notes = OrderedDict(store.notes())
        self._built_for: defaultdict[str, set[str]] = defaultdict(set)
        #: The images that have each layer.
        self._images_of: defaultdict[str, set[str]] = defaultdict(set)
        self._size = 0
        for key, note in self.notes.items():
            self._count(key, note)
        self._site = site
        self._backend = backend
        self._store = store
        self._reaper = reaper
        self._watch = watch
        self._disk = shutil.disk_usage(store.path).total
        self._unwanted = store.image_keys() - self.notes.keys()
        self._holds: Counter[str] = Counter()
        self._touched = ("", 0.0)
        self._changed = asyncio.Event()
        self._deleting = Background()
        self._damaged: dict[str, asyncio.Task[None]] = {}
        self._next_tidy: asyncio.TimerHandle | None = None
        self._closed = True
        reaper.image_unused.add(self.tidy)
        watch.damaged.add(self._discard_damaged)

    @property
    def used(self) -> int:
        return self._used_with(())

    @property
    def budget(self) -> int:
        return self._site.config.images.cache_size or self._disk // 2

    @contextmanager
    def holding(self, key: str) -> Iterator[None]:
        self._holds[key] += 1
        try:
            yield
        finally:
            self._holds[key] -= 1
            if not self._holds[key]:
                del self._holds[key]
            asyncio.get_running_loop().call_soon(self.tidy)

    def built_for(self, template: str) -> set[str]:
        return self._built_for.get(template, set())

    async def has(self, key: str, folder: Path | None = None) -> bool:
        """Whether it is here and intact, with its layers. `folder` saves the making of that path."""
        if (note := self.notes.get(key)) is None:
            return False
        if not self._watch.is_watched(folder := folder or self._store.image(key)):
            self._watch_fewer()
            for layer in note.layers:
                if not await self.has(layer):
                    if self.notes.get(key) is note:
                        self.delete(key)
                    return False
            return await self._watch.is_intact(folder, note.files) and self.notes.get(key) is note
        return True

    async def check_adopted(self) -> None:
        """The images under the leases of an earlier daemon may have been damaged since."""
        for key in self._with_layers(self._reaper.image_users):
            if key in self.notes:
                await self.has(key)
            else:
                self._watch.damaged.notify(self._store.image(key), False)

    def touch(self, key: str) -> None:
        """The folder's time carries the order over a restart."""
        self._unwanted.discard(key)
        if key in self.notes and (self._touched[0] != key or time.monotonic() - self._touched[1] > 60):
            self._touched = key, time.monotonic()
            self.notes.move_to_end(key)
            with suppress(OSError):
                os.utime(self._store.image(key))

    async def add(
        self,
        folder: Path,
        key: str,
        note: Note,
        beside: Collection[str],
        progress: Callable[[str], None],
        *,
        always: bool,
    ) -> None:
        """Publish it once there is room `beside` its image's layers, or with `always`, over the budget."""
        whole = note.size + sum(self.notes[key].size for key in beside if key in self.notes)
        if whole > self.budget and not always:
            raise TemplateError(
                f"its image takes {format_size(whole)}, and the whole cache {format_size(self.budget)}",
                "raise images.cache_size",
            )
        await self._store.seal(folder, note)
        if damaged := self._damaged.get(key):
            await asyncio.wait([damaged])
        patience = self._site.config.timeouts.create
        deadline = time.monotonic() + patience
        while not self._make_room(note.size, beside) and not always:
            if time.monotonic() > deadline:
                raise HostOverloaded(
                    f"images in use have filled the cache's {format_size(self.budget)}"
                    f" for {format_duration(patience)}",
                    "use fewer images at once, or raise images.cache_size",
                )
            progress(f"making room in the cache: images in use fill its {format_size(self.budget)}")
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _LOOK_AGAIN)
        self.delete(key)  # one whose note was unreadable may lie there
        self._store.publish(folder, key)
        self.notes[key] = note
        self._count(key, note)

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
        """A template's other images go as soon as nothing needs them, and so do the layers only they have.

        With none `serving`, so do its steps' layers that no image has: merged ones, and a failed build's.
        """
        for key in self.built_for(template):
            # The keys of an image's snapshots begin with its own.
            if not (serving and (key.startswith(serving) or self.notes[key].layer)):
                self._unwanted.add(key)
        self.tidy()

    def tidy(self) -> None:
        self._changed.set()
        if self._closed:
            return
        if unused := {key for key in self._unwanted if not self._in_use(key)}:
            for key in unused - self._needed():
                self._delete_unwanted(key)
        # A pool that is still filling gives way only once it is full, and nothing tells of that.
        if not self._make_room(0) and not self.notes.keys() <= self._with_layers(self._needed()):
            if self._next_tidy:
                self._next_tidy.cancel()
            self._next_tidy = asyncio.get_running_loop().call_later(_LOOK_AGAIN, self.tidy)

    def delete(self, key: str) -> None:
        self._unwanted.discard(key)
        self._watch.forget(folder := self._store.image(key))
        self._backend.forget(folder)
        with suppress(FileNotFoundError):
            self._deleting.start(self._store.work.delete(self._store.work.take(folder)))
        self._drop_note(key)

    def open(self) -> None:
        """Nothing is deleted before this, while the leases of an earlier daemon are still being counted."""
        self._closed = False
        self.tidy()

    async def close(self) -> None:
        self._closed = True
        await self._deleting.cancel()

    def _delete_unwanted(self, key: str) -> None:
        self._unwanted.discard(key)
        if key not in self._images_of:
            layers = self.notes[key].layers if key in self.notes else []
            self.delete(key)
            for layer in layers:
                if self._in_use(layer):
                    self._unwanted.add(layer)
                else:
                    self._delete_unwanted(layer)

    def _with_layers(self, keys: Iterable[str]) -> set[str]:
        return {it for key in keys for it in (key, *(self.notes[key].layers if key in self.notes else ()))}

    def _count(self, key: str, note: Note) -> None:
        self._size += note.size
        self._built_for[note.template].add(key)
        for layer in note.layers:
            self._images_of[layer].add(key)

    def _drop_note(self, key: str) -> None:
        if note := self.notes.pop(key, None):
            self._size -= note.size
            _discard(self._built_for, note.template, key)
            for layer in note.layers:
                _discard(self._images_of, layer, key)
            for image in list(self._images_of.get(key, ())):
                self.delete(image)
        self._on_gone(key)

    def _in_use(self, key: str) -> bool:
        return key in self._holds or key in self._reaper.image_users

    def _discard_damaged(self, folder: Path, _: bool) -> None:
        if folder == self._store.image(key := folder.name) and key not in self._damaged:
            self._backend.forget(folder)
            self._damaged[key] = self._deleting.start(self._delete_once_quiet(key))
            self._drop_note(key)

    async def _delete_once_quiet(self, key: str) -> None:
        """Someone's `rm -r` would fail at a file that we took, or go on into the new image."""
        folder, before = self._store.image(key), None
        try:
            while folder.exists() and before != (now := await asyncio.to_thread(stamp, folder)):
                before = now
                await asyncio.sleep(_QUIET)
            self.delete(key)
        finally:
            del self._damaged[key]

    def _watch_fewer(self) -> None:
        """An image that is not watched is checked again at its next use."""
        if self._watch.watches > _MOST_WATCHES:
            spared = self._with_layers((*self._needed(), *self._holds, *self._reaper.image_users))
            for key in self.notes.keys() - spared:
                self._watch.forget(self._store.image(key))

    def _used_with(self, own: Collection[str]) -> int:
        """Layers that builds hold count once an image has them, or each build might wait for the others."""
        notes = (self.notes.get(key) for key in self._holds if key not in self._images_of and key not in own)
        return self._size - sum(note.size for note in notes if note and note.layer)

    def _make_room(self, size: int, beside: Collection[str] = ()) -> bool:
        while self._used_with(beside) + size > self.budget:
            if not self._evict():
                self._on_pressure()
                return False
        return True

    def _evict(self) -> bool:
        needed = self._needed()
        for key, note in self.notes.items():
            if key not in self._images_of and key not in needed and not self._in_use(key):
                what = "a layer" if note.layer else f"the image of {note.template}"
                text = f"evicted {what} ({format_size(note.size)})"
                journal.log("info", "evicted", text, template=note.template)
                self.delete(key)
                return True
        return False


def _discard(groups: defaultdict[str, set[str]], group: str, key: str) -> None:
    groups[group].discard(key)
    if not groups[group]:
        del groups[group]
