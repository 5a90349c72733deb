"""Undoes a layer's compression. Each library is imported only for a layer that needs it."""

import os
import sys
from collections.abc import Callable
from typing import BinaryIO, Protocol

from sandboxd.templates.layers.limits import Damaged
from sandboxd.templates.layers.tar import PIECE

#: How many bytes `choose` needs.
MAGIC = 10
GZIP = b"\x1f\x8b\x08"


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def choose(start: bytes) -> Callable[[], Decompressor] | None:
    """None for a plain tar."""
    if start.startswith(GZIP):
        from isal import igzip_lib

        return lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
    if start.startswith(b"\x28\xb5\x2f\xfd") or (start[1:4] == b"\x2a\x4d\x18" and start[0] >> 4 == 5):
        if sys.version_info >= (3, 14):
            from compression.zstd import ZstdDecompressor
        else:
            from backports.zstd import ZstdDecompressor

        return ZstdDecompressor
    if start.startswith(b"\xfd7zXZ\0"):
        from lzma import LZMADecompressor

        return LZMADecompressor
    if start.startswith(b"BZh") and start[4:] == b"1AY&SY":
        from bz2 import BZ2Decompressor

        return BZ2Decompressor
    return None


def decompress(new: Callable[[], Decompressor], data: bytes, source: int, out: BinaryIO) -> None:
    """`data` was read from `source` already. Several compressed streams may follow each other, then zeros."""
    while data:
        stream = new()
        while not stream.eof:
            if stream.needs_input and not data and not (data := os.read(source, PIECE)):
                raise Damaged("the compressed data ends early")
            try:
                plain, data = stream.decompress(data, PIECE), b""
            except Exception as error:  # each library has a class of its own
                raise Damaged(f"it cannot be decompressed ({str(error) or 'out of memory'})") from None
            out.write(plain)
        data = stream.unused_data.lstrip(b"\0")
        while not data and (more := os.read(source, PIECE)):
            data = more.lstrip(b"\0")
    out.flush()
