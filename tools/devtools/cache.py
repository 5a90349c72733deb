"""Build results, kept under a hash of their inputs."""

import fcntl
import hashlib
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import say
from .paths import CACHE


def files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("*") if file.is_file() and "__pycache__" not in file.parts)


def digest(*inputs: str | Path) -> str:
    """Covers strings, and the contents and relative names of files, so that two clones agree."""
    parts: list[bytes] = []
    for item in inputs:
        if isinstance(item, str):
            parts.append(item.encode())
            continue
        for file in files_under(item):
            parts += [bytes(file.relative_to(item.parent)), file.read_bytes()]
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


@contextmanager
def locked(path: Path, waiting_for: str = "") -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if waiting_for:
                say(f"waiting for {waiting_for}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(name: str, key: str, what: str, build: Callable[[Path], None]) -> Path:
    """Returns the directory that `build` filled. It is published by rename, so it is whole or absent."""
    result = CACHE / f"{name}-{key}"
    if result.exists():
        return result
    with locked(CACHE / f"{name}.lock", f"another build of {what}"):
        if not result.exists():
            say(f"building {what}")
            started = time.monotonic()
            partial = CACHE / f"{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            build(partial)
            partial.rename(result)
            say(f"built {what} in {time.monotonic() - started:.0f} s")
    return result
