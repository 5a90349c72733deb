"""Saved sandboxes on disk: checkpoints by name, and paused sandboxes by id.

Each is a folder with an image of the backend's and `saved.json`. It holds all that it needs, and is never
evicted. A folder that this version cannot read is left as it is.
"""

import asyncio
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from sandboxd.backends.base import Backend, Image
from sandboxd.background import Background
from sandboxd.engine.admission.ledger import Need
from sandboxd.engine.leases.creates import SAVED_KEY, Captured, Origin
from sandboxd.engine.pool.image_watch import ImageWatch
from sandboxd.engine.records import Change
from sandboxd.errors import Conflict, HostError, NotFound
from sandboxd.host import journal
from sandboxd.host.files import names_in, own_folder, sync_files, write_atomically
from sandboxd.host.install.versions import numbers
from sandboxd.host.jail import BINARY, MEMORY, is_read_only_drive
from sandboxd.host.stamps import Stamp, first_damaged, stamp
from sandboxd.model.sandbox import SandboxInfo
from sandboxd.model.template import Recipe
from sandboxd.templates.work import WorkFolder

VERSION = 2
_MANIFEST = "saved.json"
# In a folder that is to go, should the daemon die first.
_DISCARDED = "discarded"
# A damaged VMM fails to start, and a NUMA node's copy of the memory is made again.
_UNSTAMPED = (BINARY, f"{MEMORY}.node")


def kept_until(keep_for: float | None) -> float | None:
    return None if keep_for is None else time.time() + keep_for


def _inode(path: Path) -> int | None:
    with suppress(OSError):
        return path.lstat().st_ino
    return None


class Saved(msgspec.Struct, kw_only=True):
    version: int
    info: SandboxInfo
    env: dict[str, str]
    recipe: Recipe
    commands: list[Change]
    saved_at: float
    #: How long the sandbox was stopped.
    seconds: float
    #: What a host must share with the one that saved it.
    needs: dict[str, str]
    idempotency_key: str | None = None
    disk_was_full: bool = False
    files: dict[str, Stamp] = {}
    #: Of one that was imported: the artifact's digest, and its layers' file names by their digests.
    imported_from: str | None = None
    layers: dict[str, str] = {}

    def captured(self, folder: Path) -> Captured:
        recipe = msgspec.structs.replace(self.recipe, prefault=None)
        image = Image(self.info.template, SAVED_KEY + self.info.id, folder, recipe, captured=True)
        return Captured(image, self.commands, self.info.network != "none", self.seconds, self.disk_was_full)

    def problem(self, offered: Mapping[str, str]) -> str | None:
        for key, needed in self.needs.items():
            if key.endswith("features"):
                if missing := set(needed.split()) - set(offered.get(key, "").split()):
                    return f"it needs the {key} {' '.join(sorted(missing))}, which this host lacks"
            elif key == "host kernel":  # an older KVM may lack state that a newer one saved
                if numbers(offered.get(key, "")) < numbers(needed):
                    return f"it needs Linux {needed} or later on the host, which has {offered.get(key)}"
            elif offered.get(key) != needed:
                return f"it needs the {key} {needed}, and this host has {offered.get(key)}"
        return None


