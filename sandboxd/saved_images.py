"""Images saved as files: OCI layouts, OCI archives and those of `docker save`. All of this blocks."""

import hashlib
import lzma
import posixpath
import re
import tarfile
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

from sandboxd.errors import InvalidRequest, TemplateError
from sandboxd.model.bounded_tar import BoundedTar
from sandboxd.model.layout import (
    CONFIG_TYPE,
    INDEX,
    LARGEST_JSON,
    LAYER_TYPE,
    BadImage,
    Descriptor,
    ImageManifest,
    Index,
    choose_image,
    choose_platform,
    digest_of,
    read_manifest,
    short,
)
from sandboxd.model.reference import parse_reference
from sandboxd.model.units import MIB, format_size

T = TypeVar("T")

_DOCKER_LIST = "manifest.json"
_FULL_NAME = "io.containerd.image.name"
_NAMED_BY_DIGEST = re.compile(r"blobs/sha256/([0-9a-f]{64})")
_LARGEST_LIST = 16 * MIB
_DEEPEST_INDEX = 4


@dataclass(frozen=True)
class Part:
    """A config or a layer. Whoever reads its bytes has to compare them with `digest`."""

    digest: str
    size: int
    chunks: Callable[[], Iterator[bytes]]
    #: In its archive. A compressed one is quick to read only from front to back.
    position: int


@dataclass(frozen=True)
class SavedImage:
    manifest: bytes
    config: Part
    layers: list[Part]

    @property
    def parts(self) -> list[Part]:
        """Each once, in the order that is quickest to read."""
        unique = {part.digest: part for part in (self.config, *self.layers)}
        return sorted(unique.values(), key=lambda part: part.position)


