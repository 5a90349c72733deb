"""The programs of `/run_code` and `run_cases` that have yet to get their turn."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from sandboxd.model.diagnosis import TURN, Operation
from sandboxd.trace.stopwatch import Stopwatch

# A shorter wait was for nobody, and is not worth its room in the history.
_LEAST_RECORDED = 0.001


@dataclass(eq=False)
class Ticket:
    start: float
    stopwatch: Stopwatch = field(default_factory=lambda: Stopwatch("backlog"))
    #: Its wait, once that is over.
    waited: dict[str, float] | None = None
    #: Where it then ran.
    sandbox: str = ""


class Backlog:
    def __init__(self, record: Callable[[Operation], None]) -> None:
        self._record = record
        self._waiting: OrderedDict[Ticket, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiting)

    def longest_wait(self) -> float:
        return sum(next(iter(self._waiting)).stopwatch.read().values()) if self._waiting else 0.0

    @contextmanager
    def enter(self, template: str, labels: Mapping[str, str]) -> Iterator[Ticket]:
        """The program waits until `leave`. Its wait is recorded at the block's end, with its sandbox."""
        self._waiting[ticket := Ticket(time.time())] = None
        try:
            yield ticket
        finally:
            self._waiting.pop(ticket, None)
            parts = ticket.waited or ticket.stopwatch.read()
            if (seconds := sum(parts.values())) >= _LEAST_RECORDED:
                self._record(
                    Operation(
                        kind="create",
                        program=TURN,
                        sandbox=ticket.sandbox,
                        template=template,
                        labels=dict(labels),
                        start=ticket.start,
                        duration=seconds,
                        parts=parts,
                        outcome="" if ticket.waited else "failed",
                    )
                )

    def leave(self, ticket: Ticket) -> None:
        del self._waiting[ticket]
        ticket.waited = ticket.stopwatch.read()
