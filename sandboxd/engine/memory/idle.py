"""Which sandboxes are idle, with no call and no work of their own. Admission counts their real use."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leases.table import Leases
from sandboxd.host.memory import HostMemory
from sandboxd.model.units import MIB

# The shortest rest that counts, and the shortest time over which the use of CPU is judged.
_WINDOW = 2.0
# The longer a sandbox has been idle, the more seldom it is looked at.
_LONGEST_WINDOW = 8.0
# Of one CPU. A guest's own timers take a few percent under an emulator.
_BUSY = 0.08
_GROWING = MIB  # a second
# An idle sandbox counts as this many times what it holds, to leave it room to grow.
_GROWTH = 1.5


@dataclass
class Rest:
    """Of one sandbox, since its last call."""

    called_at: float
    looked_at: float
    #: Its vCPUs' seconds at that look.
    ran: float
    #: None while the guest is busy, or has not been watched for long enough.
    since: float | None = None
    resident: int = 0
    parks: int = 0
    #: What it held before a parking that has not come to its end.
    parking_from: int = 0
    #: What admission has been told that it does not use.
    unused: int = 0


class Idle:
    def __init__(self, leases: Leases, memory: HostMemory, discount: Callable[[int, int], None]) -> None:
        """`discount` is told a NUMA node, and the memory that its idle sandboxes have and do not use."""
        self.rests: dict[Lease, Rest] = {}
        self._leases, self._memory, self._discount = leases, memory, discount
        self._unused: Counter[int] = Counter()
        leases.ending.add(self._forget)

    def rest_of(self, lease: Lease) -> Rest | None:
        """None if a call has come since the last look, or is under way."""
        rest = self.rests.get(lease)
        called = not rest or rest.called_at != lease.commands.quiet_since
        return None if called or lease.commands.timed() or lease.is_frozen else rest

    def look(self) -> None:
        now = time.monotonic()
        for lease in self._leases.live.values():
            if rest := self.rest_of(lease):
                if now - rest.looked_at >= min(max(_WINDOW, (now - rest.called_at) / 8), _LONGEST_WINDOW):
                    self._judge(lease, rest, now)
            else:
                self._forget(lease)
                if not lease.commands.timed():
                    self.rests[lease] = Rest(lease.commands.quiet_since, now, _ran(lease))

    def note_size(self, lease: Lease, rest: Rest, resident: int) -> None:
        rest.resident = resident
        unused = 0 if rest.since is None else max(0, lease.info.memory - int(_GROWTH * resident))
        self._count(lease, rest, unused)

    def _judge(self, lease: Lease, rest: Rest, now: float) -> None:
        before, began, resident = rest.ran, rest.looked_at, self._memory.resident(lease.info.pid)
        # One that waits for its pages to come back uses little CPU.
        grows = 0 < rest.resident < resident - _GROWING * (now - began)
        rest.ran, rest.looked_at = _ran(lease), now
        if lease.ballooning.locked() or lease.stirred_at > began:  # that work was the daemon's doing
            pass
        elif grows or rest.ran - before > _BUSY * (now - began):
            rest.since = None
        elif rest.since is None:
            rest.since = began
        self.note_size(lease, rest, resident)

    def _forget(self, lease: Lease) -> None:
        if rest := self.rests.pop(lease, None):
            self._count(lease, rest, 0)

    def _count(self, lease: Lease, rest: Rest, unused: int) -> None:
        if unused != rest.unused:
            self._unused[lease.info.node] += unused - rest.unused
            rest.unused = unused
            self._discount(lease.info.node, self._unused[lease.info.node])


def _ran(lease: Lease) -> float:
    return lease.clone.watch.stats.read().ran or 0.0