class _DockerEntry(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


def _damaged(cause: object) -> BadImage:
    return BadImage(f"the image is damaged or cut short: {cause}", "save it again")


class SavedImages(ABC):
    @abstractmethod
    def _part(self, name: str, digest: str) -> Part | None:
        """The file of that name."""

    def image(self, wanted: str) -> SavedImage:
        """The one of that name, or the only one."""
        return self._follow(choose_image(self._decode(INDEX, Index), wanted))

    def all(self) -> list[tuple[list[str], SavedImage]]:
        """Each with its names."""
        named: dict[str, tuple[list[str], SavedImage]] = {}
        for entry in self._decode(INDEX, Index).manifests or ():
            if not entry.platform or entry.platform.fits:
                names, _ = named.setdefault(entry.digest, ([], self._follow(entry)))
                names += filter(None, [(entry.annotations or {}).get(_FULL_NAME, entry.name)])
        return list(named.values())

    def _follow(self, entry: Descriptor) -> SavedImage:
        for _ in range(_DEEPEST_INDEX):
            if digest_of(data := self._read(entry.path, LARGEST_JSON)) != entry.digest:
                raise _damaged(f"the manifest {short(entry.digest)} does not match its digest")
            if isinstance(found := read_manifest("the image", data), ImageManifest):
                config, *layers = (self._require(it.path, it.digest) for it in (found.config, *found.layers))
                return SavedImage(data, config, layers)
            entry = choose_platform("the image", found)
        raise _damaged("its indexes lead only to other indexes")

    def _require(self, name: str, digest: str = "") -> Part:
        if part := self._part(name, digest):
            return part
        raise _damaged(f"no such file as {name[:200]!r}")

    def _read(self, name: str, limit: int) -> bytes:
        if (part := self._require(name)).size > limit:
            raise BadImage(f"the image's {name} is over {format_size(limit)}")
        return b"".join(part.chunks())

    def _decode(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self._read(name, _LARGEST_LIST), type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise _damaged(f"{name}: {error}") from None


class Layout(SavedImages):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _part(self, name: str, digest: str) -> Part:
        path = self._folder / name
        return Part(digest, path.stat().st_size, partial(file_chunks, path), 0)


class Archive(SavedImages):
    """`file` must stay open while parts are read, which several threads may do at once."""

    def __init__(self, file: BinaryIO) -> None:
        self._turn = threading.Lock()
        self._digests: dict[int, str] = {}
        with reading():
            self._tar = BoundedTar.open(fileobj=file)
            self._members = {posixpath.normpath(member.name): member for member in self._tar}
        if not self._members.keys() & {_DOCKER_LIST, INDEX}:
            raise BadImage(
                "the archive is cut short, or is neither an OCI archive nor from `docker save`",
                "give an archive of root files, as from `docker export`, as the rootfs",
            )

    def image(self, wanted: str) -> SavedImage:
        if _DOCKER_LIST not in self._members:
            return super().image(wanted)
        return self._from_docker(_choose_entry(self._decode(_DOCKER_LIST, list[_DockerEntry]), wanted))

    def all(self) -> list[tuple[list[str], SavedImage]]:
        if _DOCKER_LIST not in self._members:
            return super().all()
        entries = self._decode(_DOCKER_LIST, list[_DockerEntry])
        return [(entry.repo_tags or [], self._from_docker(entry)) for entry in entries]

    def _from_docker(self, entry: _DockerEntry) -> SavedImage:
        """Docker's list has no digests, so the manifest is made here."""
        names = [entry.config, *(entry.layers or ())]
        for name in sorted(names, key=lambda name: self._require(name).position):
            if (part := self._require(name)).position not in self._digests:
                self._digests[part.position] = _digest(name, part)
        config, *layers = (self._require(it, self._digests[self._require(it).position]) for it in names)
        manifest = ImageManifest(
            Descriptor(config.digest, config.size, CONFIG_TYPE),
            [Descriptor(layer.digest, layer.size, LAYER_TYPE) for layer in layers],
        )
        return SavedImage(msgspec.json.encode(manifest), config, layers)

    def _part(self, name: str, digest: str) -> Part | None:
        member = self._members.get(name := posixpath.normpath(name))
        # `docker save` links a layer to its twin. A link leads only to another member, never to the host.
        if member and (member.issym() or member.islnk()):
            start = posixpath.dirname(name) if member.issym() else ""
            member = self._members.get(posixpath.normpath(posixpath.join(start, member.linkname)))
        if not (member and member.isreg()) or member.issparse():
            return None
        return Part(digest, member.size, partial(self._chunks, member), member.offset)

    def _chunks(self, member: tarfile.TarInfo) -> Iterator[bytes]:
        file = self._tar.extractfile(member)
        while file:
            with self._turn, reading():
                chunk = file.read(MIB)
            if not chunk:
                return
            yield chunk


def file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(MIB):
            yield chunk


@contextmanager
def reading() -> Iterator[None]:
    """Around reads of an archive, whose damage shows in many ways."""
    try:
        yield
    except (
        tarfile.TarError,
        EOFError,
        zlib.error,
        lzma.LZMAError,
        ValueError,
        RecursionError,
        OSError,
    ) as error:
        if isinstance(error, OSError) and error.errno:  # gzip's and bzip2's complaints have no number
            raise
        raise _damaged(str(error).partition(":\n")[0]) from None


def _digest(name: str, part: Part) -> str:
    if match := _NAMED_BY_DIGEST.fullmatch(name):
        return f"sha256:{match[1]}"
    digest = hashlib.sha256()
    for chunk in part.chunks():
        digest.update(chunk)
    return f"sha256:{digest.hexdigest()}"


def _choose_entry(entries: list[_DockerEntry], wanted: str) -> _DockerEntry:
    if len(entries) == 1 and not wanted:
        return entries[0]
    for entry in entries:
        if any(_in_full(tag) == _in_full(wanted) for tag in entry.repo_tags or ()):
            return entry
    known = ", ".join(tag for entry in entries for tag in entry.repo_tags or ())[:500] or "none with a name"
    cause = f"has no image {wanted!r}" if wanted else f"holds {len(entries)} images"
    raise TemplateError(f"the archive {cause}", f"name one of: {known}")


def _in_full(name: str) -> str:
    try:
        return str(parse_reference(name))
    except InvalidRequest:
        return name
