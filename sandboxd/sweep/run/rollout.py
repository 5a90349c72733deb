"""Run one task in a sandbox of its own, and time it at the client."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from sandboxd.client.aio import AsyncClient, AsyncSandbox
from sandboxd.errors import (
    DaemonUnavailable,
    FileError,
    Forbidden,
    InvalidRequest,
    SandboxCrashed,
    SandboxdError,
    SandboxLost,
    TemplateNotFound,
    Unauthorized,
)
from sandboxd.model.recording import Turn
from sandboxd.model.sandbox import MemoryUse
from sandboxd.sweep import columns
from sandboxd.sweep.tasks import Task, exec_options, verdict

_RETRIES = 3
# Short, so that the sandboxes of a sweep that was killed soon go.
_TTL = 90.0
_FIRST_POLL, _POLL_GROWTH, _LONGEST_POLL = 0.002, 1.15, 0.25
#: These say nothing about density, and would only repeat.
_FATAL = (DaemonUnavailable, Unauthorized, Forbidden, InvalidRequest, TemplateNotFound)


@dataclass(frozen=True)
class Target:
    """Where rollouts run. `timeout` is for turns that name none.

    Where the daemon is `governed`, a rollout's wait for admission counts as think time. At a fixed density
    the rollouts that wait are not timed either.
    """

    client: AsyncClient
    template: str
    labels: Mapping[str, str]
    timeout: float
    governed: bool = False
    #: Whether memory must be read while a command runs, since it is freed when the command ends.
    poll_memory: bool = False


class Rollout:
    """The first turn includes the create, and the last the destroy.

    A lost sandbox is replaced and its turns are run again, on the clock. No result is ever retried.
    """

    def __init__(self, target: Target, task: Task, *, weigh: bool = False) -> None:
        self.task = task
        self.walls: list[float] = []
        self.think = 0.0
        self.causes: dict[str, float] = defaultdict(float)
        self.retries = 0
        self.error: SandboxdError | None = None
        self.idle: MemoryUse | None = None
        self.working: MemoryUse | None = None
        self._target = target
        self._weigh = weigh
        self._verdicts: list[str] = []
        self._box: AsyncSandbox | None = None
        self._held = AsyncExitStack()

    @property
    def done(self) -> bool:
        return bool(self.error) or "crashed" in self._verdicts or len(self.walls) == len(self.task.turns)

    @property
    def duration(self) -> float:
        return max(0.0, sum(self.walls) - self.think)

    @property
    def verdict(self) -> str:
        """Of several turns, each that did not pass is named: `fail@2 timeout@5`."""
        if self.error:
            return columns.ERROR + self.error.code
        if len(self.task.turns) == 1:
            return self._verdicts[0]
        return " ".join(f"{word}@{n}" for n, word in enumerate(self._verdicts, 1) if word != "pass") or "pass"

    async def run(self, due: float | None = None) -> None:
        """Time counts from `due`, the moment at which it should have started."""
        try:
            await self.advance(due)
            while not self.done:
                await self.advance()
        finally:
            await self.release()

    async def advance(self, due: float | None = None) -> None:
        began = time.monotonic() if due is None else due
        try:
            await self._persist(len(self.walls))
        except _FATAL:
            raise
        except SandboxdError as error:
            self.error = error
        self.walls.append(0.0)
        if self.done:
            await self.release()
        self.walls[-1] = time.monotonic() - began

    async def release(self) -> None:
        began, self._box = time.monotonic(), None
        await self._held.aclose()
        self.causes["destroy"] += time.monotonic() - began

    async def _persist(self, index: int) -> None:
        think = self.task.turns[index].think
        while True:
            try:
                box = self._box or await self._create()
                if think:
                    await asyncio.sleep(think)
                    self.think, think = self.think + think, 0.0
                for turn in self.task.turns[len(self._verdicts) : index + 1]:
                    self._verdicts.append(
                        await (self._play_weighing if self._weigh else self._play)(box, turn)
                    )
                return
            except SandboxLost:
                if self.retries == _RETRIES:
                    raise
                self.retries += 1
                self._verdicts.clear()
                await self.release()

    async def _create(self) -> AsyncSandbox:
        target, began = self._target, time.monotonic()
        try:
            creating = target.client.create(
                self.task.image or self.task.template or target.template, ttl=_TTL, labels=target.labels
            )
            self._box = await self._held.enter_async_context(creating)
        finally:
            self.causes["create"] += time.monotonic() - began
        if target.governed:
            waited = self._box.info.stages.get("admission", 0.0)
            self.think, self.causes["create"] = self.think + waited, self.causes["create"] - waited
        if self._weigh:
            self.idle = await target.client.memory(self._box.id)
        return self._box

    async def _play_weighing(self, box: AsyncSandbox, turn: Turn) -> str:
        async def weigh() -> None:
            with suppress(SandboxdError):  # the command's own result tells what became of the sandbox
                use = await self._target.client.memory(box.id)
                self.working = max(self.working or use, use, key=lambda use: use.private)

        playing, pause = asyncio.create_task(self._play(box, turn)), _FIRST_POLL
        try:
            while not playing.done():
                await asyncio.wait([playing], timeout=pause if self._target.poll_memory else None)
                await weigh()
                pause = min(pause * _POLL_GROWTH, _LONGEST_POLL)
            return playing.result()
        finally:
            playing.cancel()
            await asyncio.gather(playing, return_exceptions=True)

    async def _play(self, box: AsyncSandbox, turn: Turn) -> str:
        began = time.monotonic()
        files: dict[str, str | bytes] = {**turn.files, **turn.files_base64}
        try:
            for path, content in files.items():
                await box.write(path, content, mode=turn.modes.get(path))
            if turn.background:
                await box.start(turn.command, **exec_options(turn))
                return "pass"
            result = await box.exec(turn.command, **exec_options(turn, self._target.timeout))
        except SandboxCrashed:
            return "crashed"
        except FileError:
            return "fail"
        self.causes["dispatch"] += max(0.0, time.monotonic() - began - result.duration)
        for cause, seconds in result.timing.items():
            self.causes[cause] += seconds
        return verdict(turn, result)

    def row(self) -> dict[str, object]:
        """Its columns of samples.csv. What no cause explains is `unattributed`."""
        causes = {cause: self.causes[cause] for cause in columns.CAUSES if cause != "unattributed"}
        causes["unattributed"] = self.duration - sum(causes.values())
        times = {"duration": self.duration, "think": self.think, **causes}
        return {
            "task": self.task.id,
            "verdict": self.verdict,
            "retries": self.retries,
            **{f"{name}_us": max(0, round(seconds * 1e6)) for name, seconds in times.items()},
            "turn_us": "|".join(str(round(wall * 1e6)) for wall in self.walls) if len(self.walls) > 1 else "",
        }
