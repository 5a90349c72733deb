"""The queue for room on the host: first come, first served, and a group all at once or not at all."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from sandboxd.background import Listeners
from sandboxd.engine.admission.ledger import SETTINGS, Capacity, Grant, Ledger, Need
from sandboxd.errors import HostOverloaded, LimitExceeded, SandboxdError
from sandboxd.model.units import format_duration


@dataclass(eq=False)
class _Waiter:
    need: Need
    count: int
    answer: asyncio.Future[list[Grant] | SandboxdError]
    warm: Mapping[int, int] | None
    task: object


class Admission:
    def __init__(self, capacity: Capacity, warm: Callable[[str], Mapping[int, int]]) -> None:
        self.ledger = Ledger(capacity)
        #: Sandboxes, not requests.
        self.queued = 0
        self.draining = False
        #: Told the size of each request that cannot be admitted at once, before it joins the queue.
        self.must_wait: Listeners[int] = Listeners()
        self._warm = warm
        self._waiters: OrderedDict[_Waiter, None] = OrderedDict()
        self._by_template: dict[str, OrderedDict[_Waiter, None]] = {}
        self._by_count: Counter[int] = Counter()

    async def admit(
        self,
        need: Need,
        count: int,
        timeout: float,
        queue_limit: int,
        warm: Mapping[int, int] | None = None,
        task: object = None,
    ) -> list[Grant]:
        """A worker says what it has `warm`. `task` stands for the caller in `tasks_from_last`."""
        if self.draining:
            raise _draining()
        first_in_line = not self._waiters or self.ledger.within_reserve(need, count)
        if first_in_line and (grants := self._take(need, count, warm)):
            return grants
        if error := self.impossible(need, count):
            raise error
        self.must_wait.notify(count)  # the governor may raise the limit
        if not self._waiters and (grants := self._take(need, count, warm)):
            return grants
        if self.queued + count > queue_limit:
            raise HostOverloaded(
                f"the host is full, and {self.queued} sandboxes are waiting already (limits.queue)",
                "try again in a few seconds, or on another host",
            )
        loop = asyncio.get_running_loop()
        waiter = _Waiter(need, count, loop.create_future(), warm, task or asyncio.current_task())
        self._waiters[waiter] = self._by_template.setdefault(need.template, OrderedDict())[waiter] = None
        self.queued += count
        self._by_count[count] += 1
        timer = loop.call_later(timeout, self._time_out, waiter, timeout)
        try:
            answer = await asyncio.shield(waiter.answer)
        except asyncio.CancelledError:
            self._withdraw(waiter)
            raise
        finally:
            timer.cancel()
        if isinstance(answer, SandboxdError):
            raise answer
        return answer

    def tasks_from_last(self) -> Iterator[object]:
        return (waiter.task for waiter in reversed(self._waiters))

    def release(self, grant: Grant) -> None:
        self.ledger.give_back(grant)
        self._serve()

    def drain(self, on: bool) -> None:
        self.draining = on
        for waiter in list(self._waiters) if on else ():
            self._answer(waiter, _draining())

    def resize(self, capacity: Capacity) -> None:
        """Leases beyond a smaller capacity run on. A waiter that can never fit would block the rest."""
        self.ledger.capacity = capacity
        for waiter in list(self._waiters):
            if error := self.impossible(waiter.need, waiter.count):
                self._answer(waiter, error)
        self._serve()

    def set_limits(self, limits: Mapping[int, int]) -> None:
        """Leases beyond a lower limit run on."""
        self.ledger.limits = limits
        self._serve()

    def discount(self, node: int, more: int) -> None:
        """Idle sandboxes on a NUMA node leave `more` of their memory unused than before, or less."""
        self.ledger.unused[node] += more
        if more > 0:
            self._serve()

    def set_short(self, nodes: frozenset[int]) -> None:
        self.ledger.short = nodes
        self._serve()

    def largest_waiting(self) -> int:
        return max(self._by_count, default=0)

    def held_by_density(self) -> bool:
        """Whether the first in line lacks nothing but a higher limit."""
        if not self._waiters:
            return False
        first, limits = next(iter(self._waiters)), self.ledger.limits
        self.ledger.limits = {}
        fits = self.ledger.room(first.need)[0] >= first.count
        self.ledger.limits = limits
        return fits

    def impossible(self, need: Need, count: int) -> LimitExceeded | None:
        ceiling, kind = self.ledger.ceiling(need)
        if count <= ceiling:
            return None
        setting = "auto_density.ceiling" if self.ledger.limits and kind == "density" else SETTINGS[kind]
        if not ceiling and kind == "memory":
            return LimitExceeded(
                f"a sandbox of {need.template!r} with this much memory does not fit on this host",
                f"ask for less, or change {setting}",
            )
        return LimitExceeded(
            f"this host holds at most {ceiling} sandboxes of {need.template!r} at once, not {count}",
            f"ask for fewer or smaller ones, or change {setting}",
        )

    def _serve(self) -> None:
        while self._waiters and self._try(next(iter(self._waiters))):
            pass
        # What is kept for a template is of no use to those ahead of it in line.
        for template in self.ledger.capacity.reserves:
            while line := self._by_template.get(template):
                waiter = next(iter(line))
                if not (self.ledger.within_reserve(waiter.need, waiter.count) and self._try(waiter)):
                    break

    def _take(self, need: Need, count: int, warm: Mapping[int, int] | None) -> list[Grant] | None:
        return self.ledger.take(need, count, self._warm(need.pool) if warm is None else warm)

    def _try(self, waiter: _Waiter) -> bool:
        grants = self._take(waiter.need, waiter.count, waiter.warm)
        if grants:
            self._answer(waiter, grants)
        return bool(grants)

    def _answer(self, waiter: _Waiter, answer: list[Grant] | SandboxdError) -> None:
        line = self._by_template[waiter.need.template]
        del self._waiters[waiter], line[waiter]
        if not line:
            del self._by_template[waiter.need.template]
        self.queued -= waiter.count
        self._by_count[waiter.count] -= 1
        if not self._by_count[waiter.count]:
            del self._by_count[waiter.count]
        waiter.answer.set_result(answer)

    def _time_out(self, waiter: _Waiter, timeout: float) -> None:
        if waiter in self._waiters:
            kind = self.ledger.room(waiter.need)[1]
            limit = "auto_density.slowdown" if self.ledger.limits and kind == "density" else SETTINGS[kind]
            lacking = "free memory" if kind == "memory" and self.ledger.short else "room"
            error = HostOverloaded(
                f"the host had no {lacking} within {format_duration(timeout)}: {self.ledger.leased()}"
                f" sandboxes are leased and {self.queued} wait",
                f"try again, allow a longer timeout, or change {limit}",
            )
            self._answer(waiter, error)
            self._serve()

    def _withdraw(self, waiter: _Waiter) -> None:
        if waiter in self._waiters:
            self._answer(waiter, [])
        if isinstance(grants := waiter.answer.result(), list):
            for grant in grants:
                self.ledger.give_back(grant)
        self._serve()


def _draining() -> HostOverloaded:
    return HostOverloaded("the host is draining", "use another host, or `sandboxctl drain --undo`")