class SavedStore:
    def __init__(
        self,
        folder: Path,
        scratch: WorkFolder,
        backend: Backend,
        watch: ImageWatch,
        work: Background,
        is_ours: Callable[[str], bool],
    ) -> None:
        """The daemon's processes share the folder, and each reads those entries that are its own."""
        self.entries: dict[str, Saved] = {}
        #: The folders that this version cannot read, and why.
        self.unreadable: dict[str, HostError] = {}
        self._folder, self._scratch, self._backend = folder, scratch, backend
        self._watch, self._work = watch, work
        self._readers: Counter[str] = Counter()
        #: With each folder's inode, since another process may remove it, and publish under its name.
        self._discarded: dict[str, int | None] = {}
        for name in filter(is_ours, sorted(names_in(own_folder(folder)))):
            self.read(name)

    def read(self, name: str) -> None:
        """Go by the disk, where another process may have published or removed it."""
        path = self.path(name)
        if not os.path.lexists(path):
            self.entries.pop(name, None)
            return
        if os.path.lexists(path / _DISCARDED):
            self._discarded[name] = _inode(path)
            return
        try:
            saved = msgspec.json.decode((path / _MANIFEST).read_bytes(), type=Saved)
            if saved.version > VERSION:
                raise ValueError(f"it has format {saved.version}, from a later sandboxd")
            if saved != self.entries.get(name):
                self.entries[name] = saved
        except (OSError, ValueError, msgspec.DecodeError) as error:
            problem = HostError(f"cannot read {path}: {error}", "mend it and restart sandboxd, or remove it")
            self.unreadable[name] = problem
            journal.log("error", "bad_saved_state", problem.message)

    def read_new(self) -> None:
        for name in set(names_in(self._folder)) - self.entries.keys() - self.unreadable.keys():
            self.read(name)

    def path(self, name: str) -> Path:
        return self._folder / name

    async def publish(self, name: str, saved: Saved, image: Path) -> None:
        """If this raises, nothing is published."""
        saved.files = {file: it for file, it in stamp(image).items() if not file.startswith(_UNSTAMPED)}
        (image / _MANIFEST).write_bytes(msgspec.json.encode(saved))
        await asyncio.to_thread(sync_files, image)
        self.sweep()
        if name in self.entries or self.path(name).exists():
            raise Conflict(f"{name!r} exists already", "remove it, or choose another name")
        image.rename(own_folder(self._folder) / name)
        self.entries[name] = saved
        with suppress(OSError):  # only a power cut could undo the rename now
            await asyncio.to_thread(sync_files, self._folder)

    async def keep_until(self, name: str, until: float | None) -> None:
        entry = self.entries[name]
        info = msgspec.structs.replace(entry.info, kept_until=until)
        text = msgspec.json.encode(msgspec.structs.replace(entry, info=info))
        await asyncio.to_thread(write_atomically, self.path(name) / _MANIFEST, text, durable=True)
        entry.info = info

    def expired(self) -> list[str]:
        """Those that are being read can wait."""
        now = time.time()
        ends = ((name, entry.info.kept_until) for name, entry in self.entries.items())
        return [name for name, end in ends if end and end <= now and not self.in_use(name)]

    def imported_layer(self, digest: str) -> Path | None:
        for name, entry in self.entries.items():
            if digest in entry.layers and not self._damage(name):
                return self.path(name) / entry.layers[digest]
        return None

    @asynccontextmanager
    async def workspace(self) -> AsyncIterator[Path]:
        """A folder to capture into. It is deleted afterwards, unless it has been published."""
        folder = self._scratch.make()
        try:
            yield folder
        finally:
            self._backend.forget(folder)
            self._work.start(self._scratch.delete(folder))

    def problem(self, name: str) -> str | None:
        """Why this host cannot load it."""
        return self.entries[name].problem(self._backend.traits()) or self._damage(name)

    def origin(self, name: str) -> Origin:
        entry = self.entries[name]
        if problem := entry.problem(self._backend.traits()):
            raise Conflict(f"{name!r} cannot be loaded here: {problem}", "it is kept; move it to such a host")

        @asynccontextmanager
        async def start() -> AsyncIterator[Captured]:
            async with self.reading(name, entry) as folder:
                yield entry.captured(folder)

        return Origin(Need.of(entry.info.template, entry.recipe), start)

    @asynccontextmanager
    async def reading(self, name: str, entry: Saved) -> AsyncIterator[Path]:
        """Its folder, which is whole, and is not removed meanwhile."""
        if self.entries.get(name) is not entry:
            raise NotFound(f"{name!r} was removed while this call waited for room")
        self._readers[name] += 1
        try:
            if not await self._watch.is_intact(self.path(name), entry.files):
                raise HostError(
                    f"{name!r} cannot be loaded: {self._damage(name) or 'its files have just changed'}",
                    "restore its whole folder from a copy, or remove it",
                )
            yield self.path(name)
        finally:
            self._readers -= Counter([name])
            self.sweep()

    def in_use(self, name: str) -> bool:
        return bool(self._readers[name])

    def remove(self, name: str) -> None:
        if self.in_use(name):
            raise Conflict(f"{name!r} is being started from, or exported", "try again in a moment")
        self._watch.forget(self.path(name))
        self._backend.forget(self.path(name))
        with suppress(FileNotFoundError):
            self._work.start(self._scratch.delete(self._scratch.take(self.path(name))))
        self.entries.pop(name, None)
        self.unreadable.pop(name, None)
        self._discarded.pop(name, None)

    def discard(self, name: str) -> None:
        """Cannot fail. A folder that is being read, or will not move, goes in a later `sweep`."""
        self.entries.pop(name, None)
        self._discarded[name] = _inode(self.path(name))
        self.sweep()
        if name in self._discarded:
            with suppress(OSError):
                (self.path(name) / _DISCARDED).touch()

    def sweep(self) -> None:
        for name, inode in list(self._discarded.items()):
            if _inode(self.path(name)) not in (inode, None):
                del self._discarded[name]
                continue
            with suppress(Conflict, OSError):
                self.remove(name)

    def size(self, name: str) -> int:
        """Without its image's layers, which it may share."""
        blocks = {}
        for path in self.path(name).glob("*"):
            with suppress(FileNotFoundError):
                if not is_read_only_drive(path.name):
                    stat = path.stat()
                    blocks[stat.st_ino] = stat.st_blocks
        return 512 * sum(blocks.values())

    def _damage(self, name: str) -> str | None:
        found = stamp(self.path(name))
        file = first_damaged(self.entries[name].files, found) if found else ""
        return None if file is None else f"{self.path(name) / file} has been damaged or deleted"
