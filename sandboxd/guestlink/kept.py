"""What the guest keeps of an ended command's output, a piece at a time."""

from collections.abc import Awaitable, Callable

from sandboxd.errors import SandboxdError
from sandboxd.guestlink import wire
from sandboxd.guestlink.commands import Chunk


class KeptStream:
    """Stdout or stderr of a command that is not lossless. It holds no output between reads."""

    def __init__(
        self,
        read: Callable[[int, int], Awaitable[Chunk]],
        too_much: Callable[[], SandboxdError],
        limit: int,
        *,
        stderr: bool,
    ) -> None:
        self.size = 0
        self.done = self.truncated = False
        self._read, self._too_much, self._limit, self._stderr = read, too_much, limit, stderr
        self._offsets = (wire.PAST_THE_END, 0) if stderr else (0, wire.PAST_THE_END)
        # The head and the tail may each end in a short piece.
        self._reads_left = limit // wire.PIECE + 3

    async def read(self) -> bytes:
        """Until `done`."""
        chunk = await self._read(*self._offsets)
        piece = chunk.stderr if self._stderr else chunk.stdout
        self._offsets, self.done = (chunk.stdout_offset, chunk.stderr_offset), chunk.exit is not None
        self.size += len(piece)
        self.truncated |= chunk.skipped
        self._reads_left -= 1
        if self.size > self._limit or not (self.done or self._reads_left):
            raise self._too_much()
        return piece

    async def read_all(self) -> bytes:
        pieces = []
        while not self.done:
            pieces.append(await self.read())
        return b"".join(pieces)
