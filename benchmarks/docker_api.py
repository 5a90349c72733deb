"""Start, exec and remove through Docker's API, beside the test host's Docker engine. There is no target."""

import json
import os
from pathlib import Path
from statistics import median

from benchmarks.frame import Bench, Report, Row, Table, wait_until
from sandboxd import HostError
from tests.oracle import engine
from tests.support.docker import Docker
from tests.support.images import Image, docker_archive, shell_layer

_IMAGE = "app:bench"
_SCRIPT = "/run/docker-callers.py"
_SOCKETS = {"sandboxd": "/run/sandboxd/docker.sock", "dockerd": engine.SOCKET}
#: Rounds, by the number of callers.
_ROUNDS = {1: 5, 32: 1}
_PHASES = ("start", "exec", "remove")


def run(bench: Bench) -> Report:
    if "/docker/" not in (ours := os.environ.get("DOCKER_HOST", "")):
        raise HostError(
            "this benchmark starts a Docker engine, so it needs the test host", "run `make bench`"
        )
    bench.enter_context(engine.running_engine())
    bench.enter_context(bench.overriding({"density": 2 * max(_ROUNDS)}))
    for address in (ours, bench.enter_context(engine.address())):
        clients = bench.enter_context(Docker(address))
        clients("load", stdin=docker_archive(bench=Image([shell_layer()])))
        bench.callback(clients.run, "rmi", "--force", _IMAGE)
    bench.shell.write(_SCRIPT, Path(__file__).with_name("docker_callers.py").read_text())

    def take(step: tuple[str, int]) -> Row:
        daemon, callers = step
        wait_until(lambda: _is_quiet(bench), "the host to come to rest")
        phases = json.loads(bench.shell.run(f"python3 {_SCRIPT} {_SOCKETS[daemon]} {_IMAGE} {callers}"))
        return {"daemon": daemon, "callers": callers, **phases}

    for daemon in _SOCKETS:  # an image's first use is another benchmark's
        take((daemon, 1))
    plan = [
        (daemon, callers) for callers, rounds in _ROUNDS.items() for _ in range(rounds) for daemon in _SOCKETS
    ]
    rows = bench.steps(plan, take)
    table = [
        [f"{phase}, {callers} at once", *(_cell(rows, daemon, callers, phase) for daemon in _SOCKETS)]
        for callers in _ROUNDS
        for phase in _PHASES
    ]
    return Report([Table(["ms a call", *_SOCKETS], table)], samples=rows)


def _is_quiet(bench: Bench) -> bool:
    """sandboxd reaps and refills after it has answered, which must not fall into dockerd's turn."""
    idle = "awk '/^cpu / { print $5, $2 + $3 + $4 + $5 + $6 + $7 + $8 }' /proc/stat"
    idle_before, before, idle_after, after = map(int, bench.shell.run(f"{idle}; sleep 1; {idle}").split())
    return idle_after - idle_before > 0.7 * (after - before)


def _cell(rows: list[Row], daemon: str, callers: int, phase: str) -> str:
    own = [row for row in rows if (row["daemon"], row["callers"]) == (daemon, callers)]
    calls = [1000 * seconds for row in own for seconds in row[phase]["calls"]]
    return f"{median(calls):,.0f} ({min(calls):,.0f} to {max(calls):,.0f})"
