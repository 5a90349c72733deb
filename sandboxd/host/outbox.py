"""Requests to a helper process, sent together once a turn of the event loop.

Each write wakes the helper, which costs both sides more than a request does.
"""

import asyncio
from collections.abc import Callable


class Outbox:
    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._loop = asyncio.get_running_loop()
        self._lines: list[bytes] = []

    def add(self, line: bytes) -> None:
        if not self._lines:
            self._loop.call_soon(self._flush)
        self._lines.append(line)

    def _flush(self) -> None:
        lines, self._lines = self._lines, []
        self._write(b"".join(lines))
