"""A stream that may be compressed, in pieces of a bounded size."""

import asyncio
import bz2
import lzma
import re
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Protocol

from sandboxd.errors import InvalidRequest
from sandboxd.model.units import KIB, MIB

_PIECE = 128 * KIB
_LONGEST_MAGIC = 10


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


_FORMATS: dict[bytes, Callable[[], _Decompressor]] = {
    rb"\x1f\x8b\x08": lambda: zlib.decompressobj(wbits=31),
    rb"BZh[1-9]1AY&SY": bz2.BZ2Decompressor,
    # What `xz -9` needs.
    rb"\xfd7zXZ\x00": lambda: lzma.LZMADecompressor(memlimit=72 * MIB),
}


async def decompressed(stream: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """From gzip, bzip2 or xz, also in several members. Anything else passes unchanged."""
    pieces, data = aiter(stream), b""
    while len(data) < _LONGEST_MAGIC and (more := await anext(pieces, None)) is not None:
        data += more
    make = next((it for magic, it in _FORMATS.items() if re.match(magic, data)), None)
    member: _Decompressor | None = None
    while True:
        if not make:
            yield data
        # Zeroes may follow a member.
        while make and (member or (data := data.lstrip(b"\0"))):
            member = member or make()
            try:
                plain = await asyncio.to_thread(member.decompress, data, _PIECE)
            except (OSError, zlib.error, lzma.LZMAError) as error:
                raise InvalidRequest(f"the archive cannot be decompressed: {error}") from None
            # Only zlib hands back what it has not read yet.
            data = member.unused_data if member.eof else getattr(member, "unconsumed_tail", b"")
            member = None if member.eof else member
            if plain:
                yield plain
            elif not data:
                break
        if (more := await anext(pieces, None)) is None:
            break
        data = more
    if member:
        raise InvalidRequest("the archive is cut short")
