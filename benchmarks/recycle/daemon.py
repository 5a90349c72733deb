"""The daemon's own cost at native speed, on bubblewrap, in units of an empty request to it."""

import socket
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import msgspec
import psutil

from benchmarks.frame import Bench, Report, Row, Table, Target, wait_until
from benchmarks.recycle.ways import spread
from tests.support.local import AGENT, LocalDaemon

NATIVE = True

_ROUNDS = 5
_SAMPLES = 40
_CYCLES = 200
_FEW, _MANY = 10, 1000
_POOL = 4
_SETTINGS = f"density = 2000\npool.size = {_POOL}\n[host]\ncpu_overcommit = 1000\nmemory_overcommit = 100\n"
_EMPTY = ("GET", "/healthz")
_ECHO = b'{"command": "echo ok", "id": "%d"}'


def with_spawner(launcher: int) -> list[int]:
    return [
        launcher,
        *(each.pid for each in psutil.Process(launcher).children() if each.name() == AGENT.name),
    ]


def cpu_seconds(pids: Iterable[int]) -> float:
    paths = (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


class Caller:
    """As thin as a client can be: a real one's own time would flatter every ratio."""

    def __init__(self, daemon: LocalDaemon) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(daemon.url.removeprefix("unix://"))
        self._replies = self._socket.makefile("rb")
        server, launcher = daemon.pids()
        self._pids = [server], with_spawner(launcher)

    def close(self) -> None:
        self._replies.close()
        self._socket.close()

    def call(self, method: str, path: str, body: bytes = b"") -> tuple[float, bytes]:
        request = (
            f"{method} {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        )
        began = time.perf_counter()
        self._socket.sendall(request)
        status, size = self._replies.readline(), 0
        seconds = time.perf_counter() - began
        while (line := self._replies.readline()) != b"\r\n":
            size = int(line[15:]) if line.startswith(b"Content-Length") else size
        reply = self._replies.read(size)
        assert status.startswith(b"HTTP/1.1 2"), reply
        return seconds, reply

    def cpu_seconds(self) -> list[float]:
        """Of the daemon, and of the launcher with its spawner."""
        return list(map(cpu_seconds, self._pids))


def _latencies(caller: Caller, settle: Callable[[], None]) -> Row:
    empty, create, both = [], [], []
    for _ in range(_SAMPLES):
        settle()
        empty.append(caller.call(*_EMPTY)[0])
        seconds, reply = caller.call("POST", "/v1/sandboxes", b'{"idempotency_key": "%d"}' % time.time_ns())
        info = msgspec.json.decode(reply)
        assert info["pool_hit"]
        create.append(seconds)
        both.append(seconds + caller.call("POST", f"/v1/sandboxes/{info['id']}/exec", _ECHO % 0)[0])
        caller.call("DELETE", f"/v1/sandboxes/{info['id']}")
    return {"empty": median(empty), "create": median(create), "both": median(both)}


def _cpu(caller: Caller) -> Row:
    start = caller.cpu_seconds()
    for _ in range(10 * _CYCLES):
        caller.call(*_EMPTY)
    middle = caller.cpu_seconds()
    for _ in range(_CYCLES):
        caller.call("POST", "/v1/run", _ECHO % time.time_ns())
    daemon, launcher = ((b - a) / _CYCLES for a, b in zip(middle, caller.cpu_seconds(), strict=True))
    return {"empty_cpu": (middle[0] - start[0]) / (10 * _CYCLES), "daemon": daemon, "launcher": launcher}


def run(bench: Bench) -> Report:
    # Two daemons, so that few and many can be interleaved.
    sides = {}
    for live in (_FEW, _MANY):
        daemon = LocalDaemon(_SETTINGS)
        # In memory, as the service's /run/sandboxd is.
        (daemon.folder / "run").symlink_to(bench.enter_context(TemporaryDirectory(dir="/dev/shm")))
        client = bench.enter_context(bench.enter_context(daemon).client())
        client.create_group("python", live, ttl=3600, timeout=600)
        bench.callback((caller := Caller(daemon)).close)
        sides[live] = client, caller

    def take(live: int) -> Row:
        client, caller = sides[live]

        def settle() -> None:
            time.sleep(0.05)
            wait_until(lambda: (own := client.template("python")).pooled == own.pool_target, "the pool")

        return {**_latencies(caller, settle), **_cpu(caller)}

    rows = bench.steps([_FEW, _MANY] * _ROUNDS, take)
    few, many = rows[::2], rows[1::2]
    names = {
        "empty": "an empty request",
        "create": "a warm create",
        "both": "create and exec",
        "empty_cpu": "CPU for an empty request",
        "daemon": "CPU for a cycle: daemon",
        "launcher": "CPU for a cycle: launcher",
    }
    lines = [
        [name, *(spread([1e6 * row[key] for row in own], 0) for own in (few, many))]
        for key, name in names.items()
    ]
    ratios = {
        "a warm create within 3 times an empty request": (3, [row["create"] / row["empty"] for row in few]),
        "CPU for a cycle within 15 times an empty request's": (
            15,
            [(row["daemon"] + row["launcher"]) / row["empty_cpu"] for row in few],
        ),
        f"create and exec with {_MANY} live within 1.2 times that with {_FEW}": (
            1.2,
            [b["both"] / a["both"] for a, b in zip(few, many, strict=True)],
        ),
    }
    targets = [Target(goal, spread(own), median(own) <= limit) for goal, (limit, own) in ratios.items()]
    return Report([Table(["MICROSECONDS", f"{_FEW} LIVE", f"{_MANY} LIVE"], lines)], targets, rows)
