"""Tells a call that takes long from one that will never be answered."""

from collections.abc import Callable

#: Silence is counted in steps of waiting, not by the clock, so a stopped or busy caller blames no daemon.
STEP = 3.0
#: Even a caller that wants no resends waits this many steps for a busy daemon.
_LEAST_STEPS = 3


class Stalled(Exception):
    """The attempt was given up. `Silence.is_total` says why."""


class Silence:
    """Of one call. `replies` counts what the daemon has said to any call, and `probe` has it say more."""

    def __init__(
        self, replies: Callable[[], int], probe: Callable[[], None], limit: float, overdue_after: float
    ) -> None:
        self._replies, self._probe, self._limit = replies, probe, limit
        self.overdue_after = overdue_after
        self._replies_seen = replies()
        self.of_daemon = 0.0
        self.of_connection = 0.0

    @property
    def is_total(self) -> bool:
        return self.of_daemon > max(self._limit, _LEAST_STEPS * STEP)

    def moved(self) -> None:
        """Bytes went over the call's connection."""
        self.of_connection = 0.0

    def step(self) -> bool:
        """Count a STEP of waiting. True once the attempt is hopeless."""
        self.of_connection += STEP
        if (replies := self._replies()) != self._replies_seen:
            self._replies_seen, self.of_daemon = replies, 0.0
            return self.of_connection >= self.overdue_after
        self.of_daemon += STEP
        if not self.is_total:
            self._probe()
        return self.is_total
