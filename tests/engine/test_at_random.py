"""Many callers share a few sandboxes, while steps are slow or fail and calls are cancelled. Seeded."""

import asyncio
import math
import random
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

from sandboxd.errors import (
    CheckpointNotFound,
    Conflict,
    HostError,
    HostOverloaded,
    NotFound,
    SandboxLost,
)
from sandboxd.model.checkpoint import CheckpointRequest, ForkRequest, ResumeRequest
from sandboxd.model.command import RunRequest
from sandboxd.model.sandbox import CreateRequest
from tests.support.soak import SCALE

STEPS = ["slot", "launch", "spawn", "load", "dial", "exit", "clean", "capture", "thaw"]
STEPS += [f"agent.{kind}" for kind in ("HELLO", "PING", "PREPARE", "START", "KILL", "WAIT")]
DENSITY = 10


class Callers:
    def __init__(self, memory, dice):
        self.served = Counter()
        self._memory, self._engine, self._dice = memory, memory.engine, dice
        #: The words that each sandbox has acknowledged, which its log must have for good.
        self._words = defaultdict(set)

    async def call_at_random(self, times):
        calls = [self.create, self.run, self.fork, self.pause, self.checkpoint, self.restore, self.destroy]
        for call in self._dice.choices([*calls, *[self.command, self.resume] * 3], k=times):
            infos = await self._engine.describe_all({})
            assert sum(info.state == "running" for info in infos) <= DENSITY
            box = self._engine.sandbox(self._dice.choice(infos).id if infos else "sb-none")
            task = asyncio.create_task(call(box))
            if self._dice.random() < 0.3:
                self._memory.clock.after_turns(self._dice.randrange(60), task.cancel)
            await asyncio.wait([task])
            with suppress(asyncio.CancelledError, Conflict, NotFound, SandboxLost, HostError, HostOverloaded):
                task.result()
                self.served[call.__name__] += 1
            await asyncio.sleep(self._dice.choice([0, 0, 0.1]))

    async def create(self, _):
        request = CreateRequest(ttl=self._dice.choice([0.5, 30]), timeout=1)
        await self._engine.create(request, self._dice.choice([1, 3]))

    async def run(self, _):
        word = f"{self._dice.getrandbits(64)}"
        result = await self._engine.run(RunRequest(command=f"echo {word} >>log; cat log"))
        assert result.stdout == f"{word}\n".encode()

    async def command(self, box):
        word, known = b"%d" % self._dice.getrandbits(64), set(self._words[box.id])
        result = await self._memory.exec(box.id, f"echo {word.decode()} >>log; sleep 0.01; hostname; cat log")
        name, *log = result.stdout.split()
        assert (result.exit_code, name.decode()) == (0, box.id)
        assert len(log) == len(set(log)) and known | {word} <= set(log)
        self._words[box.id].add(word)

    async def fork(self, box):
        known = set(self._words[box.id])
        for child in await box.fork(ForkRequest(count=2, timeout=1)):
            self._words[child.id] |= known

    async def pause(self, box):
        await box.pause()

    async def resume(self, box):
        await box.resume(ResumeRequest(timeout=1))

    async def checkpoint(self, box):
        with suppress(CheckpointNotFound):
            await self._engine.remove_checkpoint("saved")
        await self._engine.checkpoint(box.id, CheckpointRequest(name="saved"))

    async def restore(self, _):
        await self._engine.create(CreateRequest(checkpoint="saved", ttl=30, timeout=1), 1)

    async def destroy(self, box):
        await self._engine.destroy(box.id)


@pytest.mark.parametrize("seed", range(2 * SCALE))
async def test_no_order_of_calls_gives_a_wrong_result_an_untyped_error_or_a_leak(memory, seed):
    dice = random.Random(seed)
    memory.configure(f"density = {DENSITY}")

    async def trouble(_):
        if dice.random() < 0.01:
            raise HostError("made to fail")
        await asyncio.sleep(dice.choice([0, 0, 0.01, 0.2]))

    for step in STEPS:
        memory.steps.on(step, trouble, times=math.inf)
    callers = Callers(memory, dice)
    await asyncio.gather(*(callers.call_at_random(60) for _ in range(12)))
    assert callers.served.keys() >= {"create", "command", "pause", "resume", "destroy"}
