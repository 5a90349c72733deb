"""The CPU time of a cycle on the Firecracker backend, with many callers, beside the first release's.

All is real but the VMM and its guest: see `fake_host`. For the ratios both versions run at once, so that
whatever else the machine does slows both alike. Today's then runs alone, for its own figures.
"""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import msgspec
import uvloop

from benchmarks.frame import Bench, Report, Row, Table, Target, wait_until
from benchmarks.recycle.fake_host import FakeHost, require_root_and_kvm
from benchmarks.recycle.ways import spread
from tests.release.release import TODAY, release

NATIVE = True

Call = Callable[..., Awaitable[Row]]

_OURS = ("daemon", "restorers", "launcher")
_PARTS = (*_OURS, "ours", "children")
_GOAL = 0.7


async def call_over(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, line: str, **fields: object
) -> Row:
    body = msgspec.json.encode(fields) if fields else b""
    writer.write(f"{line} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"Content-Length: (\d+)", head)
    reply = await reader.readexactly(int(length[1])) if length else b"{}"
    assert head.startswith(b"HTTP/1.1 2"), reply
    return msgspec.json.decode(reply or b"{}")


async def _one_shot(call: Call) -> None:
    await call("POST /v1/run", command="echo ok", id=secrets.token_hex(12))


async def _leased(call: Call, network: object = "none") -> None:
    box = await call("POST /v1/sandboxes", idempotency_key=secrets.token_hex(12), network=network)
    await call(f"POST /v1/sandboxes/{box['id']}/exec", command="echo ok", id=secrets.token_hex(12))
    await call(f"DELETE /v1/sandboxes/{box['id']}")


#: Each kind of cycle, and how many times fewer of it make a round.
KINDS = {
    "one-shot run": (_one_shot, 1),
    "create, exec, destroy": (_leased, 1),
    "the same with network": (partial(_leased, network=["192.0.2.2:80"]), 5),
}


async def _load(host: FakeHost, cycle: Callable[[Call], Awaitable[None]], callers: int, cycles: int) -> None:
    turns = iter(range(cycles))

    async def caller() -> None:
        reader, writer = await asyncio.open_unix_connection(host.url.removeprefix("unix://"))
        for _ in turns:
            await cycle(partial(call_over, reader, writer))
        writer.close()

    await asyncio.gather(*(caller() for _ in range(callers)))


def measure(host: FakeHost, kind: str, callers: int, cycles: int) -> Row:
    """Seconds for each cycle, from a full pool to a full pool."""
    cycle, fewer = KINDS[kind]
    before, began, cycles = host.cpu_seconds(), time.monotonic(), cycles // fewer
    uvloop.run(_load(host, cycle, callers, cycles))
    wall = time.monotonic() - began
    with host.client() as client:
        wait_until(lambda: (own := client.template("python")).pooled >= own.pool_target, "the pool")
    spent = {name: seconds - before[name] for name, seconds in host.cpu_seconds().items()}
    spent |= {"ours": sum(spent[name] for name in _OURS), "wall": wall}
    return {name: seconds / cycles for name, seconds in spent.items()}


def run(bench: Bench) -> Report:
    require_root_and_kvm()
    callers, cycles = bench.option("callers", 64), bench.option("cycles", 640)
    rounds = range(bench.option("rounds", 5))
    hosts = [bench.enter_context(FakeHost(version)) for version in (TODAY, release())]
    threads = bench.enter_context(ThreadPoolExecutor(len(hosts)))
    lines, targets, samples = [], [], []
    for kind in KINDS:
        take = partial(measure, kind=kind, callers=callers, cycles=cycles)
        list(threads.map(take, hosts))  # makes the slots
        pairs = [list(threads.map(take, hosts)) for _ in rounds]
        alone = [take(hosts[0]) for _ in rounds]
        ratios = {part: [today[part] / then[part] for today, then in pairs] for part in _PARTS}
        spent = (f"{1e3 * median(row[part] for row in alone):.2f}" for part in _PARTS)
        lines.append([f"{kind}, ms", *spent, round(median(1 / row["wall"] for row in alone))])
        lines.append(["  over the release's", *(f"{median(ratios[part]):.2f}" for part in _PARTS), None])
        ours = ratios["ours"]
        targets.append(Target(f"{kind}: {_GOAL} of the release's CPU", spread(ours), median(ours) <= _GOAL))
        samples.append({"kind": kind, "pairs": pairs, "alone": alone})
    columns = ["CPU FOR A CYCLE", *map(str.upper, _OURS), "ALL THREE", "JAILER, VMM, NFT", "CYCLES A SECOND"]
    return Report([Table(columns, lines)], targets, samples)
