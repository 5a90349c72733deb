"""The store's layout. Recipes and roots are the user's data; images are a cache that can be rebuilt.

recipes/            templates made through the API, and pins
roots/DIGEST.tar    uploads: root files, image archives, and files that set-up steps copy
images/KEY/         built templates, each with a note, published by rename
work/               whatever is half made or half deleted; emptied at each start
"""

import asyncio
import fcntl
import hashlib
import os
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import msgspec

from sandboxd.errors import HostError, TemplateError
from sandboxd.host.files import file_digest, file_identity, remove_tree, sync_tree, write_atomically
from sandboxd.templates.images import Defaults
from sandboxd.templates.recipes import Recipes

DIGEST_PREFIX = "sha256:"
_NOTE = "note.json"
_NOTE_VERSION = 1


class Note(msgspec.Struct, kw_only=True):
    """What is known of a built image. `template` is the one that it was built for."""

    version: int = _NOTE_VERSION
    template: str
    size: int
    defaults: Defaults


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep a second daemon out, which would take this one's sandboxes for orphans."""
    folder.mkdir(mode=0o711, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HostError(
                f"another sandboxd is using {folder}", "stop it, or set another `store` and `runtime_dir`"
            ) from None
        yield
    finally:
        os.close(descriptor)


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        recipes, self._roots, self._images, self._work = folders = [
            path / name for name in ("recipes", "roots", "images", "work")
        ]
        for folder in folders:
            folder.mkdir(mode=0o700, exist_ok=True)
        self.recipes = Recipes(recipes)
        self._abandoned = list(self._work.iterdir())
        self._digests: dict[str, str] = {}
        self._hashing = asyncio.Lock()

    async def clear_abandoned_work(self) -> None:
        while self._abandoned:
            await asyncio.to_thread(remove_tree, self._abandoned.pop())

    async def add_root(self, chunks: AsyncIterable[bytes]) -> str:
        digest = hashlib.sha256()
        async with self.workspace() as work:
            with (work / "root.tar").open("wb") as file:
                async for chunk in chunks:
                    digest.update(chunk)
                    await asyncio.to_thread(file.write, chunk)
            await asyncio.to_thread(sync_tree, work)
            name = DIGEST_PREFIX + digest.hexdigest()
            (work / "root.tar").replace(self.root(name))
        return name

    def root(self, rootfs: str) -> Path:
        if rootfs.startswith(DIGEST_PREFIX):
            return self._roots / f"{rootfs.removeprefix(DIGEST_PREFIX)}.tar"
        return Path(rootfs)

    def claim_root(self, digest: str) -> bool:
        """Whether there is such an upload. It counts as fresh again."""
        try:
            os.utime(self.root(digest))
        except FileNotFoundError:
            return False
        return True

    def roots(self, older_than: float) -> set[str]:
        return {
            DIGEST_PREFIX + path.stem for path in self._roots.iterdir() if path.stat().st_mtime < older_than
        }

    async def root_digest(self, rootfs: str) -> str:
        path = self.root(rootfs)
        try:
            identity = file_identity(path)
            if rootfs.startswith(DIGEST_PREFIX):
                return rootfs
            if identity not in self._digests:
                async with self._hashing:  # templates may share a file, and its note has one writer
                    digest = await asyncio.to_thread(self._remembered_digest, path, identity)
                self._digests[identity] = DIGEST_PREFIX + digest
        except OSError as error:
            raise TemplateError(
                f"cannot read the root files {path}: {error.strerror}",
                "upload them again"
                if rootfs.startswith(DIGEST_PREFIX)
                else "install sandboxd-guest, or set the template's rootfs to a tar archive",
            ) from None
        return self._digests[identity]

    def _remembered_digest(self, path: Path, identity: str) -> str:
        # Hashing a large archive again would hold up every restart.
        note = self._images / f".digest-{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
        known, _, digest = note.read_text().rpartition(" ") if note.exists() else ("", "", "")
        if known != identity:
            digest = file_digest(path)
            write_atomically(note, f"{identity} {digest}".encode(), durable=True)
        return digest

    def image(self, key: str) -> Path:
        return self._images / key

    def image_keys(self) -> set[str]:
        return {path.name for path in self._images.glob("[!.]*")}

    def notes(self) -> dict[str, Note]:
        """Of the images that this version can use, the one used longest ago first."""
        found = []
        for key in self.image_keys():
            with suppress(OSError, msgspec.DecodeError):
                note = msgspec.json.decode((self.image(key) / _NOTE).read_bytes(), type=Note)
                if note.version == _NOTE_VERSION:
                    found.append((self.image(key).stat().st_mtime, key, note))
        return {key: note for _, key, note in sorted(found)}

    async def seal(self, folder: Path, note: Note) -> None:
        """After this, a rename publishes the image."""
        (folder / _NOTE).write_bytes(msgspec.json.encode(note))
        await asyncio.to_thread(sync_tree, folder)

    def retire_image(self, key: str) -> Path:
        """Take it out of the store at once. The caller deletes what this returns."""
        return self.image(key).rename(self._work / secrets.token_hex(8))

    @asynccontextmanager
    async def workspace(self) -> AsyncIterator[Path]:
        folder = self._work / secrets.token_hex(8)
        folder.mkdir()
        try:
            yield folder
        finally:
            await asyncio.to_thread(remove_tree, folder)
