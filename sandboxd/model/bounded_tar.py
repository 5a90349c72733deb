"""The standard library's tar reader holds each header in memory, whatever size that claims to have."""

import tarfile
from typing import Any

from sandboxd.errors import LimitExceeded
from sandboxd.model.units import GIB, MIB, format_size

_EXTENDED = (b"x", b"X", b"g", b"L", b"K")
_LARGEST, _ALL = MIB, GIB


class _Header(tarfile.TarInfo):
    __slots__ = ()

    def _proc_member(self, tar: "BoundedTar") -> Any:
        """tarfile's hook for subclasses. It comes before the content of an extended header is read."""
        size = self.size if self.type in _EXTENDED else 0
        tar.header_bytes += tarfile.BLOCKSIZE + size
        if not 0 <= size <= _LARGEST or tar.header_bytes > _ALL:
            raise LimitExceeded(
                f"the archive has a header of over {format_size(_LARGEST)}, or {format_size(_ALL)} of headers"
            )
        return super()._proc_member(tar)  # type: ignore[misc]


class BoundedTar(tarfile.TarFile):
    tarinfo = _Header
    header_bytes = 0
