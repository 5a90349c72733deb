"""Cycles among faults, on every backend: no wrong result, no hang and no leak."""

import os

import pytest
import uvloop

from tests.support.cycles import FAULTS, Soak, deal
from tests.support.memory.daemon import MemoryDaemon
from tests.support.soak import SCALE, assert_level, census

SEED = int(os.environ.get("SOAK_SEED", "1"))
#: The callers, and the cycles of `make test` and of `make soak`. SOAK_CYCLES sets another number.
SIZES = {"memory": (64, 200, 100_000), "bubblewrap": (32, 200, 100_000), "firecracker": (4, 14, 300)}


@pytest.fixture(params=["memory", "bubblewrap", pytest.param("firecracker", marks=pytest.mark.host)])
def backend(request):
    return request.param


@pytest.fixture
def daemon(request, backend):
    if backend == "memory":
        with MemoryDaemon() as daemon:
            yield daemon
    elif backend == "bubblewrap":
        yield request.getfixturevalue("start_daemon")("density = 256")
    else:
        yield (testhost := request.getfixturevalue("testhost"))
        testhost.audit()


def test_cycles_among_faults(daemon, backend):
    callers, few, many = SIZES[backend]
    cycles = int(os.environ.get("SOAK_CYCLES") or (few if SCALE == 1 else many))
    snapshots = backend != "bubblewrap"
    # The first part fills the daemon's caches and makes its slots.
    first = deal(cycles // 5, SEED, snapshots=snapshots, patient=False) if cycles >= 50 else ["rollout"] * 2
    rest = deal(cycles - len(first), SEED, snapshots=snapshots, patient=cycles > few)
    soak = Soak(daemon, callers, snapshots=snapshots, emulated=backend == "firecracker")

    def counters():
        with daemon.client() as client:
            return client.status().counters

    async def run():
        print(f"\n{cycles} cycles on {backend}, with {callers} callers and seed {SEED}")
        await soak.run(first, f"{SEED}a")
        assert not soak.errors
        before = census(daemon)
        await soak.run(rest, f"{SEED}b")
        return before

    expired = counters()["expired"]
    try:
        before = uvloop.run(run())
    finally:
        print(f"{backend}, in all, after {soak}", *soak.reruns, sep="\n")
    assert not soak.errors
    assert soak.cycles.total() >= cycles
    assert len(soak.reruns) <= 2 + cycles // 100
    # A cycle may end before its cancellation comes.
    assert all(soak.faults[kind] >= soak.cycles[kind] // 4 for kind in FAULTS)
    # The peaks follow the callers: each may have three sandboxes, or megabytes on their way.
    assert_level(before, census(daemon), more_slots=3 * callers + 4, more_memory_kib=8192 + 512 * callers)
    assert counters()["expired"] == expired
