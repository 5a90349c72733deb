"""The code-interpreter's server started with its template, and so lacks the variables of its sandbox."""

from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec

from sandboxd.errors import FileError
from sandboxd.service import Sandbox

# sandboxd/interpreter/server.py has these too.
INTERPRETER_PORT = 49999
_PATH = "/dev/shm/.sandboxd-variables.json"


class Variables:
    def __init__(self, box: Sandbox) -> None:
        self._box = box
        self._handed_over = False

    async def hand_over(self) -> None:
        if not self._handed_over:
            with suppress(FileError):  # the sandbox's own doing, and no reason to keep its server from it
                await self._box.write_file(_PATH, self._text(), 0o600)
            self._handed_over = True

    async def _text(self) -> AsyncIterator[bytes]:
        yield msgspec.json.encode({**self._box.env, "E2B_SANDBOX": "true", "E2B_SANDBOX_ID": self._box.id})
