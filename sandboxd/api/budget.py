"""The memory that request bodies hold. A body that does not fit is left unread, so its sender waits."""

import asyncio
import heapq
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sandboxd.errors import HostOverloaded

# Each of them holds what the event loop had read from its socket already.
MOST_WAITING = 2048


@dataclass(eq=False)
class Share:
    """What one request holds. `arriving` is the part that belongs to a body whose end is yet to come."""

    budget: "Budget"
    number: int
    held: int = 0
    arriving: int = 0


class Budget:
    """Bytes count as they arrive, so a sender that only announces a body holds nothing.

    Unfinished bodies may fill half of the limit. Past that, one at a time is read to its end, the oldest
    first, or they would all wait for each other.
    """

    def __init__(self) -> None:
        self.limit = 0
        self.held = 0
        self.waiting = 0
        self._arriving = 0
        self._finishing: Share | None = None
        self._line: list[tuple[int, int, Share, asyncio.Future[None]]] = []
        self._numbers = itertools.count()

    @contextmanager
    def share(self, limit: int) -> Iterator[Share]:
        self.limit = limit
        share = Share(self, next(self._numbers))
        try:
            yield share
        finally:
            self.settle(share, 0)

    def try_take(self, share: Share, size: int) -> bool:
        first = not self._line or share.number < self._line[0][0]
        return (first or share is self._finishing) and self._grant(share, size)

    async def wait(self, share: Share, size: int) -> None:
        """After `try_take` has failed. A share whose wait is cancelled must not wait again."""
        if self.waiting >= MOST_WAITING and not share.arriving:
            raise HostOverloaded(
                f"{self.waiting} large requests wait for memory already (limits.request_memory)",
                "try again in a few seconds",
            )
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._line, (-1 if share is self._finishing else share.number, size, share, turn))
        self.waiting += 1
        try:
            await turn
        finally:
            self.waiting -= 1

    def settle(self, share: Share, size: int) -> None:
        """The body has arrived, or never will. From now on the request holds `size`."""
        self.held += size - share.held
        self._arriving -= share.arriving
        share.held, share.arriving = size, 0
        if share is self._finishing:
            self._finishing = None
        if len(self._line) > 2 * MOST_WAITING:  # those who gave up behind one that still waits
            self._line = sorted(entry for entry in self._line if not entry[-1].done())
        while self._line:
            _, wanted, first, turn = self._line[0]
            if not turn.done():
                if not self._grant(first, wanted):
                    return
                turn.set_result(None)
            heapq.heappop(self._line)

    def _grant(self, share: Share, size: int) -> bool:
        fits = self.held + size <= self.limit
        if not (fits and self._arriving + size <= self.limit // 2):
            # Where no whole body is held, waiting would free nothing.
            if self._finishing not in (None, share) or not (fits or self.held == self._arriving):
                return False
            self._finishing = share
        self.held += size
        self._arriving += size
        share.held += size
        share.arriving += size
        return True
