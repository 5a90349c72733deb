"""A tar archive as a tree to pick files from: a build's context, or a part of another stage."""

import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from sandboxd.dockerfile.patterns import Ignored, has_wildcard, matches_part, parts_of
from sandboxd.dockerfile.stages import LARGEST
from sandboxd.errors import InvalidRequest, LimitExceeded
from sandboxd.model.bounded_tar import BoundedTar
from sandboxd.model.image import BESIDE_CONTEXT

_MOST_ENTRIES = 1_000_000
_MOST_LINKS = 40
_IGNORE_FILE = ".dockerignore"


@contextmanager
def reading(what: str) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):  # the host's disk, where gzip's and bzip2's errors have no number
            raise
        cause = str(error).partition(":\n")[0]
        raise InvalidRequest(f"{what} is not a whole tar archive: {cause}") from None


class Archive:
    """Paths have no slash at either end, and the root is "". Every method blocks."""

    def __init__(self, path: Path) -> None:
        self._members = {"": _folder()}
        self._children: dict[str, list[str]] = {}
        with reading("the context"):
            self._tar = BoundedTar.open(path)
            try:
                for member in _members_of(self._tar):
                    if len(self._members) > _MOST_ENTRIES:  # with the folders that are only implied
                        raise LimitExceeded(f"there are over {_MOST_ENTRIES} files", "ignore or copy fewer")
                    self._add(member)
            except BaseException:
                self._tar.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tar.close()

    def member(self, path: str) -> tarfile.TarInfo:
        return self._members[path]

    def open(self, member: tarfile.TarInfo) -> IO[bytes]:
        file = self._tar.extractfile(member)
        assert file
        return file

    def take_dockerfile(self, name: str) -> bytes:
        """Clients send it and .dockerignore even if they are ignored, and then no COPY may see them."""
        if name == "Dockerfile" and name not in self._members and "dockerfile" in self._members:
            name = "dockerfile"
        if (text := self._read(name)) is None:
            raise InvalidRequest(f"the context has no Dockerfile {name!r}", "name it with --file")
        ignored = Ignored(self._read(_IGNORE_FILE) or b"")
        for path in {"/".join(parts_of(name)), _IGNORE_FILE}:
            if (path in ignored or path == BESIDE_CONTEXT) and path in self._members:
                del self._members[path]
                self._children[posixpath.dirname(path)].remove(path)
        return text

    def matching(self, pattern: str) -> list[str]:
        """The paths as the pattern spells them, which may lead through links."""
        found = [""]
        for part in parts_of(pattern):
            if has_wildcard(part):
                names = ((path, self._names_in(path)) for path in found)
                found = [
                    posixpath.join(path, it) for path, its in names for it in its if matches_part(part, it)
                ]
            else:
                found = [posixpath.join(path, part) for path in found]
            if len(found) > _MOST_ENTRIES:  # links can make a small tree endless
                raise LimitExceeded(f"over {_MOST_ENTRIES} paths match {pattern}")
        return sorted(path for path in found if self.resolve(path, last=False) is not None)

    def resolve(self, path: str, *, last: bool = True) -> str | None:
        """With its links followed inside the archive, the `last` part's too. None if nothing is there."""
        here, pending, links = "", path.split("/")[::-1], 0
        while pending:
            part = pending.pop()
            step = posixpath.dirname(here) if part == ".." else posixpath.join(here, part)
            if part in ("", "."):
                continue
            if (member := self._members.get(step)) is None or links > _MOST_LINKS:
                return None
            if member.issym() and (last or pending):
                here, links = "" if member.linkname.startswith("/") else here, links + 1
                pending += member.linkname.split("/")[::-1]
            else:
                here = step
        return here

    def below(self, folder: str) -> Iterator[tuple[str, tarfile.TarInfo]]:
        """All that it holds, each by its path from there."""
        pending = list(self._children.get(folder, ()))
        while pending:
            path = pending.pop()
            yield path[len(folder) :].lstrip("/"), self._members[path]
            if self._members[path].isdir():
                pending += self._children.get(path, ())

    def _names_in(self, path: str) -> list[str]:
        folder = self.resolve(path)
        return [] if folder is None else [posixpath.basename(it) for it in self._children.get(folder, ())]

    def _read(self, name: str) -> bytes | None:
        if (path := self.resolve(name)) is None or not self._members[path].isreg():
            return None
        with reading("the context"):
            return self.open(self._members[path]).read(LARGEST + 1)

    def _add(self, member: tarfile.TarInfo) -> None:
        if len(member.name) > 4096:
            raise InvalidRequest(f"the path {member.name[:200]}... is too long")
        path = "/".join(parts_of(member.name))
        if member.islnk():  # both names then have one member, which is how `copies` knows them
            if (target := self._members.get("/".join(parts_of(member.linkname)))) is None:
                raise InvalidRequest(f"{member.name} is a hard link to a file that is not before it")
            member = target
        is_new = path not in self._members
        if path:
            self._members[path] = member
        while is_new:  # an archive need not list its folders
            self._children.setdefault(folder := posixpath.dirname(path), []).append(path)
            if is_new := folder not in self._members:
                self._members[path := folder] = _folder()


@dataclass(frozen=True)
class Selection:
    """One source of a COPY: a file or folder at `path`, which the Dockerfile knows as `name`."""

    archive: Archive
    path: str
    name: str

    @property
    def member(self) -> tarfile.TarInfo:
        return self.archive.member(self.path)


def _members_of(tar: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    last = None
    try:
        for last in tar:
            yield last
    except tarfile.ReadError:
        # After a Dockerfile from stdin, the `docker` CLI sends no padding. The content must be whole.
        if last is None or (file := tar.extractfile(last)) is None:
            raise
        file.seek(max(last.size - 1, 0))
        file.read()


def _folder() -> tarfile.TarInfo:
    folder = tarfile.TarInfo()
    folder.type, folder.mode = tarfile.DIRTYPE, 0o755
    return folder
