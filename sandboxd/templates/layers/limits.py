"""What a layer may ask of the host, and how a conversion fails."""

MOST_BYTES = 128 << 30
#: Counts folders that a layer only implies, too.
MOST_ENTRIES = 2_000_000
#: Of the extended headers before one entry.
LARGEST_HEADER = 1 << 20
#: Of one entry's extended attributes together.
LARGEST_XATTRS = 128 << 10
LONGEST_NAME = 255
#: Leaves room for the store's own path within the kernel's 4096.
LONGEST_PATH = 3840
MOST_DEPTH = 256
MOST_MEMORY = 4 << 30
MOST_CPU_SECONDS = 3600


class Failure(Exception):
    """Its text reads on from "layer 2". `status` tells the daemon its class."""

    status = 10


class Refused(Failure):
    status = 11


class Misplaced(Refused):
    """Over other layers, the same entry might be right."""


class Damaged(Failure):
    status = 12


class TooLarge(Failure):
    status = 13


class DiskFull(Failure):
    status = 14


def shown(path: bytes) -> str:
    return ascii(path[-150:].decode(errors="replace"))
