"""The store's copy of a program, so that an upgrade takes effect at a restart, not under live snapshots."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from sandboxd.errors import HostError
from sandboxd.host import journal
from sandboxd.host.files import file_identity, own_folder
from sandboxd.host.jail import BINARY


class OwnCopy:
    def __init__(self, program: str, folder: Path) -> None:
        self._program = Path(program)
        self._identity = file_identity(self._program)
        # Jails bear this file's name.
        self._path = folder / BINARY
        self._written = self._copy()

    def path(self) -> Path:
        """The copy is made again if it has been damaged or deleted."""
        with suppress(FileNotFoundError):
            if os.stat(self._path).st_mtime_ns == self._written:
                return self._path
        if file_identity(self._program) != self._identity:
            raise HostError(f"{self._path} is damaged, and {self._program} has changed", "restart sandboxd")
        journal.log("warning", "mended", f"{self._path} was damaged or deleted, and is copied again")
        self._written = self._copy()
        return self._path

    def _copy(self) -> int:
        partial = Path(shutil.copyfile(self._program, own_folder(self._path.parent) / "partial"))
        partial.chmod(0o755)
        return partial.replace(self._path).stat().st_mtime_ns
