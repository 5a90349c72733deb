"""Fetch upstream's Firecracker and guest kernel. Nothing is unpacked or run before its checksum matches."""

import http.client
import io
import re
import shutil
import tarfile
import tempfile
import urllib.error
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.request import urlopen

from sandboxd.errors import HostError, InvalidRequest
from sandboxd.host.files import file_digest
from sandboxd.host.install.versions import firecracker_version, known_fault

#: The release of the newest line that the host tests have passed with.
DEFAULT_FIRECRACKER = "1.17.0"
#: The checksum of each release's archive for x86-64.
FIRECRACKER_SHA256 = {
    "1.12.1": "0a75e67ef6e4c540a2cf248b06822b0be9820cbba9fe19f9e0321200fe76ff6b",
    "1.16.2": "32e3cdcd4081f91fe2b024a266f57dcb3b4e5fec5033e0cb22467ad7f7820bda",
    "1.17.0": "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558",
}
PROGRAMS = ("firecracker", "jailer")
#: The guest kernel that Firecracker's own tests boot.
KERNEL = "vmlinux-6.1.128"
KERNEL_SHA256 = "27a8310b9a727517e9eb02044524b6ceb77de5728e3491b6974d5c846227ecc8"

_RELEASES = "https://github.com/firecracker-microvm/firecracker/releases/download"
_KERNELS = "https://s3.amazonaws.com/spec.ccfc.min/firecracker-ci/v1.12/x86_64"
_ARCHIVE = re.compile(r"firecracker-v(\d+\.\d+\.\d+)-x86_64\.tgz")
_LARGEST = 512 << 20
_TIMEOUT = 60


@dataclass(frozen=True)
class Fetched:
    source: str
    #: Which checksum the file matched.
    checked_by: str


def parse_version(text: str) -> str:
    if not (match := re.fullmatch(r"v?([0-9]+\.[0-9]+\.[0-9]+)", text)):
        raise ValueError(f"{text!r} is not a release; write it like {DEFAULT_FIRECRACKER}")
    return match[1]


def parse_sha256(text: str) -> str:
    if not (match := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", text.lower())):
        raise ValueError(f"{text!r} is not a SHA-256, which has 64 hex digits")
    return match[1]


def version_named_in(places: Sequence[str]) -> str | None:
    matches = (_ARCHIVE.fullmatch(place.rpartition("/")[2]) for place in places)
    return next((match[1] for match in matches if match), None)


def install_firecracker(version: str, folder: Path, places: Sequence[str], sha256: str | None) -> Fetched:
    """`places` are files, folders or URLs. If there are any, upstream is never asked."""
    if fault := known_fault(version, None):
        raise fault
    name = f"firecracker-v{version}-x86_64.tgz"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".firecracker-") as scratch:
        archive = Path(scratch, name)
        upstream = f"{_RELEASES}/v{version}/{name}"
        source = _fetch(name, _candidates(places, name, f"v{version}") if places else [upstream], archive)
        if sha256:
            checked_by = "the checksum given"
        elif sha256 := FIRECRACKER_SHA256.get(version):
            checked_by = "sandboxd's own checksum"
        else:
            sha256 = _published_checksum(source)
            checked_by = "the checksum file beside it, which shows only that it arrived whole"
        _verify(archive, sha256, source)
        _unpack(archive, version, Path(scratch), source)
        found = firecracker_version(Path(scratch, "firecracker"), f"the firecracker in {source}")
        if found != version:
            raise HostError(f"{source} holds Firecracker {found}, not {version}")
        for program in PROGRAMS:
            Path(scratch, program).replace(folder / program)
    return Fetched(source, checked_by)


def install_kernel(target: Path, places: Sequence[str]) -> Fetched:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".kernel-") as scratch:
        kernel = Path(scratch, KERNEL)
        source = _fetch(KERNEL, _candidates(places, KERNEL) if places else [f"{_KERNELS}/{KERNEL}"], kernel)
        _verify(kernel, KERNEL_SHA256, source)
        kernel.chmod(0o644)
        kernel.replace(target)
    return Fetched(source, "sandboxd's own checksum")


def _is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def _without_login(place: str) -> str:
    return re.sub(r"(?<=://)[^/]*@", "", place)


def _candidates(places: Sequence[str], name: str, *folders: str) -> list[str]:
    found = []
    for place in places:
        if _is_url(place) and _without_login(place) != place:
            raise InvalidRequest(
                f"the URL for {_without_login(place)} holds a password", "download the file, and name that"
            )
        if not _is_url(place) and not Path(place).exists():
            raise InvalidRequest(f"there is no {place}", "name a file, a folder, or an http or https URL")
        last = place.rpartition("/")[2]
        # A browser may have renamed a download, so the ending is enough to tell an archive.
        if last == name or (name.endswith(".tgz") and last.endswith((".tgz", ".tar.gz"))):
            found.append(place)
        elif not (last.endswith((".tgz", ".tar.gz")) or last == KERNEL):
            found += ["/".join((place.rstrip("/"), *inner, name)) for inner in ((), *zip(folders))]
    return found


def _fetch(name: str, candidates: Sequence[str], target: Path) -> str:
    for source in candidates:
        with target.open("wb") as file:
            if _copy(source, file):
                return source
    tried = f" at {' or '.join(candidates)}" if candidates else " among the files given"
    raise HostError(f"there is no {name}{tried}", "check the version, and where it is to come from")


def _copy(source: str, target: BinaryIO) -> bool:
    """Copy a file or a URL into `target`. False if there is no such file."""
    try:
        with urlopen(source, timeout=_TIMEOUT) if _is_url(source) else open(source, "rb") as file:
            while chunk := file.read(1 << 20):
                if target.write(chunk) and target.tell() > _LARGEST:
                    raise HostError(f"{source} is over {_LARGEST >> 20} MiB, and so is no release")
            if getattr(file, "length", None):
                raise ConnectionError("the download broke off")
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, ValueError, http.client.HTTPException) as error:
        # A bucket that may not be listed answers 403 for what it lacks.
        if isinstance(error, urllib.error.HTTPError) and error.code in (403, 404):
            return False
        cause = error.reason if type(error) is urllib.error.URLError else error
        raise HostError(
            f"cannot fetch {source}: {cause}", "try again, or name a mirror with --from"
        ) from None
    return True


def _published_checksum(source: str) -> str:
    text = io.BytesIO()
    if _copy(f"{source}.sha256.txt", text) and (match := re.match(rb"[0-9a-f]{64}\b", text.getvalue())):
        return match[0].decode()
    raise HostError(
        f"no checksum is known for {source}", "put the release's .sha256.txt beside it, or give its SHA-256"
    )


def _verify(file: Path, expected: str, source: str) -> None:
    if (found := file_digest(file)) != expected:
        raise HostError(
            f"{source} has the SHA-256 {found}, not {expected}",
            f"nothing of it was installed; check that it is {file.name}",
        )


def _unpack(archive: Path, version: str, folder: Path, source: str) -> None:
    try:
        with tarfile.open(archive) as tar:
            files = {member.name.rpartition("/")[2]: member for member in tar if member.isfile()}
            for program in PROGRAMS:
                member = files.get(wanted := f"{program}-v{version}-x86_64")
                if not (member and (content := tar.extractfile(member))):
                    raise HostError(f"{source} holds no {wanted}", "check the version")
                with (folder / program).open("wb") as file:
                    shutil.copyfileobj(content, file)
                (folder / program).chmod(0o755)
    except (tarfile.TarError, EOFError) as error:
        raise HostError(f"{source} is not a release's archive: {error}") from None
