"""Commands take turns while their NUMA node is short of memory, or their wakes together would make it so."""

import asyncio
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field

from sandboxd.model.units import MIB

# Commands may wait for each other, so a turn ends by itself: after this, and the time to read its memory
# back from a slow disk. By then what it needs shows in the node's real use.
_SHORTEST_TURN, _LONGEST_TURN = 5.0, 60.0
_SLOWEST_WAKE = 4 * MIB
#: A smaller one takes no turn, unless its node is short.
LEAST_WAKE = 16 * MIB


@dataclass(eq=False)
class Turn:
    node: int
    #: What its sandbox may read back from disk.
    size: int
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

    def is_short(self, node: int) -> bool:
        return self._lines[node].spare < 0

    def has_waiters(self, node: int) -> bool:
        return bool(self._lines[node].waiting)

    async def enter(self, node: int, size: int, longest_wait: float) -> Turn:
        """The turn ends with `leave`, or by itself."""
        line, turn, asked = self._lines[node], Turn(node, size), time.monotonic()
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
            not line.running or line.promised + first.size <= line.spare
        ):
            self._let_in(line, first)

    def _let_in(self, line: _Line, turn: Turn) -> None:
        if turn in line.waiting:
            del line.waiting[turn]
            line.running.add(turn)
            line.promised += turn.size
            turn.come.set()
            seconds = min(_SHORTEST_TURN + turn.size / _SLOWEST_WAKE, _LONGEST_TURN)
            asyncio.get_running_loop().call_later(seconds, self.leave, turn)
