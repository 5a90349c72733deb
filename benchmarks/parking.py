"""How many mostly idle sandboxes of 1 GiB a fixed memory budget holds, and what parking and waking cost.

Each holds a heap of 100 MiB and has read 100 MiB of its image. In each turn it changes a tenth of its
heap, and is then idle for 19 times as long. Sandboxes are added until one is lost or must wait a minute, or
`most` are held.
"""

import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import click

from benchmarks.frame import Bench, Report, Row, Table, Target, wait_until
from benchmarks.injections import empty_pool
from sandboxd import HostOverloaded, Sandbox, SandboxLost
from sandboxd.model.units import GIB, MIB
from tests.support.heap import Heap

_HEAP_MIB = 100
# From its image's drive in one piece: file by file, an emulator takes over a minute to fill the same cache.
_READ = "dd if=/dev/vdb of=/dev/null bs=4M count=25 2>/dev/null && grep Buffers /proc/meminfo"
_IDLE = 19
_WAKES = 5


def _agent(bench: Bench, stack: ExitStack, seed: int) -> Heap:
    box = stack.enter_context(bench.client.create("python", memory=GIB, timeout=60))
    assert int(box.exec(_READ).stdout.split()[1]) >= 100 * 1024, "the guest caches what it has read"
    return Heap(box, _HEAP_MIB, seed)


@contextmanager
def _budget(bench: Bench, size: int) -> Iterator[None]:
    change = "systemctl set-property --runtime sandboxd-holder MemoryMax="
    bench.shell.run(f"{change}{size}")
    try:
        yield
    finally:
        bench.shell.run(f"{change}90%")


def _held(bench: Bench, most: int) -> int:
    """Every answer is checked, and at the end every byte. A wrong one raises."""
    heaps: list[Heap] = []
    done = threading.Event()

    def take_turns(heap: Heap) -> None:
        while not done.wait(_IDLE * heap.check(_HEAP_MIB * MIB // 10, change=True).duration):
            pass
        heap.check()

    with ExitStack() as stack, ThreadPoolExecutor(most) as threads:
        agents = []
        try:
            while len(heaps) < most and not any(agent.done() for agent in agents):
                heaps.append(_agent(bench, stack, len(heaps)))
                agents.append(threads.submit(take_turns, heaps[-1]))
                click.echo(f"{len(heaps)} held", err=True)
        except (HostOverloaded, SandboxLost) as full:
            click.echo(full, err=True)
        finally:
            done.set()
        for error in (errors := [agent.exception() for agent in agents]):
            if error and not isinstance(error, HostOverloaded | SandboxLost):
                raise error
    return errors.count(None)


def _charged(bench: Bench, box: Sandbox) -> int:
    """With its page cache and the kernel's tables for it."""
    return int(bench.shell.run(f"cat {box.info.cgroup}/memory.current"))


def _park_and_wake(bench: Bench) -> Row:
    def parked() -> bool:
        return bench.client.status().counters["parks"] > parks

    row: Row = {"wake": [], "restore": []}
    with ExitStack() as stack:
        heap = _agent(bench, stack, 0)
        row["held"] = _charged(bench, heap.box)
        row["private"] = bench.client.memory(heap.box.id).private
        for number in range(1, _WAKES + 1):
            parks = bench.client.status().counters["parks"]
            with bench.overriding({"leases.park_after": 1}):
                wait_until(parked, "the sandbox to be parked")
            row.setdefault("parked", _charged(bench, heap.box))
            began = time.monotonic()
            assert heap.box.exec(["true"]).ok
            row["wake"].append(time.monotonic() - began)
            if number < _WAKES:  # so that it has enough to be parked again
                heap.check(20 * MIB)
        row["whole heap"] = [heap.check().duration for _ in range(2)]
    with empty_pool(bench):
        for _ in range(_WAKES):
            began = time.monotonic()
            with bench.client.create("python") as box:
                assert box.exec(["true"]).ok and not box.info.pool_hit
                row["restore"].append(time.monotonic() - began)
    return row


def run(bench: Bench) -> Report:
    budget, most = bench.option("budget_mib", 768) * MIB, bench.option("most", 30)
    bench.enter_context(bench.overriding({"pool.size": 1, "density": 2 * most}))
    bench.client.create("python", memory=GIB).destroy()  # the first of its size is booted
    row = _park_and_wake(bench)
    click.echo(f"one sandbox: {row}", err=True)
    with _budget(bench, budget):
        row["with parking"] = _held(bench, most)
    # Without parking each keeps all that it has touched, as in the first release.
    without = budget // row["private"]
    wake, restore = statistics.median(row["wake"]), statistics.median(row["restore"])
    table = [
        [
            "held in the budget",
            f"{row['with parking']}{' (all that were tried)' * (row['with parking'] == most)}",
        ],
        ["the most that it could hold without parking", without],
        [
            "host memory: awake; parked, MiB",
            f"{row['held'] / MIB:.1f}; {row['parked'] / MIB:.1f}",
        ],
        ["to the first result of `true`: waking; restoring, s", f"{wake:.2f}; {restore:.2f}"],
        ["reading the whole heap: parked; awake, s", "{:.2f}; {:.2f}".format(*row["whole heap"])],
    ]
    times, share = row["with parking"] / without, row["parked"] / row["held"]
    targets = [
        Target("5 times as many sandboxes", f"{times:.1f} times", times >= 5),
        Target("a parked sandbox keeps a tenth", f"{share:.1%}", share <= 0.1),
        Target("waking within 2 times a restore", f"{wake / restore:.2f} times", wake <= 2 * restore),
    ]
    return Report([Table(["", "MEASURED"], table)], targets, [row])
