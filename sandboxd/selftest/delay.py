"""A host process takes a sandbox's CPU: the time-out must be fair, and the probes must name the process."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandboxd.client.sync import Sandbox
from sandboxd.host.cgroups import Cgroup
from sandboxd.host.jail import vcpu_threads
from sandboxd.model.command import ExecResult
from sandboxd.model.units import format_duration
from sandboxd.selftest.trial import PATIENCE, Skipped, Trial, expect, wait_until

_HOG = "sha256sum"
_HOG_CGROUP = Path("/sys/fs/cgroup/sandboxd-selftest")
# Against the 100 of sandboxd's slice, so a vCPU beside the hog gets a tenth of their CPU.
_HOG_WEIGHT = 900
_WORK = "i=0; while [ $i -lt {} ]; do i=$((i + 1)); done"
_ALONE = 0.4
# Well above what the work takes alone, and well below what it takes beside the hog.
_TIMEOUT_FACTOR = 4


def fair_timeout(trial: Trial) -> str:
    with trial.create() as box:
        work, alone = _calibrate(box)
        timeout = _TIMEOUT_FACTOR * alone
        with _hog_beside(box):
            result = box.exec(work, timeout=timeout)
        took, allowed = format_duration(result.duration), format_duration(timeout)
        expect(result.ok, f"a command that the host delayed was not let finish in its {allowed}")
        expect(result.duration > timeout, f"the hog did not delay the command past {allowed}: it took {took}")
        expect(box.exec("while :; do :; done", timeout=0.5).timed_out, "an endless loop did not time out")
    return (
        f"the host stretched a command to {took}, and its time-out of {allowed} spared it; a loop timed out"
    )


def named_by_probes(trial: Trial) -> str:
    wait_until(lambda: trial.client.status().probes.state != "starting", "the probes are still starting")
    probes = trial.client.status().probes
    if probes.state == "off":
        raise Skipped("trace.probes is false")
    expect(probes.state == "on", f"the probes are not running: {probes.reason}")
    with trial.create() as box:
        work, _ = _calibrate(box)
        with _hog_beside(box):
            box.exec(work, timeout=PATIENCE)
    why = trial.client.why(sandbox=box.id)
    named = why.causes and why.causes[0].cause == "run_queue" and _HOG in why.causes[0].culprit
    expect(named, f"`why` did not blame {_HOG}, which held the CPU. It said: {why.summary}")
    return f"`why` put {why.causes[0].share:.0%} of an injected delay on the run queue, and named {_HOG}"


def _calibrate(box: Sandbox) -> tuple[str, float]:
    """A command of about `_ALONE` seconds, and how long it took."""

    def run(rounds: int) -> ExecResult:
        result = box.exec(_WORK.format(rounds), timeout=PATIENCE)
        expect(result.ok, f"a loop of the shell gave {result.exit_code}")
        return result

    run(rounds := 1000)
    for _ in range(3):
        rounds = max(1, round(rounds * _ALONE / run(rounds).duration))
    return _WORK.format(rounds), run(rounds).duration


@contextmanager
def _hog_beside(box: Sandbox) -> Iterator[None]:
    """Holds the sandbox's vCPUs to one CPU, for good, and keeps that CPU busy."""
    threads = vcpu_threads(box.info.pid)
    expect(threads, "the sandbox has no vCPU threads")
    cpu = {min(os.sched_getaffinity(threads[0]))}
    with ExitStack() as stack:
        _HOG_CGROUP.mkdir(exist_ok=True)
        stack.callback(_HOG_CGROUP.rmdir)
        # The limit ends it even if this process is killed.
        hog = subprocess.Popen(["sh", "-c", f"ulimit -t {PATIENCE:.0f}; exec {_HOG} /dev/zero"])
        stack.enter_context(hog)
        stack.callback(hog.kill)
        cgroup = Cgroup(_HOG_CGROUP)
        cgroup.write("cpu.weight", str(_HOG_WEIGHT))
        cgroup.write("cgroup.procs", str(hog.pid))
        for thread in (hog.pid, *threads):
            os.sched_setaffinity(thread, cpu)
        yield
