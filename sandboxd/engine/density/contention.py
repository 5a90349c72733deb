"""What each command loses to the host, gathered for the governor. Off, it costs nothing."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sandboxd.host.pressure import longest_run_queue, stall_seconds
from sandboxd.trace.observer import Meter, Watch

# A long command reports this often, so that a node full of them is not judged by silence.
_SLICE = 5.0
# A slice that lost less says nothing: idle servers would drown out the commands that suffer.
_WORTH_TELLING = 0.05
# The kernel weighs pressure in whole ticks, so it must not be read much more often.
_SAMPLE = 0.02


@dataclass(frozen=True, slots=True)
class Loss:
    duration: float
    lost: float
    #: On its node, as it began or as it ended, whichever is more.
    leased: int


@dataclass(eq=False, slots=True)
class Gauge:
    """One running command. `lost` gives a running total, which was `told` at `since`."""

    node: int
    lost: Callable[[], float]
    since: float
    told: float
    leased: int


class Contention:
    def __init__(self, leased_on: Callable[[int], int]) -> None:
        self.on = False
        self._leased_on = leased_on
        self._running: set[Gauge] = set()
        self._losses: dict[int, list[Loss]] = defaultdict(list)
        self._crowd = _Crowd(lambda: self.on and bool(self._running))

    def begin(self, node: int, watch: Watch, meter: Meter, gated: float) -> Gauge:
        """`gated` is how long the command waited at the gate."""
        since, stats, leased = time.monotonic() - gated, watch.stats.read(), self._leased_on(node)
        if watch.tracked or stats.waited is not None or stats.cpu_stall is not None:
            gauge = Gauge(node, meter.host_seconds, since, 0.0, leased)
        else:
            gauge = Gauge(node, self._crowd.lost, since, self._crowd.lost() - gated, leased)
        self._running.add(gauge)
        return gauge

    def end(self, gauge: Gauge) -> None:
        self._running.discard(gauge)
        if self.on:
            self._losses[gauge.node].append(self._take(gauge))

    def add(self, losses: Mapping[int, list[Loss]]) -> None:
        """What a worker has collected."""
        for node, own in losses.items() if self.on else ():
            self._losses[node] += own

    def collect(self) -> dict[int, list[Loss]]:
        """Each node's, since the last call."""
        due = time.monotonic() - _SLICE
        for gauge in self._running:
            if gauge.since < due and (loss := self._take(gauge)).lost > _WORTH_TELLING * loss.duration:
                self._losses[gauge.node].append(loss)
        losses, self._losses = self._losses, defaultdict(list)
        return losses

    def _take(self, gauge: Gauge) -> Loss:
        now, total, leased = time.monotonic(), gauge.lost(), self._leased_on(gauge.node)
        duration = now - gauge.since
        loss = Loss(duration, min(max(0.0, total - gauge.told), duration), max(leased, gauge.leased))
        gauge.since, gauge.told, gauge.leased = now, total, leased
        return loss


class _Crowd:
    """For sandboxes with no figures of their own: what a task that always computed would have lost.

    Pressure is exact, but reads the same for two tasks on a CPU as for ten. The run queue tells those apart.
    """

    def __init__(self, needed: Callable[[], bool]) -> None:
        self._needed = needed
        self._sampling = False
        self._at = self._stall = self._total = self._rate = self._runnable = 0.0

    def lost(self) -> float:
        if not self._sampling:
            self._sampling, self._rate = True, 0.0
            self._at, self._stall, self._runnable = (
                time.monotonic(),
                stall_seconds("/proc/pressure/cpu"),
                longest_run_queue(),
            )
            asyncio.get_running_loop().call_later(_SAMPLE, self._sample)
        return self._total + self._rate * (time.monotonic() - self._at)

    def _sample(self) -> None:
        now, stall, runnable = time.monotonic(), stall_seconds("/proc/pressure/cpu"), longest_run_queue()
        seconds = max(now - self._at, 1e-6)
        crowd = max(1 + min(1.0, (stall - self._stall) / seconds), (runnable + self._runnable) / 2)
        self._rate = 1 - 1 / crowd
        self._total += self._rate * seconds
        self._at, self._stall, self._runnable = now, stall, runnable
        self._sampling = self._needed()
        if self._sampling:
            asyncio.get_running_loop().call_later(_SAMPLE, self._sample)
