"""Swap files in the store, for parked sandboxes. They exist only while some sandbox is parked."""

import asyncio
import itertools
import os
import re
import shutil
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Protocol

import psutil

from sandboxd.errors import HostError
from sandboxd.host.files import names_in
from sandboxd.host.launcher.client import Launcher
from sandboxd.host.locks import exclusive
from sandboxd.host.programs import find_program
from sandboxd.model.units import MIB, format_size

# `doctor` knows the files by this name, and so does the holder's unit, which removes them when it stops.
_PREFIX = "sandboxd-parked."
_SMALLEST = 256 * MIB
_HEADER = MIB
# Another worker may have added a file, and be about to fill it.
_FIRST_USE_WITHIN = 10.0


class Space(Protocol):
    def room_for(self, size: int) -> AbstractContextManager[None]: ...


class SwapFiles:
    def __init__(self, store: Path, launcher: Launcher, space: Space) -> None:
        self._store, self._folder = store, store / "parked"
        self._launcher, self._space = launcher, space

    async def require(self, size: int, limit: int | None) -> None:
        """Have this much swap free: the host's own, or files of at most `limit` bytes in all."""
        if psutil.swap_memory().free >= size:
            return
        self._folder.mkdir(mode=0o700, exist_ok=True)
        async with exclusive(self._folder):
            if (missing := size - psutil.swap_memory().free) <= 0:
                return
            if limit is None:
                if await asyncio.to_thread(_kubelet_runs):
                    raise HostError("a kubelet runs here, and may refuse swap", "set leases.park_space")
                limit = shutil.disk_usage(self._store).total // 2
            held = sum(path.stat().st_size for path in self._files())
            # Linux takes under 30 swap files, so each adds half as much again as there is.
            wanted = min(max(missing + _HEADER, held // 2, _SMALLEST), limit - held)
            if wanted < missing + _HEADER:
                raise HostError(f"parked sandboxes fill {format_size(held)}", "raise leases.park_space")
            with self._space.room_for(wanted):
                await self._add(wanted)

    async def remove(self, *, all_of_them: bool) -> None:
        """Those that are empty, or `all_of_them`, which brings back the pages of the host's programs."""
        if not self._files():
            return
        async with exclusive(self._folder):
            used = _in_use()
            for path in self._files():
                is_new = time.time() - path.stat().st_mtime < _FIRST_USE_WITHIN
                if not is_new and (all_of_them or not used.get(path.name)):
                    if path.name in used:
                        await self._run("swapoff", path)
                    await asyncio.to_thread(path.unlink)

    def _files(self) -> list[Path]:
        return [self._folder / name for name in names_in(self._folder)]

    async def _add(self, size: int) -> None:
        path = next(it for n in itertools.count() if not (it := self._folder / f"{_PREFIX}{n}").exists())
        path.touch(mode=0o600)
        try:
            with suppress(HostError):  # only Btrfs needs it, and takes it
                await self._run("chattr", "+C", path)
            with path.open("wb") as file:
                await asyncio.to_thread(os.posix_fallocate, file.fileno(), 0, size)
            await self._run("mkswap", path)
            # Discarding has the disk forget the pages of a sandbox that has ended.
            await self._run("swapon", "--discard=pages", path)
        except (HostError, OSError):
            path.unlink()
            raise

    async def _run(self, name: str, *arguments: str | Path) -> None:
        """Through the launcher, since the daemon's unit forbids the system calls for swap."""
        ending = await self._launcher.run([find_program(name, "install util-linux"), *map(str, arguments)])
        if ending.code:
            raise HostError(f"{name} {ending}", "put `store` on XFS or ext4, or give the host swap")


def _in_use() -> dict[str, int]:
    """The KiB in each of these files that is on, by its name."""
    swaps = Path("/proc/swaps").read_text(errors="replace")
    found = re.findall(rf"/({re.escape(_PREFIX)}\d+)\s+file\s+\d+\s+(\d+)", swaps)
    return {name: int(used) for name, used in found}


def _kubelet_runs() -> bool:
    return any(process.info["name"] == "kubelet" for process in psutil.process_iter(["name"]))
