"""Turns to run, shared fairly between programs, however many cases each has.

Each program has a clock. It starts at the arrival of its first case, and each second of a turn moves it on
by several. The program with the earliest clock goes next. So one that hangs soon yields to later ones, and
programs that take no time go in the order of their arrival.
"""

import asyncio
import heapq
import itertools
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

_WEIGHT = 4.0
# No case yields to one that came this many seconds after it.
_LONGEST_SETBACK = 120.0


@dataclass(eq=False)
class _Program:
    clock: float = 0.0
    cases: int = 0
    #: Each with its arrival and its time-out.
    waiting: OrderedDict[asyncio.Future[None], tuple[float, float]] = field(default_factory=OrderedDict)
    #: The number of its newest entry in the line. Older ones are void.
    entry: int = -1


class Turns:
    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._running = 0
        self._programs: dict[str, _Program] = {}
        self._line: list[tuple[float, int, _Program]] = []
        self._entries = itertools.count()

    @asynccontextmanager
    async def take(self, key: str, arrived: float, timeout: float) -> AsyncIterator[None]:
        """A turn counts as its whole `timeout` until it is over."""
        loop = asyncio.get_running_loop()
        program = self._programs.get(key) or self._programs.setdefault(key, _Program())
        turn, began = loop.create_future(), None
        program.cases += 1
        program.waiting[turn] = arrived, timeout
        try:
            if len(program.waiting) == 1:
                self._enter(program)
            self._serve()
            if not turn.done():
                await asyncio.shield(turn)
            began = loop.time()
            yield
        finally:
            if program.waiting.pop(turn, None) is None:
                self._running -= 1
                program.clock -= _WEIGHT * (timeout - (0.0 if began is None else loop.time() - began))
            program.cases -= 1
            if not program.cases:
                del self._programs[key]
            self._enter(program)
            self._serve()

    def _enter(self, program: _Program) -> None:
        program.entry = next(self._entries)
        if program.waiting:
            arrived, _ = next(iter(program.waiting.values()))
            place = min(max(program.clock, arrived), arrived + _LONGEST_SETBACK)
            heapq.heappush(self._line, (place, program.entry, program))
        if len(self._line) > 4 * len(self._programs):
            self._line = sorted(it for it in self._line if it[1] == it[2].entry)

    def _serve(self) -> None:
        while self._line and self._running < self._limit():
            _, entry, program = heapq.heappop(self._line)
            if entry == program.entry:
                turn, (arrived, timeout) = program.waiting.popitem(last=False)
                program.clock = max(program.clock, arrived) + _WEIGHT * timeout
                self._running += 1
                turn.set_result(None)
                self._enter(program)
