"""What a later daemon needs to take a lease over: one file of JSON lines for each, in the runtime folder.

The first line is the lease, and each later one a change. Lines are written before they are acted on or
acknowledged. Moments are on the monotonic clock, since neither the file nor its sandbox survives a boot.
The class names are the lines' tags on disk, so they never change.
"""

import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from sandboxd.host.files import own_folder
from sandboxd.model.sandbox import SandboxInfo
from sandboxd.model.template import Recipe

VERSION = 1


def records_folder(runtime_dir: Path) -> Path:
    return runtime_dir / "leases"


def leases_on_record(runtime_dir: Path) -> dict[str, int]:
    """Each one's id, with the number of the process that holds it."""
    folder = records_folder(runtime_dir)
    workers = {path.name: int(path.parent.name[len(".worker") :]) for path in folder.glob(".worker*/[!.]*")}
    return workers | {path.name: 0 for path in folder.glob("[!.]*")}


def drain_mark(runtime_dir: Path) -> Path:
    """Among the records, so that a drain ends with the holder."""
    return records_folder(runtime_dir) / ".draining"


class Leased(Struct, tag=True, kw_only=True):
    version: int
    info: SandboxInfo
    expires: float
    env: dict[str, str]
    recipe: Recipe
    image_key: str
    seats: tuple[int, ...]
    idempotency_key: str | None
    #: Of the whole request, to tell a resend from another use of its key.
    request_digest: str = ""
    #: The rest of its group, or the commands that it inherits, are not on record yet.
    partial: bool = False
    #: The create's `group` key.
    group: str | None = None
    #: Its place among the sandboxes of one create or fork.
    member: int = 0
    #: The store's disk has been full under this sandbox, or under the one that it is a copy of.
    disk_was_full: bool = False
    #: Of the blank snapshot that it is a clone of, if any.
    blank_key: str | None = None


class Renewed(Struct, tag=True):
    ttl: float
    expires: float


class Began(Struct, tag=True):
    id: str
    program: str
    at: float
    timeout: float | None
    wall_clock: bool
    #: Its stdin follows in pieces, which only this daemon has. `Fed` says that they have all arrived.
    long_stdin: bool = False
    #: For a lossless command, the bytes of each stream that may be unread before it blocks.
    buffer: int = 0


class Fed(Struct, tag=True):
    id: str


class Stopped(Struct, tag=True):
    """The daemon is killing a command: for its time-out, or because the host took too much from it."""

    id: str
    overloaded: bool


class Delivered(Struct, tag=True):
    id: str


class Held(Struct, tag=True):
    """While this is on, the guest may be paused, or its balloon full."""

    on: bool


class Released(Struct, tag=True):
    id: str


Change = Renewed | Began | Fed | Stopped | Delivered | Held | Released

_encoder = msgspec.json.Encoder()
_first_line = msgspec.json.Decoder(Leased)
_later_line: msgspec.json.Decoder[Change] = msgspec.json.Decoder(Change)


class Record:
    def __init__(self, path: str | Path) -> None:
        self._path = str(path)
        self.changes = 0
        #: Of what the file should hold. None after a write has failed.
        self._checksum: int | None = None

    def write(self, lease: Leased, changes: Iterable[Change] = ()) -> None:
        partial, data = self._path + ".partial", _encoder.encode_lines([lease, *changes])
        self._checksum = None
        try:
            _put(partial, os.O_CREAT | os.O_TRUNC, data)
        except FileNotFoundError:
            own_folder(Path(partial).parent)
            _put(partial, os.O_CREAT | os.O_TRUNC, data)
        os.rename(partial, self._path)
        self.changes, self._checksum = 0, zlib.crc32(data)

    def append(self, change: Change) -> None:
        # The line break comes first too, so that a line torn by a full disk spoils only itself.
        _put(self._path, os.O_APPEND, line := b"\n" + _encoder.encode(change) + b"\n")
        self.changes += 1
        if self._checksum is not None:
            self._checksum = zlib.crc32(line, self._checksum)

    def is_whole(self) -> bool:
        with suppress(OSError), open(self._path, "rb") as file:
            return zlib.crc32(file.read()) == self._checksum
        return False

    def read(self) -> tuple[Leased, list[Change]]:
        """Raises OSError, or ValueError if it is no record that this version can read."""
        with open(self._path, "rb") as file:
            first, *rest = (data := file.read()).split(b"\n")
        try:
            lease = _first_line.decode(first)
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None
        if lease.version > VERSION:
            raise ValueError(f"it has format {lease.version}, from a later sandboxd")
        changes = []
        for line in filter(None, rest):
            with suppress(ValueError, msgspec.DecodeError):
                changes.append(_later_line.decode(line))
        self._checksum = zlib.crc32(data)
        return lease, changes

    def remove(self) -> None:
        with suppress(OSError):  # the audit clears a record that stays
            os.unlink(self._path)


def _put(path: str, flags: int, data: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | flags, 0o600)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)
