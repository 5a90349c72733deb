"""The store's `work/`: whatever is half made or half deleted. What is not in hand there is a leftover."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from sandboxd.host.files import names_in, own_folder, remove_tree


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self._path = own_folder(path)
        self._in_hand: set[str] = set()

    def make(self) -> Path:
        """An empty folder, which the caller must `delete`."""
        (folder := self._new_path()).mkdir()
        self._in_hand.add(folder.name)
        return folder

    def take(self, folder: Path) -> Path:
        """Move a folder out of the store at once. The caller must `delete` what this returns."""
        moved = folder.rename(self._new_path())
        self._in_hand.add(moved.name)
        return moved

    async def delete(self, folder: Path) -> None:
        try:
            await asyncio.to_thread(remove_tree, folder)
        finally:
            self._in_hand.discard(folder.name)

    @asynccontextmanager
    async def workspace(self) -> AsyncIterator[Path]:
        folder = self.make()
        try:
            yield folder
        finally:
            await self.delete(folder)

    async def leftovers(self) -> list[Path]:
        """No name is used twice, so these stay leftovers."""
        names = set(await asyncio.to_thread(names_in, self._path)) - self._in_hand
        return [path for name in names if (path := self._path / name).exists()]

    def _new_path(self) -> Path:
        return own_folder(self._path) / secrets.token_hex(8)
