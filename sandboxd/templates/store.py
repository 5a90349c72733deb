"""The store's layout. Recipes and roots are the user's data; images are a cache that can be rebuilt.

recipes/            templates made through the API, and pins
roots/DIGEST.tar    uploads, tar or not: root files, images and their blobs, and files that set-up steps copy
images/KEY/         layers, built templates and snapshots, each with a note, published by rename
work/               whatever is half made or half deleted
"""

import asyncio
import fcntl
import hashlib
import os
import re
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from sandboxd.errors import HostError, TemplateError
from sandboxd.host.files import (
    file_digest,
    file_identity,
    names_in,
    own_folder,
    sync_files,
    sync_tree,
    write_atomically,
)
from sandboxd.host.stamps import Stamp, stamp
from sandboxd.model.layout import LARGEST_JSON, PLATFORM, BadImage, ImageManifest, read_manifest
from sandboxd.model.template import Recipe
from sandboxd.templates.images import Defaults
from sandboxd.templates.recipes import Recipes
from sandboxd.templates.work import WorkFolder

DIGEST_PREFIX = "sha256:"
_NOTE = "note.json"
_NOTE_VERSION = 1


class LayerNote(msgspec.Struct, kw_only=True):
    """What stacking a converted layer takes. The flags are those of its index's summary."""

    diff_id: str
    #: Of the blobs that have been read, and gave this layer.
    names: list[str]
    empty: bool
    opaque: bool
    depends: bool


class Note(msgspec.Struct, kw_only=True):
    """What is known of a built image. `template` is the one that it was built for."""

    version: int = _NOTE_VERSION
    template: str
    size: int
    defaults: Defaults
    files: dict[str, Stamp] = {}
    layer: LayerNote | None = None
    #: The keys of an image's layers, the lowest first.
    layers: list[str] = []
    #: The host's boot id, while the files may not have reached the disk.
    unflushed_in: str = ""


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
    def __init__(self, path: Path, work: Path | None = None) -> None:
        """A worker has a `work` folder of its own."""
        self.path = path
        self._roots, self._images = own_folder(path / "roots"), own_folder(path / "images")
        self.recipes = Recipes(own_folder(path / "recipes"))
        self.work = WorkFolder(work or path / "work")
        self._digests: dict[str, str] = {}
        self._damaged: set[str] = set()
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._hashing = asyncio.Lock()

    async def add_root(self, chunks: AsyncIterable[bytes]) -> str:
        digest = hashlib.sha256()
        async with self.work.workspace() as work:
            with (work / "root.tar").open("wb") as file:
                async for chunk in chunks:
                    digest.update(chunk)
                    await asyncio.to_thread(file.write, chunk)
            await asyncio.to_thread(sync_files, work)
            name = DIGEST_PREFIX + digest.hexdigest()
            own_folder(self._roots)
            (work / "root.tar").replace(self.root(name))
        self._damaged.discard(name)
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

    def lacks(self, digest: str) -> bool:
        """Whether an upload has to be sent, or sent again. If not, it counts as fresh again."""
        return digest in self._damaged or not self.claim_root(digest)

    def manifest(self, upload: str) -> ImageManifest | None:
        """None for a whole archive. Raises BadImage. Blocks."""
        with self.root(upload).open("rb") as file:
            if not file.peek().lstrip().startswith(b"{"):
                return None
            if not isinstance(found := read_manifest("the upload", file.read(LARGEST_JSON)), ImageManifest):
                raise BadImage("the upload is an index", f"upload the manifest of its {PLATFORM} image")
        return found

    def uploads_of(self, recipe: Recipe) -> set[str]:
        """All that it needs. An image's blobs are known once its manifest is here. Blocks."""
        uploads, image = recipe.uploads, recipe.image_upload
        with suppress(FileNotFoundError, BadImage):
            if image and image in uploads and (manifest := self.manifest(image)):
                uploads |= {part.digest for part in (manifest.config, *manifest.layers)}
        return uploads

    def roots(self, older_than: float) -> set[str]:
        """Blocks."""
        old = set()
        for path in self._roots.glob("*.tar"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < older_than:
                    old.add(DIGEST_PREFIX + path.stem)
        return old

    def remove_root(self, upload: str, older_than: float) -> None:
        """Unless it has been claimed since."""
        with suppress(FileNotFoundError):
            if self.root(upload).stat().st_mtime < older_than:
                self.root(upload).unlink()

    async def check_upload(self, upload: str) -> None:
        """Before a build reads it: tar would not notice damage to a file's content."""
        await self.root_digest(upload)
        path = self.root(upload)
        if (identity := file_identity(path)) not in self._digests:
            self._digests[identity] = DIGEST_PREFIX + await asyncio.to_thread(file_digest, path)
        if self._digests[identity] != upload:
            raise self.found_damaged(upload)

    def found_damaged(self, root: str) -> TemplateError:
        """The error for root files that do not match their digest."""
        if not root.startswith(DIGEST_PREFIX):
            return TemplateError(f"{root} changed while it was read", "try again", origin="host")
        self._damaged.add(root)
        return TemplateError(f"the upload {self.root(root)} is damaged", "upload it again", origin="host")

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
                origin="host",
            ) from None
        return self._digests[identity]

    def _remembered_digest(self, path: Path, identity: str) -> str:
        # Hashing a large archive again would hold up every restart.
        note = self._images / f".digest-{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
        with suppress(OSError):
            known, _, remembered = note.read_bytes().rpartition(b" ")
            if known == os.fsencode(identity) and re.fullmatch(rb"[0-9a-f]{64}", remembered):
                return remembered.decode()
        digest = file_digest(path)
        with suppress(OSError):
            write_atomically(note, os.fsencode(f"{identity} {digest}"), durable=True)
        return digest

    def image(self, key: str) -> Path:
        return self._images / key

    def image_keys(self) -> set[str]:
        return {name for name in names_in(self._images) if not name.startswith(".")}

    def notes(self) -> dict[str, Note]:
        """Of the images that this version can use, the one used longest ago first."""
        found = []
        for key in self.image_keys():
            with suppress(OSError, ValueError, msgspec.DecodeError):
                note = msgspec.json.decode((self.image(key) / _NOTE).read_bytes(), type=Note)
                if note.version == _NOTE_VERSION and note.unflushed_in in ("", self._boot):
                    found.append((self.image(key).stat().st_mtime, key, note))
        return {key: note for _, key, note in sorted(found)}

    async def seal(self, folder: Path, note: Note) -> None:
        """Note the files as they are, and flush them unless they are a layer's. `publish` follows."""
        note.files = await asyncio.to_thread(stamp, folder)
        note.unflushed_in = self._boot if note.layer else ""
        (folder / _NOTE).write_bytes(msgspec.json.encode(note))
        if note.files and not note.layer:  # a note alone is soon made again
            await asyncio.to_thread(sync_files, folder)

    def flush(self, key: str) -> None:
        """Blocks."""
        folder = self.image(key)
        (sync_tree if any(path.is_dir() for path in folder.iterdir()) else sync_files)(folder)

    def amend(self, key: str, note: Note) -> None:
        """Replace a published note. If a power cut loses it, its files are made again."""
        write_atomically(self.image(key) / _NOTE, msgspec.json.encode(note), durable=False)

    def publish(self, folder: Path, key: str) -> None:
        folder.rename(own_folder(self._images) / key)
