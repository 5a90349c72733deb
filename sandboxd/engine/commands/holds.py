"""How long a command has waited for the daemon, in a sandbox whose agent is too old to count that."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sandboxd.engine.records import Began
from sandboxd.guestlink import PIECE, GuestLink
from sandboxd.model.command import CommandProgress, Output

_TICK = 0.02
# With no reader, a look at the output takes round trips to the guest.
_TICK_WITHOUT_READER = 0.25


class HoldEstimate:
    """From what the daemon sees of its own delays. That errs on the command's side."""

    def __init__(self, link: GuestLink, began: Began) -> None:
        self.total = self.longest = 0.0
        #: An earlier daemon was sending its stdin, and the caller has yet to send that again.
        self.stdin_lost = False
        self._link, self._began = link, began
        self._whole_piece = min(began.buffer or PIECE, PIECE)
        self._whole_reads = self._readers = 0
        self._lossless, self._backed_up = bool(began.buffer), False
        #: At the last look: how much stdin had been sent, if any was being sent, and the whole reads so far.
        self._position: tuple[int | None, int] = 0 if began.long_stdin else None, 0
        self._counted_to, self._tick, self._wait = began.at, 0.0, 0.0

    @contextmanager
    def reading(self) -> Iterator[None]:
        self._readers += 1
        try:
            yield
        finally:
            self._readers -= 1
            self._backed_up = False

    def saw(self, piece: Output) -> None:
        self._whole_reads += max(len(piece.stdout), len(piece.stderr)) >= self._whole_piece

    async def follow(self, since: float) -> None:
        """For as long as the command may come to wait. Returns at once where the agent counts for itself."""
        self._counted_to = since
        progress = await self._link.describe(self._began.id)
        while progress.held is None and await self.look(progress):
            await asyncio.sleep(self._tick)

    async def look(self, progress: CommandProgress) -> bool:
        """Count the time since the last look. False if the command needs nothing of the daemon."""
        link, name = self._link, self._began.id
        # The first release's records do not say which commands are lossless, but only those have offsets.
        self._lossless |= bool(progress.stdout_offset or progress.stderr_offset)
        if self._lossless and not (self._readers or self._backed_up):
            self._backed_up = await link.unread(name) >= self._whole_piece
        position = link.stdin_sent.get(name), self._whole_reads
        if not (self._lossless or self.stdin_lost) and position[0] is self._position[0] is None:
            return False
        now, moved = time.monotonic(), position != self._position
        blocked = self.stdin_lost or (self._backed_up and not self._readers)
        # Where nothing moved, only the time in which the daemon did not run is its own delay.
        held = max(0.0, now - self._counted_to - (0.0 if blocked or moved else self._tick))
        self._wait = held + (self._wait if blocked and not moved else 0.0)
        self.total, self.longest = self.total + held, max(self.longest, self._wait)
        self._position, self._counted_to = position, now
        self._tick = _TICK_WITHOUT_READER if self._lossless and not self._readers else _TICK
        return True
