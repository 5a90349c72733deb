"""A child starts the same, whether the launcher forks or its spawner does."""

import asyncio
import os
from pathlib import Path

import psutil
import pytest

from sandboxd.host.launcher.client import open_launcher
from tests.support.local import AGENT

FACTS = """
echo "$0|$1|$NAME|$PPID|$(cat /proc/self/oom_score_adj)|$(readlink /proc/self/fd/0)"
grep -E '^(Cpus_allowed_list|SigBlk)' /proc/self/status | cut -f 2
ls /proc/$$/fd | xargs; kill -PIPE $$
"""


def spawners(launcher):
    return [child for child in psutil.Process(launcher.pid).children() if child.name() == AGENT.name]


async def check_a_child(launcher, word="é b"):
    cpu = max(os.sched_getaffinity(0))
    env = {"NAME": "a=b", "PATH": os.defpath}
    ending = await launcher.run(["/bin/sh", "-c", FACTS, "", word], cpus={cpu}, env=env)
    facts, blocked, allowed, descriptors = ending.console.splitlines()
    assert facts.endswith(f"{word[-99:]}|a=b|{launcher.pid}|500|/dev/null")
    assert (int(blocked, 16), allowed, ending.code) == (0, str(cpu), -13)
    # The shell's pipe may be open as `ls` looks.
    assert descriptors.startswith("0 1 2") and len(descriptors.split()) <= 5


@pytest.mark.parametrize("agent", [AGENT, None, Path("/no/agent"), Path("/bin/ls")])
async def test_a_child_has_what_it_was_given_and_nothing_else(tmp_path, agent):
    async with open_launcher(tmp_path, [], agent) as launcher:
        assert len(spawners(launcher)) == (agent == AGENT)
        await check_a_child(launcher)
        await check_a_child(launcher, "x" * 20_000)
        missing = await launcher.run(["/no/program"])
        assert missing.code == 127 and "No such file" in missing.console


async def test_a_spawn_that_fails_after_its_caller_has_gone_can_be_stopped(tmp_path):
    async with open_launcher(tmp_path, []) as launcher:
        spawning = asyncio.create_task(launcher.spawn("child", ["/bin/true"], namespace="unknown"))
        await asyncio.sleep(0)
        child = launcher.children["child"]
        spawning.cancel()
        assert (await asyncio.wait_for(child.stop(), 30)).code == 127


async def test_the_spawner_forks_and_the_launcher_does_without_it(tmp_path):
    async with open_launcher(tmp_path, [], AGENT) as launcher:
        (spawner,) = spawners(launcher)
        before = spawner.num_ctx_switches().voluntary, spawner.num_fds()
        for _ in range(5):
            await check_a_child(launcher)
        assert spawner.num_ctx_switches().voluntary >= before[0] + 4 and spawner.num_fds() == before[1]
        spawner.kill()
        while spawner.status() != psutil.STATUS_ZOMBIE:
            await launcher.call("console", name="none")
        await check_a_child(launcher)
