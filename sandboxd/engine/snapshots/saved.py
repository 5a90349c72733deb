"""Saved sandboxes on disk: checkpoints by name, and paused sandboxes by id.

Each is a folder with an image of the backend's and `saved.json`. It holds all that it needs, and is never
evicted. A folder that this version cannot read is left as it is.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from sandboxd.backends.base import Backend, Image
from sandboxd.background import Background
from sandboxd.engine.admission.ledger import Need
from sandboxd.engine.leases.creates import Captured, Origin
from sandboxd.engine.records import Change
from sandboxd.errors import Conflict, NotFound
from sandboxd.host import journal
from sandboxd.host.files import remove_tree, sync_files
from sandboxd.model.sandbox import SandboxInfo
from sandboxd.model.template import Recipe

VERSION = 1
_MANIFEST = "saved.json"


class Saved(msgspec.Struct, kw_only=True):
    version: int
    info: SandboxInfo
    env: dict[str, str]
    recipe: Recipe
    commands: list[Change]
    saved_at: float
    #: How long the sandbox stood still.
    seconds: float
    #: What a host must share with the one that saved it.
    needs: dict[str, str]
    idempotency_key: str | None = None

    def captured(self, folder: Path) -> Captured:
        recipe = msgspec.structs.replace(self.recipe, prefault=None)
        image = Image(self.info.template, f"saved-{self.info.id}", folder, recipe, captured=True)
        return Captured(image, self.commands, self.info.network != "none", self.seconds)

    def problem(self, offered: Mapping[str, str]) -> str | None:
        for key, needed in self.needs.items():
            if key.endswith("features"):
                if missing := set(needed.split()) - set(offered.get(key, "").split()):
                    return f"it needs the {key} {' '.join(sorted(missing))}, which this host lacks"
            elif offered.get(key) != needed:
                return f"it needs the {key} {needed}, and this host has {offered.get(key)}"
        return None


class SavedStore:
    def __init__(self, folder: Path, scratch: Path, backend: Backend, work: Background) -> None:
        self.entries: dict[str, Saved] = {}
        self._folder, self._scratch, self._backend, self._work = folder, scratch, backend, work
        self._readers: Counter[str] = Counter()
        folder.mkdir(mode=0o700, exist_ok=True)
        for path in sorted(folder.iterdir()):
            try:
                saved = msgspec.json.decode((path / _MANIFEST).read_bytes(), type=Saved)
                if saved.version > VERSION:
                    raise ValueError(f"it has format {saved.version}, from a later sandboxd")
                self.entries[path.name] = saved
            except (OSError, ValueError, msgspec.DecodeError) as error:
                journal.log("error", "bad_saved_state", f"cannot read {path}: {error}")

    def path(self, name: str) -> Path:
        return self._folder / name

    async def publish(self, name: str, saved: Saved, image: Path) -> None:
        (image / _MANIFEST).write_bytes(msgspec.json.encode(saved))
        await asyncio.to_thread(sync_files, image)
        if self.path(name).exists():
            raise Conflict(f"{name!r} exists already", "remove it, or choose another name")
        image.rename(self.path(name))
        self.entries[name] = saved
        await asyncio.to_thread(sync_files, self._folder)

    @asynccontextmanager
    async def workspace(self) -> AsyncIterator[Path]:
        """A folder to capture into. It is deleted afterwards, unless it has been published."""
        folder = self._scratch / secrets.token_hex(8)
        folder.mkdir()
        try:
            yield folder
        finally:
            self._delete(folder)

    def problem(self, name: str) -> str | None:
        """Why this host cannot load it."""
        return self.entries[name].problem(self._backend.traits())

    def origin(self, name: str) -> Origin:
        entry = self.entries[name]
        if problem := self.problem(name):
            raise Conflict(f"{name!r} cannot be loaded here: {problem}", "it is kept; move it to such a host")

        @asynccontextmanager
        async def start() -> AsyncIterator[Captured]:
            if self.entries.get(name) is not entry:
                raise NotFound(f"{name!r} was removed while this call waited for room")
            self._readers[name] += 1
            try:
                yield entry.captured(self.path(name))
            finally:
                self._readers -= Counter([name])

        return Origin(Need.of(entry.info.template, entry.recipe), start)

    def in_use(self, name: str) -> bool:
        return bool(self._readers[name])

    def remove(self, name: str) -> None:
        if self.in_use(name):
            raise Conflict(f"sandboxes are being started from {name!r}", "try again in a moment")
        moved = self.path(name).rename(self._scratch / secrets.token_hex(8))
        del self.entries[name]
        self._backend.forget(self.path(name))
        self._delete(moved)

    def size(self, name: str) -> int:
        """Without the root disk, which it may share."""
        files = {stat.st_ino: stat for path in self.path(name).iterdir() if (stat := path.stat())}
        root = self.path(name) / "root.ext4"
        files.pop(root.stat().st_ino if root.exists() else 0, None)
        return sum(stat.st_blocks * 512 for stat in files.values())

    def _delete(self, folder: Path) -> None:
        self._backend.forget(folder)
        self._work.start(asyncio.to_thread(remove_tree, folder))
