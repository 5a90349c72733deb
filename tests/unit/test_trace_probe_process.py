"""The daemon's handling of the probe process, against a stand-in that loads nothing into the kernel."""

import asyncio
import os
import signal
import sys

import pytest

from sandboxd.model.command import ExecResult
from sandboxd.trace.counters import SIZES
from sandboxd.trace.probes import Probes, loader_command
from sandboxd.trace.watch import Watch

STAND_IN = """
import json, os, socket, sys
open(sys.argv[1], "w").write(str(os.getpid()))
daemon, sizes = socket.socket(fileno=0), json.loads(sys.argv[2].replace("'", '"'))
maps = [os.memfd_create(name) for name in sizes]
for each in maps:
    os.ftruncate(each, 1 << 28)
socket.send_fds(daemon, [json.dumps({"version": 1, "maps": sizes}).encode()], maps)
while packet := daemon.recv(8192):
    daemon.send(json.dumps({"attached": json.loads(packet)["attach"]}).encode())
"""


async def reaches(probes, state):
    async with asyncio.timeout(60):
        while probes.status().state != state:
            await asyncio.sleep(0.005)


@pytest.fixture
async def start():
    started = []

    def start(command, changed=lambda: None, **options):
        started.append(probes := Probes(command, changed, first_retry=0.2, **options))
        probes.want(True)
        return probes

    yield start
    for probes in started:
        await probes.close()


def stand_in(pid_file, sizes=SIZES):
    return [sys.executable, "-S", "-c", STAND_IN, str(pid_file), str(sizes)]


async def test_a_command_outlives_the_probes_which_are_started_again(start, tmp_path):
    watch = Watch(os.getppid(), [os.getpid()], None, None, lambda _: None, lambda _: None)
    probes = start(stand_in(tmp_path / "pid"), lambda: watch.follow(probes.counters))

    def timing(meter):
        meter.finish(result := ExecResult(exit_code=0), 0)
        return result.timing

    assert probes.status().state == "starting"
    await reaches(probes, "on")
    assert "guest" in timing(watch.begin("true", 0))
    meter = watch.begin("true", 0)
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    await reaches(probes, "failed")
    assert "signal 9" in probes.status().reason
    await reaches(probes, "on")
    assert "guest" not in timing(meter)
    assert "guest" in timing(watch.begin("true", 0))
    watch.close()


async def test_turning_them_off_and_on_keeps_the_process(start, tmp_path):
    probes = start(stand_in(tmp_path / "pid"))
    await reaches(probes, "on")
    pid = (tmp_path / "pid").read_text()
    probes.want(False)
    assert (probes.status().state, probes.counters) == ("off", None)
    probes.want(True)
    await reaches(probes, "on")
    assert (tmp_path / "pid").read_text() == pid


async def test_another_layout_is_refused(start, tmp_path):
    probes = start(stand_in(tmp_path / "pid", {**SIZES, "vcpus": 8}))
    await reaches(probes, "failed")
    assert "another version" in probes.status().reason


async def test_the_real_loader_says_that_bcc_is_missing(start):
    # Without site-packages it cannot find BCC, even where that is installed.
    probes = start([sys.executable, "-I", "-S", loader_command()[-1]])
    await reaches(probes, "failed")
    assert probes.status().reason.startswith("BCC is not installed; install python3-bpfcc")


async def test_a_missing_interpreter_is_a_failure_like_any_other(start):
    probes = start(["/nowhere/python3"])
    await reaches(probes, "failed")
    assert "/nowhere/python3" in probes.status().reason


async def test_workers_share_the_maps_and_a_new_one_clears_only_its_own_rows(start, tmp_path):
    lender = start(stand_in(tmp_path / "pid"), part=(0, 3))
    await reaches(lender, "on")

    def worker(position):
        probes = Probes([], lambda: None, part=(position, 3))
        probes.borrow(list(map(os.dup, lender.descriptors())))
        return probes.counters

    threads = [101, 201, 301]
    for counters, thread in zip((lender.counters, worker(1), worker(2)), threads, strict=True):
        counters.track(thread - 1, [thread], 0)
    assert [lender.counters.ids[thread] for thread in threads] == [1, 2, 3]
    worker(1)
    assert [lender.counters.ids[thread] for thread in threads] == [1, 0, 3]
    assert [bool(lender.counters.ids[thread - 1]) for thread in threads] == [True, False, True]
