"""File operations that the store and the jails need. They block, so call them on a worker thread."""

import ctypes
import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path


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


def own_folder(path: Path) -> Path:
    """A private folder of the store or the runtime folder, made again if it has been deleted."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def names_in(folder: Path) -> list[str]:
    """Empty if there is no such folder."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def remove_tree(folder: str | Path) -> None:
    """Delete a folder, even one that holds read-only folders, or in which another process deletes too."""
    unlocked = False
    while os.path.lexists(folder):
        try:
            with suppress(FileNotFoundError):  # rmtree gives up at the first file that is gone already
                if os.path.islink(folder) or not os.path.isdir(folder):
                    os.unlink(folder)
                else:
                    shutil.rmtree(folder)
        except PermissionError:
            if unlocked:
                raise
            unlocked = True
            for parent, names, _ in os.walk(folder):
                for path in (os.path.join(parent, name) for name in names):
                    if not os.path.islink(path):
                        os.chmod(path, 0o700)


def sync_files(folder: Path) -> None:
    """Flush a folder's own few files, without waiting for the rest of a busy file system."""
    for path in (*folder.iterdir(), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
