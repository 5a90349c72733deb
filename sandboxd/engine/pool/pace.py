"""How much CPU a restore gets: little, unless somebody is waiting for it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandboxd.errors import HostError
from sandboxd.host.slots import Slot

# Beside a vCPU's 100. Not less: a starved VMM may hold locks of the whole kernel.
_BACKGROUND_WEIGHT = 5


class Pace:
    def __init__(self, *, awaited: bool) -> None:
        #: A caller has been waiting at some time during the restore.
        self.awaited = awaited
        self._slowed: Slot | None = None

    def hurry(self) -> None:
        self.awaited = True
        if self._slowed:
            # The caller who set this off is not to blame, and `slowing` tries again at its end.
            with suppress(HostError):
                self._release()

    @contextmanager
    def slowing(self, slot: Slot, longest: float) -> Iterator[None]:
        """The slot gives way to leased sandboxes in here, but for `longest` seconds at most."""
        if self.awaited or not slot.cgroup:
            yield
            return
        slot.cgroup.write("cpu.weight", str(_BACKGROUND_WEIGHT))
        self._slowed = slot
        timer = asyncio.get_running_loop().call_later(longest, self._release)
        try:
            yield
        finally:
            timer.cancel()
            self._release()

    def _release(self) -> None:
        if (slot := self._slowed) and slot.cgroup and slot.limits:
            slot.cgroup.write("cpu.weight", str(slot.limits.cpu_weight))
        self._slowed = None
