"""Load patterns and rollouts, against a scripted stand-in for the client."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from sandboxd.errors import HostOverloaded, SandboxLost, Unauthorized
from sandboxd.model.command import ExecResult
from sandboxd.model.recording import Turn
from sandboxd.model.sandbox import MemoryUse
from sandboxd.sweep.run.load_modes import Load
from sandboxd.sweep.run.rollout import Rollout, Target
from sandboxd.sweep.tasks import Task

TWO_TURNS = Task("=task", (Turn(command="first"), Turn(command="second")))


class Host:
    """Each command plays the next of `script`: an error, an exit code or an event to wait for."""

    id = "box"

    def __init__(self, *script):
        self.script, self.commands, self.leased, self.peak = list(script), [], 0, 0
        self.target = Target(self, "python", {}, 60)

    @asynccontextmanager
    async def create(self, template, **options):
        self.leased += 1
        self.peak = max(self.peak, self.leased)
        try:
            yield self
        finally:
            self.leased -= 1

    async def memory(self, sandbox_id):
        return MemoryUse(pss=2, private=1)

    async def exec(self, command, **options):
        self.commands.append(command)
        outcome = self.script.pop(0) if self.script else 0
        if isinstance(outcome, Exception):
            raise outcome
        await (outcome.wait() if isinstance(outcome, asyncio.Event) else asyncio.sleep(0))
        return ExecResult(exit_code=outcome if isinstance(outcome, int) else 0)

    async def sees(self, count):
        async with asyncio.timeout(60):
            while len(self.commands) < count:
                await asyncio.sleep(0.001)


@pytest.mark.parametrize(
    ("script", "verdict", "retries", "commands"),
    [
        ([0, SandboxLost("")], "pass", 1, 4),
        ([0, 1], "fail@2", 0, 2),
        ([SandboxLost("")] * 9, "error:sandbox_lost", 3, 4),
        ([HostOverloaded("")], "error:host_overloaded", 0, 1),
    ],
)
async def test_only_a_lost_sandbox_is_retried(script, verdict, retries, commands):
    host = Host(*script)
    rollout = Rollout(host.target, TWO_TURNS)
    await rollout.run()
    row = rollout.row()
    assert (row["verdict"], row["retries"], len(host.commands), host.leased) == (
        verdict,
        retries,
        commands,
        0,
    )
    assert row["task"] == "=task"


@pytest.mark.parametrize("mode", ["closed", "open", "barrier", "turn-barrier"])
async def test_an_error_that_would_only_repeat_ends_the_sweep_and_frees_its_sandboxes(mode):
    host = Host(0, 0, Unauthorized("no"))
    with pytest.raises(Unauthorized):
        await Load(host.target, [TWO_TURNS], 3, 1, 2, lambda: None).offer(mode, 1000)
    assert host.leased == 0


async def test_a_closed_loop_keeps_the_host_full_until_its_straggler_ends():
    host = Host(straggler := asyncio.Event())
    load = asyncio.create_task(Load(host.target, [TWO_TURNS], 3, 0, 2, lambda: None).offer("closed"))
    await host.sees(40)
    straggler.set()
    assert [rollout.verdict for rollout in (await load).rollouts] == ["pass"] * 6
    assert (host.peak, host.leased) == (3, 0)


async def test_an_open_loop_does_not_wait_for_a_stalled_host():
    stall = asyncio.Event()
    host = Host(*[stall] * 10)
    load = asyncio.create_task(Load(host.target, [TWO_TURNS], 1, 0, 10, lambda: None).offer("open", 1000))
    await host.sees(10)
    stall.set()
    assert len((await load).rollouts) == 10 <= host.peak


async def test_time_counts_from_when_a_rollout_was_due():
    rollout = Rollout(Host().target, TWO_TURNS)
    await rollout.run(due=asyncio.get_running_loop().time() - 50)
    assert rollout.duration >= 50


@pytest.mark.parametrize(("mode", "held_at"), [("barrier", 5), ("turn-barrier", 3)])
async def test_a_barrier_waits_for_its_straggler(mode, held_at):
    host = Host(straggler := asyncio.Event())
    load = asyncio.create_task(Load(host.target, [TWO_TURNS], 3, 0, 2, lambda: None).offer(mode))
    await host.sees(held_at)
    for _ in range(50):
        await asyncio.sleep(0)
    assert len(host.commands) == held_at
    straggler.set()
    await load
    assert len(host.commands) == 12
