"""Images on this machine, read into a stream for the daemon, which opens no path that a caller names."""

import os
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from sandboxd.client.calls import CHUNK, Call, PathLike, encode
from sandboxd.errors import InvalidRequest
from sandboxd.model.layout import INDEX, Descriptor, Index, Manifest, choose_image
from sandboxd.model.template import MAX_BATCH, Imported, Recipe, TemplateList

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
                return _tar(self._layout_files())
            self.path.stat()
        except OSError as error:
            raise InvalidRequest(
                f"cannot read {error.filename}: {error.strerror}", "give a whole OCI layout or image archive"
            ) from None
        except (ValueError, msgspec.DecodeError) as error:
            raise InvalidRequest(f"cannot use {self.path}: {error}") from None
        return _read(self.path)

    def in_upload(self, digest: str) -> str:
        """A recipe's `image`."""
        return f"{digest}#{self.name}" if self.name and not self.path.is_dir() else digest

    def _layout_files(self) -> dict[str, bytes | Path]:
        image = choose_image(msgspec.json.decode((self.path / INDEX).read_bytes(), type=Index), self.name)
        files: dict[str, bytes | Path] = {
            "oci-layout": _LAYOUT_MARK,
            INDEX: msgspec.json.encode(Index([image])),
        }
        pending: list[Descriptor] = [image]
        while pending:
            if (blob := pending.pop().path) not in files:
                manifest = msgspec.json.decode(data := (self.path / blob).read_bytes(), type=Manifest)
                files[blob] = data
                # A layout often holds only some of the platforms that it lists.
                pending += [it for it in manifest.manifests or () if (self.path / it.path).exists()]
                for part in filter(None, (manifest.config, *(manifest.layers or ()))):
                    files[part.path] = (self.path / part.path).resolve(strict=True)
        return files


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


def _read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def _tar(files: Mapping[str, bytes | Path]) -> Iterator[bytes]:
    for name, content in files.items():
        entry = tarfile.TarInfo(name)
        entry.size = len(content) if isinstance(content, bytes) else content.stat().st_size
        yield entry.tobuf()
        yield from [content] if isinstance(content, bytes) else _read(content)
        if padding := -entry.size % tarfile.BLOCKSIZE:
            yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)
