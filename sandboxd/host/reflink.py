"""Copy a disk as cheaply as its file system allows."""

import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

_FICLONE = 0x40049409
_COPY_CHUNK = 1 << 20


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
