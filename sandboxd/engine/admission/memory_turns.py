"""Commands take turns while their NUMA node is short of memory, or their wakes together would make it so."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from sandboxd.model.units import MIB

# Commands may wait for each other, so a turn ends by itself: after this, and the time to read its memory
# back from a slow disk. By then what it needs shows in the node's real use.
_SHORTEST_TURN, _LONGEST_TURN = 5.0, 60.0
_SLOWEST_WAKE = 4 * MIB
# A command that reads less than this back in a whole turn is not waiting for its memory.
_LEAST_PROGRESS = 8 * MIB
# A smaller one takes no turn, unless its node is short.
_LEAST_WAKE = 16 * MIB


@dataclass(eq=False)
class Turn:
    node: int
    sandbox_id: str
    on_disk: Callable[[], int]
    #: For how much longer it may be extended.
    spare_seconds: float
    #: What its sandbox may still read back from disk, once it has been let in.
    size: int = 0
    waited: float = 0.0
    come: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Line:
    spare: float = math.inf
    promised: int = 0
    waiting: dict[Turn, None] = field(default_factory=dict)
    running: set[Turn] = field(default_factory=set)


class MemoryTurns:
    def __init__(self) -> None:
        self._lines: dict[int, _Line] = defaultdict(_Line)

    def set_spare(self, node: int, spare: float) -> None:
        self._lines[node].spare = spare
        self._serve(self._lines[node])

    def is_needed(self, node: int, sandbox_id: str, on_disk: int) -> bool:
        line = self._lines[node]
        if on_disk < _LEAST_WAKE and line.spare >= 0:
            return False
        return all(turn.sandbox_id != sandbox_id for turn in line.running)

    def has_waiters(self, node: int) -> bool:
        return bool(self._lines[node].waiting)

    async def enter(
        self, node: int, sandbox_id: str, on_disk: Callable[[], int], longest_wait: float
    ) -> Turn:
        """The turn ends with `leave`, or by itself."""
        line, turn, asked = self._lines[node], Turn(node, sandbox_id, on_disk, longest_wait), time.monotonic()
        line.waiting[turn] = None
        self._serve(line)
        if not turn.come.is_set():
            timer = asyncio.get_running_loop().call_later(longest_wait, self._let_in, line, turn)
            try:
                await turn.come.wait()
            except asyncio.CancelledError:
                self.leave(turn)
                raise
            finally:
                timer.cancel()
            turn.waited = time.monotonic() - asked
        return turn

    def leave(self, turn: Turn) -> None:
        """Safe to repeat."""
        line = self._lines[turn.node]
        line.waiting.pop(turn, None)
        if turn in line.running:
            line.running.remove(turn)
            line.promised -= turn.size
        self._serve(line)

    def _serve(self, line: _Line) -> None:
        """One always runs: its end may be what lets a caller destroy a sandbox."""
        while (first := next(iter(line.waiting), None)) and (
            not line.running or line.promised + first.on_disk() <= line.spare
        ):
            self._let_in(line, first)

    def _let_in(self, line: _Line, turn: Turn) -> None:
        if turn in line.waiting:
            del line.waiting[turn]
            line.running.add(turn)
            turn.size = turn.on_disk()  # it may have been parked while it waited
            line.promised += turn.size
            turn.come.set()
            self._time(line, turn)

    def _time(self, line: _Line, turn: Turn) -> None:
        seconds = min(_SHORTEST_TURN + turn.size / _SLOWEST_WAKE, _LONGEST_TURN)
        turn.spare_seconds -= seconds
        asyncio.get_running_loop().call_later(seconds, self._extend_or_end, line, turn)

    def _extend_or_end(self, line: _Line, turn: Turn) -> None:
        """On a busy host a wake is slower than any disk, and what it has yet to read is still owed to it."""
        left = turn.on_disk() if turn in line.running and turn.spare_seconds > 0 else 0
        if _LEAST_WAKE <= left <= turn.size - _LEAST_PROGRESS:
            line.promised -= turn.size - left
            turn.size = left
            self._time(line, turn)
            self._serve(line)
        else:
            self.leave(turn)
