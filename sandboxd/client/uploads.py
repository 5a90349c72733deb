"""Send an image on this machine to the daemon, which opens no path that a caller names."""

import os
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import msgspec

from sandboxd.client import calls
from sandboxd.client.calls import Call, PathLike
from sandboxd.client.transport import Transport
from sandboxd.errors import InvalidRequest, NotFound, TemplateError
from sandboxd.model.layout import INDEX, MANIFEST_TYPE, Descriptor, Index, digest_of, short
from sandboxd.model.template import MissingRoots, RootsQuery, RootUploaded
from sandboxd.saved_images import Archive, Layout, SavedImage, file_chunks

#: Called with the bytes sent so far, and all that have to be.
Progress = Callable[[int, int], None]

UPLOAD = Call("POST", "/v1/roots", RootUploaded, None, False, calls.BYTES, overdue_after=calls.SLOW)

_TRANSPORT = re.compile(r"(?:oci|oci-archive|docker-archive):([^:]+)(?::(.*))?", re.DOTALL)
_LAYOUT_MARK = b'{"imageLayoutVersion":"1.0.0"}'


def is_local(source: str) -> bool:
    """Whether text that a user typed names files here, rather than an image in a registry."""
    looks_like_path = source.startswith(("/", ".", "~")) or (
        ":" not in source and source.endswith((".tar", ".tar.gz", ".tgz"))
    )
    return looks_like_path or bool(_TRANSPORT.fullmatch(source)) or os.path.isfile(f"{source}/{INDEX}")


async def upload_image(transport: Transport, source: PathLike, progress: Progress | None) -> str:
    """`source` is a path, or oci:DIR[:TAG], oci-archive:FILE[:TAG] or docker-archive:FILE[:NAME]."""
    match = _TRANSPORT.fullmatch(source) if isinstance(source, str) else None
    path, name = Path(os.path.expanduser(match[1] if match else source)), (match and match[2]) or ""
    with ExitStack() as files:
        image = await transport.offload(lambda: _find(path, name, files))
        if image and (missing := await _missing(transport, image)) is not None:
            return await _send_parts(transport, image, missing, progress)
    if image and path.is_dir():
        sender = _Sender(transport, progress, sum(part.size for part in image.parts))
        return await sender.send(_as_archive(image))
    digest = await _Sender(transport, progress, path.stat().st_size).send(file_chunks(path))
    return f"{digest}#{name}" if name else digest


def _find(path: Path, name: str, files: ExitStack) -> SavedImage | None:
    """None for an archive that has to go whole: its image may be named later, or it is a pipe."""
    try:
        if path.is_dir():
            return Layout(path).image(name)
        if path.is_fifo():
            return None
        with suppress(TemplateError):
            return Archive(files.enter_context(path.open("rb"))).image(name)
    except OSError as error:
        raise InvalidRequest(
            f"cannot read {error.filename or path}: {error.strerror}",
            "give a whole OCI layout or image archive",
        ) from None
    except TemplateError as error:
        raise InvalidRequest(f"cannot use {path}: {error.message}", error.hint) from None
    return None


async def _missing(transport: Transport, image: SavedImage) -> set[str] | None:
    """None where only a whole archive is taken, as by the first release."""
    query = calls.encode(RootsQuery([part.digest for part in image.parts]))
    with suppress(NotFound):
        return set((await transport.send(Call("POST", "/v1/roots/missing", MissingRoots, query))).digests)
    return None


async def _send_parts(
    transport: Transport, image: SavedImage, missing: set[str], progress: Progress | None
) -> str:
    parts = [part for part in image.parts if part.digest in missing]
    sender = _Sender(transport, progress, sum(part.size for part in parts) + len(image.manifest))
    for part in parts:
        if await sender.send(part.chunks()) != part.digest:
            raise TemplateError(
                f"the image is damaged or cut short: its blob {short(part.digest)} does not match its digest",
                "save it again",
            )
    return await sender.send(iter([image.manifest]))


@dataclass
class _Sender:
    _transport: Transport
    _progress: Progress | None
    _total: int
    _sent: int = 0

    async def send(self, chunks: Iterator[bytes]) -> str:
        return (await self._transport.send(UPLOAD, cast(BinaryIO, _AsFile(self._counted(chunks))))).digest

    def _counted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._sent += len(chunk)
            if self._progress:
                self._progress(self._sent, max(self._sent, self._total))
            yield chunk


@dataclass
class _AsFile:
    """The asyncio client reads a file in a thread, and finding a place in a compressed archive is slow."""

    _chunks: Iterator[bytes]

    def read(self, _: int) -> bytes:
        return next(self._chunks, b"")


def _as_archive(image: SavedImage) -> Iterator[bytes]:
    manifest = Descriptor(digest_of(image.manifest), len(image.manifest), MANIFEST_TYPE)
    index = msgspec.json.encode(Index([manifest]))
    for name, data in (("oci-layout", _LAYOUT_MARK), (INDEX, index), (manifest.path, image.manifest)):
        yield from _member(name, len(data), [data])
    for part in image.parts:
        yield from _member(Descriptor(part.digest, part.size).path, part.size, part.chunks())
    yield bytes(2 * tarfile.BLOCKSIZE)


def _member(name: str, size: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    entry = tarfile.TarInfo(name)
    entry.size = size
    yield entry.tobuf()
    yield from chunks
    if padding := -size % tarfile.BLOCKSIZE:
        yield bytes(padding)
