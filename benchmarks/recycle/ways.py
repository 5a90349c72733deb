"""Run the same turns through sandboxd or through a baseline, a fresh sandbox for each."""

import base64
import json
import shlex
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.frame import Bench, Row, wait_until
from benchmarks.recycle.script import busy_in
from sandboxd import ExecResult, Recipe
from sandboxd.engine.launches import argv_of, environment
from sandboxd.guestlink import Launch, wire
from sandboxd.host.jail import layer_drive
from sandboxd.model.recording import Turn
from sandboxd.sweep.analysis.statistics import rank
from sandboxd.sweep.tasks import exec_options, verdict

OURS, BARE, JAILED, SHARED = "sandboxd", "bare", "jailed", "jailed, shared binary"
CONTAINERS = ("crun", "runsc")
ECHO = Turn(command="echo ok")

STORE = "/var/lib/sandboxd"
_FOLDER = f"{STORE}/baseline"


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def p99(values: Sequence[float]) -> float:
    return sorted(values)[rank(len(values), 99) - 1]


def busy_seconds(bench: Bench) -> float:
    """Of the whole host, so that no process of ours is left out."""
    return busy_in(bench.shell.run('read line </proc/stat; echo "$line"'))


def wait_until_quiet(bench: Bench) -> None:
    """The pool is full, and every other VMM is reaped."""
    bench.wait_for_pool()
    status = bench.client.status()
    living = status.leased + sum(node.pooled for node in status.nodes)
    jails = f"set -- {STORE}/jails/firecracker/*; [ -e $1 ] && echo $# || echo 0"
    wait_until(lambda: int(bench.shell.run(jails)) <= living, "the reaping")


def _task(recipe: Recipe, turn: Turn) -> Row:
    options = exec_options(turn)
    stdin = options.get("stdin") or b""
    stdin = stdin.encode() if isinstance(stdin, str) else stdin
    argv, env = argv_of(turn.command), environment(recipe, options.get("env") or {})
    start = wire.encode_start("task", Launch(argv, env, recipe.workdir, "", stdin), then_wait=True)
    frames = wire.frame(wire.Kind.HELLO, 0, wire.encode_hello(1)) + wire.frame(wire.Kind.START, 1, start)
    return {
        "frames": base64.b64encode(frames).decode(),
        "argv": argv,
        "env": [f"{name}={value}" for name, value in env.items()],
        "stdin": base64.b64encode(stdin).decode(),
        "code": turn.expect_exit,
    }


class Snapshot(NamedTuple):
    """A template in a daemon's store. Its guest knows the file `layer` by the name `drive`."""

    store: str
    folder: str
    drive: str
    layer: str
    recipe: Recipe


class Script:
    """`script.py`, on the host under test."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._nodes = [
            {"id": node.id, "cpus": sorted(node.cpus)} for node in bench.client.topology().usable()
        ]
        self._jailer = bench.shell.run("command -v jailer")
        bench.shell.run(f"mkdir -p {_FOLDER}/root")
        bench.callback(bench.shell.run, f"rm -rf --one-file-system {_FOLDER}")
        bench.shell.write(f"{_FOLDER}/script.py", Path(__file__).with_name("script.py").read_text())

    def run(self, way: str, snapshot: Snapshot, turns: Sequence[Turn], workers: int) -> list[Row]:
        """A row for each turn, in the order in which they ended."""
        plan = {
            "way": way,
            "folder": _FOLDER,
            "image": snapshot.folder,
            "drive": snapshot.drive,
            "layer": snapshot.layer,
            "firecracker": f"{snapshot.store}/bin/firecracker",
            "stand_in": f"{snapshot.store}/bin/stand-in/firecracker",
            "jailer": self._jailer,
            "nodes": [self._nodes[worker % len(self._nodes)] for worker in range(workers)],
            "tasks": [_task(snapshot.recipe, turn) for turn in turns],
        }
        self._bench.shell.write(f"{_FOLDER}/plan.json", json.dumps(plan))
        line = f"python3 {_FOLDER}/script.py {_FOLDER}/plan.json"
        if way in CONTAINERS:
            mount = f"mount -o loop,ro {snapshot.layer} {_FOLDER}/root"
            line = f"unshare --mount sh -c {shlex.quote(f'{mount} && {line}')}"
        rows = [json.loads(row) for row in self._bench.shell.run(line).splitlines() if row.startswith("{")]
        self._bench.lost += sum(row.get("lost", 0) for row in rows)
        return sorted(rows, key=lambda row: row["at"])


class Ways:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        template = bench.client.wait_for_template("python")
        folder = f"{STORE}/images/{template.key}"
        self._snapshot = Snapshot(STORE, folder, layer_drive(0), bench.python_layer(), template.recipe)
        self._script = Script(bench)
        bench.wait_for_pool()
        bench.wait_for_probes()
        found = bench.shell.run(f"for name in {' '.join(CONTAINERS)}; do command -v $name || true; done")
        self.containers = [Path(path).name for path in found.split()]

    def ours(self, turn: Turn) -> ExecResult:
        result = self._bench.retrying(lambda: self._bench.client.run(turn.command, **exec_options(turn)))
        assert verdict(turn, result) == "pass", result
        return result

    @contextmanager
    def daemon_at_rest(self) -> Iterator[None]:
        """The baselines pay for neither the pool's idle guests nor the probes."""
        with self._bench.overriding({"pool.size": 0, "trace.probes": False}):
            wait_until_quiet(self._bench)
            yield

    def script(self, way: str, turns: Sequence[Turn], workers: int) -> list[Row]:
        return self._script.run(way, self._snapshot, turns, workers)

    def sustained(self, way: str, turns: Sequence[Turn], workers: int) -> Row:
        """The rate and the CPU time over `turns`, with full load before and after them."""
        pool = self._bench.client.template("python").pool_target if way == OURS else 0
        lead = workers + 2 * pool
        padded = [*[turns[0]] * lead, *turns, *[turns[0]] * (workers - 1)]
        marks = (lead - 1, lead - 1 + len(turns))
        if way == OURS:
            first, last = self._through_daemon(padded, workers, marks)
        else:
            rows = self.script(way, padded, workers)
            first, last = (rows[mark] for mark in marks)
        return {
            "rate": len(turns) / (last["at"] - first["at"]),
            "cpu": (last["busy"] - first["busy"]) / len(turns),
        }

    def _through_daemon(self, turns: Sequence[Turn], workers: int, marks: Sequence[int]) -> list[Row]:
        ended, rows = count(), []

        def cycle(turn: Turn) -> None:
            self.ours(turn)
            if next(ended) in marks:
                rows.append({"at": time.monotonic(), "busy": busy_seconds(self._bench)})

        with ThreadPoolExecutor(workers) as threads:
            list(threads.map(cycle, turns))
        return rows
