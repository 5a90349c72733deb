"""Uploaded image archives: which kind one is, and which of its images is meant."""

import re
import shutil
import tarfile
import zlib
from pathlib import Path

import msgspec

from sandboxd.errors import InvalidRequest, TemplateError
from sandboxd.model.layout import INDEX, Index, choose_image
from sandboxd.model.layout import BadImage as BadImage
from sandboxd.model.reference import parse_reference
from sandboxd.model.units import MIB

_LAYOUT_FILE = re.compile(r"index\.json|oci-layout|blobs/sha256/[0-9a-f]{64}")
_SAVED_LIST = "manifest.json"
_LARGEST_LIST = 16 * MIB


class _Saved(msgspec.Struct):
    tags: list[str] | None = msgspec.field(name="RepoTags", default=None)


def open_archive(archive: Path, wanted: str, folder: Path) -> str:
    """The image as a source for skopeo. An OCI archive is unpacked in `folder` for that. Blocks."""
    try:
        with tarfile.open(archive) as tar:
            # Only plain files, by fixed names: skopeo would follow a link to anywhere on the host.
            files = {member.name.removeprefix("./"): member for member in tar if member.isreg()}

            def read(name: str) -> bytes:
                file = tar.extractfile(files[name])
                return file.read(_LARGEST_LIST) if file else b""

            if _SAVED_LIST in files:
                saved = msgspec.json.decode(read(_SAVED_LIST), type=list[_Saved])
                return f"docker-archive:{archive}:@{_choose_saved(saved, wanted)}"
            if INDEX not in files:
                raise BadImage(
                    "the archive is cut short, or is neither an OCI archive nor from `docker save`",
                    "give an archive of root files, as from `docker export`, as the rootfs",
                )
            chosen = choose_image(msgspec.json.decode(read(INDEX), type=Index), wanted)
            (folder / "blobs/sha256").mkdir(parents=True)
            for name, member in files.items():
                if _LAYOUT_FILE.fullmatch(name) and (source := tar.extractfile(member)):
                    with (folder / name).open("wb") as target:
                        shutil.copyfileobj(source, target, MIB)
    except (tarfile.TarError, EOFError, zlib.error, msgspec.DecodeError) as error:
        cause = str(error).partition(":\n")[0]
        raise BadImage(f"the archive is damaged or cut short: {cause}", "save it again") from None
    except ValueError as error:
        raise TemplateError(str(error)) from None
    (folder / INDEX).write_bytes(msgspec.json.encode(Index([chosen])))
    return f"oci:{folder}"


def _choose_saved(saved: list[_Saved], wanted: str) -> int:
    if len(saved) == 1 and not wanted:
        return 0
    for index, image in enumerate(saved):
        if any(_in_full(tag) == _in_full(wanted) for tag in image.tags or ()):
            return index
    known = ", ".join(tag for image in saved for tag in image.tags or ())[:500] or "none with a name"
    cause = f"has no image {wanted!r}" if wanted else f"holds {len(saved)} images"
    raise ValueError(f"the archive {cause}; name one of: {known}")


def _in_full(name: str) -> str:
    try:
        return str(parse_reference(name))
    except InvalidRequest:
        return name
