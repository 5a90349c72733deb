"""The ways of offering load: closed loop, open loop, and barrier steps."""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from sandboxd.sweep.plan import Mode
from sandboxd.sweep.run.rollout import Rollout, Target
from sandboxd.sweep.tasks import Task

# Reading a sandbox's memory walks its page tables, so only a few warm-up rollouts do it.
_WEIGHED = 8
_TICK = 0.02
Job = Coroutine[Any, Any, None]


@asynccontextmanager
async def running() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first failure bare, so that callers can catch it by type."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _together(jobs: Iterable[Job]) -> None:
    async with running() as group:
        for job in jobs:
            group.create_task(job)


@dataclass(frozen=True)
class Outcome:
    """`rollouts` begin with the warm-up. The rest took the host `seconds`."""

    rollouts: list[Rollout]
    seconds: float
    generator_cpu: float
    generator_lag: float


class Load:
    """`warmup` rounds and then `rounds` more, each of `density` rollouts.

    The loops keep the load up until the last of these has ended, so that none has the host to itself.
    """

    def __init__(
        self,
        target: Target,
        tasks: Sequence[Task],
        density: int,
        warmup: int,
        rounds: int,
        tick: Callable[[], None],
    ) -> None:
        self._target = target
        self._tasks = tasks
        self._density = density
        self._first = warmup * density
        self._tick = tick
        self._rollouts = [self._rollout(index) for index in range((warmup + rounds) * density)]
        self._left = len(self._rollouts)
        self._ended = asyncio.Event()

    async def offer(self, mode: Mode, rate: float = 0.0, seed: int = 0) -> Outcome:
        """`rate` is the open loop's rollouts a second."""
        lags = [0.0]
        began, cpu = time.monotonic(), time.process_time()
        async with running() as group:
            watching = group.create_task(_watch_lag(lags))
            if mode == "closed":
                seconds = await self._closed_loop()
            elif mode == "open":
                seconds = await self._open_loop(rate, random.Random(seed))
            else:
                seconds = await self._steps(each_turn=mode == "turn-barrier")
            watching.cancel()
        share = (time.process_time() - cpu) / (time.monotonic() - began)
        return Outcome(self._rollouts, seconds, share, sorted(lags)[len(lags) * 99 // 100])

    def round_of(self, index: int) -> int:
        """All of the warm-up is round 0."""
        return max(0, (index - self._first) // self._density + 1)

    def _rollout(self, index: int) -> Rollout:
        task = self._tasks[(index - self._first) % len(self._tasks)]
        labels = {**self._target.labels, "labsweep.round": str(self.round_of(index))}
        return Rollout(replace(self._target, labels=labels), task, weigh=index < min(self._first, _WEIGHED))

    async def _run(self, index: int, due: float | None = None) -> None:
        if index >= len(self._rollouts):
            await self._rollout(index).run()
            return
        await self._rollouts[index].run(due)
        self._tick()
        self._left -= 1
        if not self._left:
            self._ended.set()

    async def _closed_loop(self) -> float:
        indexes = itertools.count()

        async def worker() -> None:
            while self._left:
                await self._run(next(indexes))

        async with running() as group:
            workers = [group.create_task(worker()) for _ in range(self._density)]
            await self._ended.wait()
            for task in workers:
                task.cancel()
        return sum(sum(rollout.walls) for rollout in self._rollouts[self._first :]) / self._density

    async def _open_loop(self, rate: float, gaps: random.Random) -> float:
        """Arrivals keep to their timetable whatever the host does, and are timed from it."""
        dues, started = [time.monotonic()], []

        async def arrive() -> None:
            for index in range(2 * len(self._rollouts)):
                await asyncio.sleep(dues[-1] - time.monotonic())
                started.append(group.create_task(self._run(index, dues[-1])))
                dues.append(dues[-1] + gaps.expovariate(rate))

        async with running() as group:
            started.append(group.create_task(arrive()))
            await self._ended.wait()
            seconds = time.monotonic() - dues[self._first]
            for task in started:
                task.cancel()
        return seconds

    async def _steps(self, *, each_turn: bool) -> float:
        began = time.monotonic()
        for start in range(0, len(self._rollouts), self._density):
            if start == self._first:
                began = time.monotonic()
            step = self._rollouts[start : start + self._density]
            try:
                while each_turn and (playing := [rollout for rollout in step if not rollout.done]):
                    await _together(rollout.advance() for rollout in playing)
                    for _ in filter(lambda rollout: rollout.done, playing):
                        self._tick()
                if not each_turn:
                    await _together(self._run(start + i) for i in range(self._density))
            except BaseException:
                await _together(rollout.release() for rollout in step)
                raise
        return time.monotonic() - began


async def _watch_lag(lags: list[float]) -> None:
    while True:
        due = time.monotonic() + _TICK
        await asyncio.sleep(_TICK)
        lags.append(max(0.0, time.monotonic() - due))
