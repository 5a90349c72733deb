"""With several workers: the CPU of the busiest process for each of the host's cycles, beside the release's.

That process is the first to fill its CPU on a large host. Both versions run at once, as in `path`.
"""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import psutil
import uvloop

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.recycle.fake_host import FakeHost, cpu_seconds_of, is_spawner, require_root_and_kvm
from benchmarks.recycle.path import KINDS, call_over
from benchmarks.recycle.ways import spread
from tests.release.release import TODAY, release
from tests.support.waiting import wait_for_full_pool
from tests.support.workers import worker_processes

NATIVE = True

#: Each way's cycle, and the connections that a caller takes in turn. A worker relays what is not its own.
_WAYS = {
    "one-shot run": ("one-shot run", 1),
    "create, exec, destroy": ("create, exec, destroy", 1),
    "the same, each call at another worker": ("create, exec, destroy", 3),
}
_ROLES = ("main", "worker", "launcher", "restorer")


async def _load(host: FakeHost, way: str, callers: int, cycles: int) -> dict[psutil.Process, float]:
    """Gives each process's CPU time from when the callers had connected.

    Each caller makes as many cycles, or the workers that a short CPU happens to favour would make most.
    """
    (kind, each), path = _WAYS[way], host.url.removeprefix("unix://")
    connections = [await asyncio.open_unix_connection(path) for _ in range(callers * each)]
    for reader, writer in connections:  # the daemon closes one that stays unused
        writer.write(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
        await reader.readuntil(b"ok\n")

    async def caller(index: int) -> None:
        own = itertools.cycle(connections[index * each : (index + 1) * each])
        for _ in range(index, cycles, callers):
            await KINDS[kind][0](lambda line, **fields: call_over(*next(own), line, **fields))

    before = {process: cpu_seconds_of(process) for process in _processes(host)}
    await asyncio.gather(*map(caller, range(callers)))
    for _, writer in connections:
        writer.close()
    return before


def _processes(host: FakeHost) -> dict[psutil.Process, str]:
    """With their roles. A launcher's spawner has one of its own."""
    main, holder = map(psutil.Process, host.pids())
    found = dict.fromkeys(main.children(recursive=True), "restorer")
    found |= dict.fromkeys(worker_processes(host), "worker") | {main: "main", holder: "launcher"}
    for child in holder.children(recursive=True):
        if is_spawner(child):
            found |= {child: "launcher", child.parent(): "launcher"}
    return found


def _measure(host: FakeHost, way: str, callers: int, cycles: int) -> Row:
    """Seconds for each cycle, in the busiest process of each role and in all of them."""
    before = uvloop.run(_load(host, way, callers, cycles))
    with host.client() as client:
        wait_for_full_pool(client)
    row = dict.fromkeys((*_ROLES, "all"), 0.0)
    for process, role in _processes(host).items():
        spent = (cpu_seconds_of(process) - before.get(process, 0.0)) / cycles
        row[role], row["all"] = max(row[role], spent), row["all"] + spent
    return row | {"busiest": max(row[role] for role in _ROLES)}


def run(bench: Bench) -> Report:
    require_root_and_kvm()
    workers, callers = bench.option("workers", 8), bench.option("callers", 256)
    cycles, rounds = bench.option("cycles", 2048), range(bench.option("rounds", 5))
    hosts = [FakeHost(TODAY), FakeHost(release())]
    (hosts[0].folder / "conf.d/60-workers.toml").write_text(f"workers = {workers}")
    for host in hosts:
        bench.enter_context(host)
    threads = bench.enter_context(ThreadPoolExecutor(len(hosts)))
    lines, targets, samples = [], [], []
    for way in _WAYS:
        take = partial(_measure, way=way, callers=callers, cycles=cycles)
        if not samples:
            list(threads.map(take, hosts))  # makes the slots
        pairs = [list(threads.map(take, hosts)) for _ in rounds]
        ours = (f"{1e3 * median(today[part] for today, _ in pairs):.2f}" for part in (*_ROLES, "all"))
        theirs = (f"{1e3 * median(then[part] for _, then in pairs):.2f}" for part in ("busiest", "all"))
        lines.append([way, *ours, *theirs])
        ratios = [today["busiest"] / then["busiest"] for today, then in pairs]
        goal = f"{way}: the busiest process has 1/{workers} of the release's CPU"
        targets.append(Target(goal, spread(ratios, 3), median(ratios) <= 1 / workers))
        samples.append({"way": way, "pairs": pairs})
    columns = ["MS FOR A CYCLE", *map(str.upper, _ROLES), "ALL", "RELEASE: BUSIEST", "ALL"]
    return Report([Table(columns, lines)], targets, samples)
