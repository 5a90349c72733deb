"""More rollouts than a host admits, whose think time can change while they run."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.frame import Row
from sandboxd import AsyncClient, ExecResult, HostError, SandboxLost
from sandboxd.sweep.analysis.statistics import rank
from sandboxd.sweep.run.load_modes import running


def shell_loop(count: int) -> str:
    return f"i=0; while [ $i -lt {count} ]; do i=$((i+1)); done"


def cpu_burn(microseconds: int) -> str:
    """Takes the same time however the machine drifts. Not for a guest, which counts waiting as running."""
    return f"until read ran _ </proc/self/schedstat && [ $ran -ge {microseconds}000 ]; do :; done"


def _p99(values: list[float]) -> float:
    return sorted(values)[rank(len(values), 99) - 1]


class DriftingLoad:
    """Every turn is the same `command`, so its time on an idle host is known."""

    def __init__(self, client: AsyncClient, command: str, turns: int, think: float) -> None:
        self.think = think
        self.lost = 0
        self._client = client
        self._command = command
        self._turns = turns
        self._results: list[ExecResult] = []

    @asynccontextmanager
    async def offered(self, rollouts: int) -> AsyncIterator[None]:
        labels = {"benchmark": "drifting-load"}
        try:
            async with running() as group:
                workers = [group.create_task(self._work(random.Random(n), labels)) for n in range(rollouts)]
                yield
                for worker in workers:
                    worker.cancel()
        finally:
            await self._client.destroy_all(labels)

    async def measure(self, settling: float, seconds: float) -> Row:
        """A rollout counts by its turns, so that long ones need not end within the window."""
        limits = await self._limits(settling)
        self._results, began = [], time.monotonic()
        settled = await self._limits(seconds)
        durations, hours = sorted(one.duration for one in self._results), (time.monotonic() - began) / 3600
        if not durations:
            raise HostError(f"no command ended in {seconds:g} s", "run this on an idle machine")
        queued = [
            one.duration / (one.duration - one.timing["run_queue"])
            for one in self._results
            if not one.timing_partial
        ]
        return {
            "commands": len(durations),
            "p99": _p99(durations),
            "by_run_queue": _p99(queued) if queued else None,
            "rollouts_per_hour": len(durations) / self._turns / hours,
            "settling_limits": limits,
            "limits": settled,
            "durations": [round(duration, 4) for duration in durations],
        }

    async def _limits(self, seconds: float) -> list[int]:
        limits, until = [], time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            await asyncio.sleep(min(left, 3.0))
            limits.append((await self._client.status()).density)
        return limits

    async def _work(self, chance: random.Random, labels: dict[str, str]) -> None:
        while True:
            try:
                async with self._client.create("python", labels=labels, timeout=900) as box:
                    # Rollouts of one length would end, and be replaced, in waves.
                    for _ in range(chance.randint(self._turns // 2, self._turns * 3 // 2)):
                        await asyncio.sleep(self.think * chance.uniform(0.25, 1.75))
                        result = await box.exec(self._command)
                        assert result.ok, result
                        self._results.append(result)
            except SandboxLost:
                self.lost += 1
