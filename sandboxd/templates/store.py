"""The store's layout. Recipes and roots are the user's data; images are a cache that can be rebuilt.

recipes/NAME.json   templates made through the API
roots/DIGEST.tar    their uploaded root files
images/KEY/         built templates, published by rename
work/               whatever is half made or half deleted; emptied at each start
"""

import asyncio
import fcntl
import hashlib
import os
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Iterator, Set
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import msgspec

from sandboxd.errors import HostError, TemplateError
from sandboxd.host import journal
from sandboxd.host.files import file_digest, file_identity, remove_tree, sync_tree, write_atomically
from sandboxd.model.template import Recipe

RECIPE_VERSION = 1
DIGEST_PREFIX = "sha256:"


class _Versioned(msgspec.Struct):
    version: int


class _StoredRecipe(_Versioned):
    recipe: Recipe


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
        self._recipes, self._roots, self._images, self._work = folders = [
            path / name for name in ("recipes", "roots", "images", "work")
        ]
        for folder in folders:
            folder.mkdir(mode=0o700, exist_ok=True)
        self._abandoned = list(self._work.iterdir())
        self._digests: dict[str, str] = {}

    async def clear_abandoned_work(self) -> None:
        while self._abandoned:
            await asyncio.to_thread(remove_tree, self._abandoned.pop())

    def recipes(self) -> tuple[dict[str, Recipe], bool]:
        """Those that can be read, and whether that is all. A file that cannot be read is left as it is."""
        recipes, complete = {}, True
        for path in sorted(self._recipes.glob("[!.]*.json")):
            try:
                data = path.read_bytes()
                if (version := msgspec.json.decode(data, type=_Versioned).version) > RECIPE_VERSION:
                    raise ValueError(f"it has format {version}, from a later sandboxd")
                recipes[path.stem] = msgspec.json.decode(data, type=_StoredRecipe).recipe
            except (OSError, ValueError, msgspec.DecodeError) as error:
                complete = False
                journal.log("error", "bad_recipe", f"cannot read {path}: {error}", template=path.stem)
        return recipes, complete

    async def save_recipe(self, name: str, recipe: Recipe) -> None:
        data = msgspec.json.format(msgspec.json.encode(_StoredRecipe(RECIPE_VERSION, recipe))) + b"\n"
        await asyncio.to_thread(write_atomically, self._recipes / f"{name}.json", data, durable=True)

    def remove_recipe(self, name: str) -> None:
        (self._recipes / f"{name}.json").unlink(missing_ok=True)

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

    def remove_roots(self, keep: Set[str], older_than: float) -> None:
        """A fresh upload stays, since its recipe is still to come."""
        kept = {self.root(rootfs) for rootfs in keep}
        for path in self._roots.iterdir():
            if path not in kept and path.stat().st_mtime < older_than:
                path.unlink()

    async def root_digest(self, rootfs: str) -> str:
        path = self.root(rootfs)
        try:
            identity = file_identity(path)
            if rootfs.startswith(DIGEST_PREFIX):
                return rootfs
            if identity not in self._digests:
                self._digests[identity] = DIGEST_PREFIX + await asyncio.to_thread(
                    self._remembered_digest, path, identity
                )
        except OSError as error:
            raise TemplateError(
                f"cannot read the root files {path}: {error.strerror}",
                "install sandboxd-guest, or set the template's rootfs to a tar archive",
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

    async def publish(self, folder: Path, key: str) -> None:
        await asyncio.to_thread(sync_tree, folder)
        folder.rename(self.image(key))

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
