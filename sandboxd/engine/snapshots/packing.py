"""A sparse file as a blob: one zstd frame of blocks, each after its offset and length. Zeros are left out.

The same content always gives the same blob, so a registry stores a layer that many sandboxes share once.
All of this blocks.
"""

import hashlib
import os
import struct
import sys
from collections.abc import Generator, Iterator
from pathlib import Path

from msgspec import Struct

from sandboxd.host.reflink import data_ranges
from sandboxd.model.units import KIB, MIB

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_HEADER = struct.Struct("<QI")
_BLOCK = 64 * KIB
_ZEROS = bytes(_BLOCK)
_BLOCKS_IN_A_PIECE = 4 * MIB // _BLOCK
_FASTEST = 1


class Packed(Struct, frozen=True):
    #: Of the blob.
    digest: str
    size: int
    #: Of the file, with its holes and without.
    length: int
    data: int


def measure(path: Path) -> Packed:
    """Packing twice, for the digest and then to send, needs no room on a disk that may be full."""
    digest, size, data = hashlib.sha256(), 0, 0
    for piece, taken in pack(path):
        digest.update(piece)
        size, data = size + len(piece), data + taken
    return Packed(f"sha256:{digest.hexdigest()}", size, path.stat().st_size, data)


def pack(path: Path) -> Generator[tuple[bytes, int], None, None]:
    """The blob's pieces, each with how many of the file's bytes went in for it."""
    compressor, records, taken = zstd.ZstdCompressor(_FASTEST), [], 0
    with path.open("rb", buffering=0) as file:
        for offset, block in _blocks(file.fileno()):
            records.append(_HEADER.pack(offset, len(block)) + block)
            taken += len(block)
            if len(records) == _BLOCKS_IN_A_PIECE:
                yield compressor.compress(b"".join(records)), taken
                records, taken = [], 0
    yield compressor.compress(b"".join(records)) + compressor.flush(), taken


def unpack(blob: Path, path: Path, length: int, data: int) -> None:
    """Raises ValueError unless the blob holds exactly `data` bytes, all within `length`."""
    try:
        with zstd.open(blob) as records, path.open("xb") as file:
            file.truncate(length)
            while header := records.read(_HEADER.size):
                offset, size = _HEADER.unpack(header)
                if offset % _BLOCK or not 0 < size == min(_BLOCK, length - offset) <= data:
                    raise ValueError("a block lies outside the file")
                file.seek(offset)
                data -= file.write(records.read(size))
    except (zstd.ZstdError, EOFError, struct.error) as error:
        raise ValueError(str(error)) from None
    if data:
        raise ValueError("blocks are missing")


def _blocks(descriptor: int) -> Iterator[tuple[int, bytes]]:
    offset = 0
    for start, end in data_ranges(descriptor):
        offset = max(offset, start - start % _BLOCK)
        while offset < end:
            if not _ZEROS.startswith(block := os.pread(descriptor, _BLOCK, offset)):
                yield offset, block
            offset += _BLOCK
