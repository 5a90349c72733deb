"""Copy into a sandbox. Files go one by one, since each is then replaced whole or not at all."""

import os
import posixpath
import stat
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from sandboxd.client.calls import CHUNK
from sandboxd.client.copying.guest_files import LeftOut, Sandbox, check_ran, is_directory, own_name, until
from sandboxd.errors import InvalidRequest

# Hides the round trips of small files.
_AT_ONCE = 8


def copy_in(source: str, sandbox: Sandbox, target: str, user: str | None, stop: threading.Event) -> LeftOut:
    is_tree = stat.S_ISDIR(os.stat(source).st_mode)
    if target.endswith("/") or is_directory(sandbox, target):
        target = posixpath.join(target, own_name(source))
    upload = _Upload(sandbox, user, stop)
    if not is_tree:
        upload.file(source, target)
        return []
    steps = list(upload.tree(source, target))
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        for step in [threads.submit(step) for step in steps]:
            step.result()
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)
    return upload.left_out


class _Upload:
    def __init__(self, sandbox: Sandbox, user: str | None, stop: threading.Event) -> None:
        self._sandbox = sandbox
        self._user = user
        self._stop = stop
        self.left_out: LeftOut = []

    def tree(self, source: str, target: str) -> Iterator[Callable[[], None]]:
        """The steps, which may run in any order."""
        with os.scandir(source) as scan:
            entries = sorted(scan, key=lambda entry: entry.name)
        # A file makes its own directories, with no program of the image.
        if not any(e.is_file(follow_symlinks=False) or e.is_dir(follow_symlinks=False) for e in entries):
            self._program("mkdir", "-p", "--", target)
        for entry in entries:
            path = posixpath.join(target, entry.name)
            if not _is_text(entry.name):
                raise InvalidRequest(
                    f"the name of {entry.path!r} is not UTF-8", "rename it, or copy an archive"
                )
            if entry.is_symlink():
                yield partial(self._link, os.readlink(entry), path)
            elif entry.is_dir():
                yield from self.tree(entry.path, path)
            elif entry.is_file():
                yield partial(self.file, entry.path, path)
            else:
                self.left_out.append((entry.path, "it is a device, pipe or socket"))

    def file(self, source: str, target: str) -> None:
        with open(source, "rb") as file:
            status = os.fstat(file.fileno())
            mode = status.st_mode & 0o777 if stat.S_ISREG(status.st_mode) else None
            chunks = until(self._stop, iter(partial(file.read, CHUNK), b""))
            self._sandbox.write(target, chunks, mode=mode, user=self._user)

    def _link(self, text: str, path: str) -> None:
        self._program("mkdir", "-p", "--", posixpath.dirname(path))
        self._program("ln", "-sfT", "--", text, path)

    def _program(self, *argv: str) -> None:
        result = self._sandbox.exec(argv, user=self._user)
        check_ran(argv[0], result, result.stderr)


def _is_text(name: str) -> bool:
    return name.encode(errors="replace").decode() == name
