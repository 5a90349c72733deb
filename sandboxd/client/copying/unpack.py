"""Unpack a tar stream that a guest wrote, and that may therefore hold anything.

tarfile only parses here. Its `extract` follows links, and Debian 12's has no filters.
"""

import errno
import io
import os
import shutil
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from sandboxd.errors import FileError

# Deeper trees would overflow the stack of whatever walks or removes them.
_MAX_DEPTH = 200
# tarfile holds a member's headers in memory, however long they claim to be.
_MAX_HEADERS = 1 << 20


def unpack(chunks: Iterable[bytes], root: Path) -> list[tuple[str, str]]:
    """Make the directory `root` from the archive. Returns the names that were left out, with reasons.

    Nobody else may be able to write to `root`'s parent. Owners and set-id bits are dropped.
    """
    stream = _Stream(chunks)
    tree = _Tree(root)
    try:
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            while member := archive.next():
                stream.allowance = member.size + _MAX_HEADERS
                tree.add(archive, member)
                stream.allowance = _MAX_HEADERS
            # tarfile takes a damaged or missing header for the end, which is really all zeros.
            while stream.read(tarfile.RECORDSIZE):
                pass
            if stream.data_ends > archive.offset or stream.position < archive.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("a header is missing or wrong")
        tree.make_links()
    except (
        tarfile.TarError,
        ValueError,
        IndexError,
        OverflowError,
        RecursionError,
        FileExistsError,
    ) as error:
        raise _refused(f"it is damaged ({error})") from None
    except OSError as error:
        if error.errno not in (errno.ENAMETOOLONG, errno.ENOTDIR):
            raise
        raise _refused(f"one of its paths cannot be made here ({error.strerror})") from None
    return tree.left_out


def _refused(cause: str) -> FileError:
    return FileError(f"refused the sandbox's archive: {cause}", "nothing was copied")


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._unread = io.BytesIO()
        self.allowance = _MAX_HEADERS
        self.position = 0
        #: Just past the last byte that is not zero.
        self.data_ends = 0

    def read(self, size: int = -1) -> bytes:
        if not (data := self._unread.read(size)):
            self._unread = io.BytesIO(next(self._chunks, b""))
            data = self._unread.read(size)
        if kept := len(data.rstrip(b"\0")):
            self.data_ends = self.position + kept
        self.position += len(data)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise tarfile.ReadError("a header is too long")
        return data


class _Tree:
    """No link exists until the end, and none is made inside another, so no path can lead through one."""

    def __init__(self, root: Path) -> None:
        root.mkdir()
        self._root = root
        self._links: list[tuple[Path, str]] = []
        self.left_out: list[tuple[str, str]] = []

    def add(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        path = self._path(member.name)
        if path == self._root and member.isdir():
            return
        if member.size < 0 or member.issparse():
            raise tarfile.ReadError(f"{member.name!r} has an odd size")
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.isdir():
            path.mkdir(member.mode & 0o777 | 0o700, exist_ok=True)
        elif member.isreg() and (content := archive.extractfile(member)):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777), "wb") as file:
                shutil.copyfileobj(content, file)
            with suppress(OverflowError, ValueError):
                os.utime(path, (member.mtime, member.mtime))
        elif member.islnk() and (first := self._path(member.linkname)).is_file():
            os.link(first, path)
        elif member.issym() and _stays_inside(member.linkname, len(path.relative_to(self._root).parts) - 1):
            self._links.append((path, member.linkname))
        elif member.issym() or member.islnk():
            self.left_out.append((member.name, f"its link to {member.linkname} may lead out of the copy"))
        else:
            self.left_out.append((member.name, "it is a device or a pipe"))

    def make_links(self) -> None:
        for path, text in self._links:
            path.symlink_to(text)

    def _path(self, name: str) -> Path:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts:
            raise _refused(f"{name[:200]!r} lies outside the directory")
        if len(path.parts) > _MAX_DEPTH:
            raise _refused(f"it is more than {_MAX_DEPTH} directories deep")
        return self._root / path


def _stays_inside(link: str, depth: int) -> bool:
    """`..` may only lead the way: after another link it could climb from anywhere."""
    path = PurePosixPath(link)
    climbs = path.parts.count("..")
    return bool(link) and not path.is_absolute() and climbs <= depth and ".." not in path.parts[climbs:]
