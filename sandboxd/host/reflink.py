"""Copy a disk as cheaply as its file system allows."""

import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_FICLONE = 0x40049409
_COPY_CHUNK = 1 << 20
# struct fsxattr: flags, the extent hint, two fields of no concern, and the hint for copies on write.
_FSXATTR = struct.Struct("5I8x")
_GET_FSXATTR, _SET_FSXATTR = 0x801C581F, 0x401C5820
_HAS_COW_HINT = 0x10000
_PAGE = 4096


def clone_file(source: str | Path, target: str | Path, *, owner: int) -> None:
    """Copy by reflink where the file system can, and else only the parts that are not holes."""
    with open(source, "rb", buffering=0) as reader, open(target, "xb", buffering=0) as writer:
        os.fchown(writer.fileno(), owner, owner)
        try:
            fcntl.ioctl(writer, _FICLONE, reader.fileno())
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.ENOTTY, errno.EXDEV, errno.EINVAL):
                raise
            _copy_sparse(reader.fileno(), writer.fileno())


def copy_single_pages(path: Path) -> None:
    """XFS would set 128 KiB aside around each write to a reflink, and hold the rest for minutes."""
    with path.open("rb") as file, suppress(OSError):  # other file systems have no such hint
        flags, *others, _ = _FSXATTR.unpack(fcntl.ioctl(file, _GET_FSXATTR, bytes(_FSXATTR.size)))
        fcntl.ioctl(file, _SET_FSXATTR, _FSXATTR.pack(flags | _HAS_COW_HINT, *others, _PAGE))


def data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part of a file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end


def _copy_sparse(source: int, target: int) -> None:
    os.ftruncate(target, os.fstat(source).st_size)
    for offset, end in data_ranges(source):
        while offset < end:
            offset += os.pwrite(target, os.pread(source, min(_COPY_CHUNK, end - offset), offset), offset)
