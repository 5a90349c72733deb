"""The in-memory backend's store: real files in RAM, on a disk whose size is pretended."""

import os
import shutil
from unittest.mock import patch

from sandboxd.model.units import TIB

#: On a real disk, every sync would wait for whatever else the machine writes.
SCRATCH = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
DISK = 16 * TIB


def pretended_disk(free=lambda: DISK):
    usage = type(shutil.disk_usage("/"))
    return patch.object(shutil, "disk_usage", lambda _: usage(DISK, DISK - free(), free()))
