"""Images on this machine, read into a stream for the daemon, which opens no path that a caller names."""

import os
import re
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sandboxd.client.calls import Call, PathLike, encode
from sandboxd.errors import InvalidRequest, TemplateError
from sandboxd.model.layout import INDEX, MANIFEST_TYPE, Descriptor, Index, digest_of
from sandboxd.model.template import MAX_BATCH, Imported, Recipe, TemplateList
from sandboxd.saved_images import Layout, SavedImage, file_chunks

_TRANSPORT = re.compile(r"(?:oci|oci-archive|docker-archive):([^:]+)(?::(.*))?", re.DOTALL)
_LAYOUT_MARK = b'{"imageLayoutVersion":"1.0.0"}'
_IMPORT_BATCH = 500


@dataclass(frozen=True)
class LocalImage:
    """An OCI layout, or an OCI or `docker save` archive. `name` picks one of several images."""

    path: Path
    name: str = ""

    @classmethod
    def parse(cls, source: PathLike) -> "LocalImage":
        """A path, or as skopeo has it: oci:DIR[:TAG], oci-archive:FILE[:TAG], docker-archive:FILE[:NAME]."""
        match = _TRANSPORT.fullmatch(source) if isinstance(source, str) else None
        path, name = (match[1], match[2] or "") if match else (source, "")
        return cls(Path(os.path.expanduser(path)), name)

    def chunks(self) -> Iterator[bytes]:
        """A tar archive. Of a layout it holds the one image alone, and always the same bytes."""
        try:
            if self.path.is_dir():
                return _as_archive(Layout(self.path).image(self.name))
            self.path.stat()
        except OSError as error:
            raise InvalidRequest(
                f"cannot read {error.filename}: {error.strerror}", "give a whole OCI layout or image archive"
            ) from None
        except TemplateError as error:
            raise InvalidRequest(f"cannot use {self.path}: {error.message}", error.hint) from None
        return file_chunks(self.path)

    def in_upload(self, digest: str) -> str:
        """A recipe's `image`."""
        return f"{digest}#{self.name}" if self.name and not self.path.is_dir() else digest


def is_local(source: str) -> bool:
    """Whether text that a user typed names files here, rather than an image in a registry."""
    looks_like_path = source.startswith(("/", ".", "~")) or (
        ":" not in source and source.endswith((".tar", ".tar.gz", ".tgz"))
    )
    return looks_like_path or bool(_TRANSPORT.fullmatch(source)) or os.path.isfile(f"{source}/{INDEX}")


def import_templates(recipes: Mapping[str, Recipe]) -> Iterator[Call[Imported]]:
    pairs = list(recipes.items())
    for start in range(0, len(pairs), _IMPORT_BATCH):
        body = encode({"templates": dict(pairs[start : start + _IMPORT_BATCH])})
        yield Call("POST", "/v1/templates", Imported, body)


def total(parts: Sequence[Imported]) -> Imported:
    return Imported(*map(sum, zip(*map(msgspec.structs.astuple, parts), strict=True)))


def prefetch(templates: Sequence[str], images: Sequence[str]) -> Call[TemplateList]:
    lists = {"templates": templates, "images": images}
    body = {key: [names] if isinstance(names, str) else list(names) for key, names in lists.items()}
    if max(map(len, body.values())) > MAX_BATCH:
        raise InvalidRequest(f"a prefetch takes at most {MAX_BATCH} names", "name the next batch alone")
    return Call("POST", "/v1/prefetch", TemplateList, encode(body))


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
