"""File operations that the store and the jails need. They block, so call them on a worker thread."""

import asyncio
import ctypes
import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def read_or_empty(path: str | Path) -> str:
    """A small file of /proc, /sys or /etc, without the space around it. Empty if it cannot be read."""
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_identity(path: Path) -> str:
    """A key that changes whenever the file is replaced or written. The content is not read."""
    stat = path.stat()
    return f"{path}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def write_atomically(path: Path, data: bytes, *, durable: bool) -> None:
    """Readers see the old content or the new. A `durable` write also survives a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise


def sync_tree(folder: Path) -> None:
    """Flush a folder's whole file system: for a root's many files, one call is far quicker than one each."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(folder))
    finally:
        os.close(descriptor)


def remove_tree(folder: Path) -> None:
    """Delete a folder, even where an archive has left folders in it that their owner may not write to."""
    try:
        shutil.rmtree(folder)
    except FileNotFoundError:
        pass
    except PermissionError:
        for parent, names, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in names):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
        shutil.rmtree(folder)


def sync_files(folder: Path) -> None:
    """Flush a folder's own few files, without waiting for the rest of a busy file system."""
    for path in (*folder.iterdir(), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


async def to_its_end(work: Callable[..., object], *arguments: object) -> None:
    """Run `work` on a worker thread, and wait for its end even if the caller is cancelled."""
    await finishing(asyncio.get_running_loop().run_in_executor(None, work, *arguments))


async def finishing(work: asyncio.Future[T]) -> T:
    """Await `work`. A cancelled caller waits for it too, or the caller's clean-up would race the work."""
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        await asyncio.wait([work])
        work.exception()
        raise
