"""Journal entries for operations that lost much time to the host."""

import time

from sandboxd.host import journal
from sandboxd.model.diagnosis import Operation
from sandboxd.model.units import format_duration
from sandboxd.trace.accounting import by_cause, cause_of
from sandboxd.trace.culprits import culprit_of, host_parts
from sandboxd.trace.processes import HostProcess

_BURST = 10
_PER_SECOND = 1.0


class SlowLog:
    """An overloaded host slows every operation, so entries are rate-limited. Each counts those skipped."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self._allowance = float(_BURST)
        self._checked = time.monotonic()
        self._suppressed = 0

    def add(self, operation: Operation) -> None:
        if operation.duration < self.threshold:
            return
        lost = host_parts(operation.parts)
        if not lost or sum(lost.values()) < self.threshold:
            return
        now = time.monotonic()
        self._allowance = min(_BURST, self._allowance + (now - self._checked) * _PER_SECOND)
        self._checked = now
        if self._allowance < 1:
            self._suppressed += 1
            return
        self._allowance -= 1
        part = max(lost, key=lost.__getitem__)
        culprit = culprit_of(part, HostProcess.of(operation)).name
        breakdown = {"duration": operation.duration, "host": sum(lost.values()), **by_cause(operation.parts)}
        journal.log(
            "warning",
            "slow_operation",
            f"a {operation.category} lost {format_duration(breakdown['host'])} of its "
            f"{format_duration(operation.duration)} to the host, most as {cause_of(part)} ({culprit})",
            labels=operation.labels,
            sandbox_id=operation.sandbox or None,
            template=operation.template,
            node=operation.node,
            operation=operation.category,
            cause=cause_of(part),
            # Without a pid, so that entries can be counted by it.
            culprit=culprit_of(part, HostProcess(operation.process)).name,
            suppressed=self._suppressed or None,
            **{f"{name}_usec": round(seconds * 1e6) for name, seconds in breakdown.items()},
        )
        self._suppressed = 0
