"""What copies in both directions need to know of a sandbox's files."""

import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from sandboxd.client.handles import Command
from sandboxd.errors import FileError, FileNotFound
from sandboxd.model.command import ExecResult

_NO_SUCH_PROGRAM = 127
#: The names that a copy left out, each with its reason.
LeftOut = list[tuple[str, str]]


class Sandbox(Protocol):
    """The calls of a blocking sandbox that a copy makes."""

    @property
    def exec(self) -> Callable[..., ExecResult]: ...
    @property
    def start(self) -> Callable[..., Command]: ...
    @property
    def write(self) -> Callable[..., None]: ...
    def read_chunks(self, path: str) -> Iterator[bytes]: ...


def until(stop: threading.Event, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Another thread sets `stop` to abandon a copy."""
    for chunk in chunks:
        if stop.is_set():
            raise InterruptedError
        yield chunk


def is_directory(sandbox: Sandbox, path: str) -> bool:
    """Asks no program of the image: behind a slash, anything but a directory is not found."""
    try:
        next(sandbox.read_chunks(path + "/"), None)
    except FileError as error:
        return not isinstance(error, FileNotFound)
    return False


def own_name(path: str) -> str:
    """What `path` is called inside a target directory. Empty for `dir/.`, which means its contents."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


def check_ran(program: str, result: ExecResult, stderr: bytes) -> None:
    if result.exit_code == _NO_SUCH_PROGRAM:
        raise FileError(
            f"this copy needs {program} in the sandbox", "add it to the image, or copy single files"
        )
    if not result.ok:
        cause = stderr.decode(errors="replace").strip().partition("\n")[0][:300]
        raise FileError(f"{program} failed in the sandbox: {cause or f'exit status {result.exit_code}'}")
