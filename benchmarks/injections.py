"""Ways to make a rollout slow, one cause each. They change nothing outside the host under test."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from benchmarks.frame import Bench, wait_until
from sandboxd import Sandbox

HOG = "sha256sum"
_SLICE = "/sys/fs/cgroup/sandboxd.slice"
_HOLDER = f"{_SLICE}/sandboxd-holder.service"
_HOG_CGROUP = "/sys/fs/cgroup/benchmark-hog"
_MEMORY_HOG = "/run/benchmark-hog"
_NEIGHBOUR = {"benchmark": "neighbour"}
_STORE = "/var/lib/sandboxd"
# The emulated disk is the real machine's page cache. So that it is as slow beside the emulated CPU as a
# cloud volume is beside a real one, every command reads at a thirtieth of 125 MB/s, controls included.
_USUAL_DISK_RATE = 4 << 20

#: Every rollout computes, and reads from its root disk past the guest's cache.
WORK = """
import mmap, os, sys, time
def compute(n):
    sum(i * i for i in range(n))
compute(20_000)
os.preadv(os.open(sys.executable, os.O_RDONLY | os.O_DIRECT), [mmap.mmap(-1, 1 << 20)], 0)
"""
#: push rbx; 1: xor eax, eax; cpuid; dec edi; jnz 1b; pop rbx; ret
STORM = """
import _ctypes, mmap
code = mmap.mmap(-1, 4096, prot=7)
code.write(bytes.fromhex("53 31c0 0fa2 ffcf 75f8 5b c3"))
class Byte(_ctypes._SimpleCData):
    _type_ = "B"
_ctypes.call_function(_ctypes.addressof(Byte.from_buffer(code)), ({},))
"""


@contextmanager
def host_hog(bench: Bench, weight: int = 3) -> Iterator[None]:
    """One on each CPU, with `weight` times the claim of all sandboxes together."""
    pids = bench.shell.run(f"""
        mkdir -p {_HOG_CGROUP}; echo $((100 * {weight} * $(nproc))) >{_HOG_CGROUP}/cpu.weight
        for cpu in $(seq 0 $(($(nproc) - 1))); do
            taskset -c $cpu sh -c 'ulimit -t 300; exec {HOG} /dev/zero' >/dev/null 2>&1 &
            echo $! | tee {_HOG_CGROUP}/cgroup.procs
        done""").split()
    try:
        yield
    finally:
        bench.shell.run(f"kill {' '.join(pids)}; until rmdir {_HOG_CGROUP}; do sleep 0.1; done")


@contextmanager
def neighbours(bench: Bench) -> Iterator[None]:
    with bench.client.create_group("python", 2 * bench.client.status().host.cpus, labels=_NEIGHBOUR):
        bench.wait_for_pool()
        yield


def set_neighbours_spinning(bench: Bench, _: Sandbox) -> None:
    for neighbour in bench.client.list(_NEIGHBOUR):
        neighbour.start("while :; do :; done")


def _files(bench: Bench, pattern: str) -> str:
    return f"{_STORE}/images/{bench.client.template('python').key}/{pattern}"


@contextmanager
def evictable_snapshot(bench: Bench) -> Iterator[None]:
    """Pages can be reclaimed only through the cgroup that read them in, so they are put under a known one."""
    charged = bench.shell.run(f"cat {_HOLDER}/node*/cache/memory.current").split()
    if min(map(int, charged)) < 0.9 * bench.client.template("python").recipe.memory:
        _read_snapshot_in_again(bench)
    try:
        yield
    finally:
        _read_snapshot_in_again(bench)


def _read_snapshot_in_again(bench: Bench) -> None:
    files = _files(bench, "memory.node*")
    with empty_pool(bench):
        bench.shell.run(f"""
            while grep -q . {_HOLDER}/node*/slot*/cgroup.procs; do sleep 0.1; done
            for file in {files}; do
                dd if=$file iflag=nocache count=0
                cache={_HOLDER}/${{file##*.}}/cache
                sh -c "echo 0 >$cache/cgroup.procs; exec dd if=$file of=/dev/null bs=4M" &
            done
            wait""")
    bench.wait_for_pool()


def evict_snapshot(bench: Bench, box: Sandbox) -> None:
    """Unlike dropping caches, reclaim takes pages that clones have mapped. It fails once none are left."""
    cache = f"{_HOLDER}/node{box.info.node}/cache"
    bench.shell.run(f"cat {cache}/memory.current >{cache}/memory.reclaim || true")


@contextmanager
def throttled_disk(bench: Bench, bytes_per_second: int) -> Iterator[None]:
    limit = f"echo $(findmnt -nro MAJ:MIN -T {_STORE}) rbps={{}} >{_HOLDER}/io.max"
    bench.shell.run(limit.format(bytes_per_second))
    try:
        yield
    finally:
        bench.shell.run(limit.format("max"))


def uncache_root_disk(bench: Bench, _: Sandbox) -> None:
    """A limit on the disk binds only reads that reach it."""
    bench.shell.run(f"dd if={bench.python_layer()} iflag=nocache count=0")


def limit_root_disk(bench: Bench, box: Sandbox) -> None:
    """Firecracker's own limiter, as `limits.disk_bandwidth` sets it. That key would rebuild the template."""
    limit = {"drive_id": "layer0", "rate_limiter": {"bandwidth": {"size": 64 << 10, "refill_time": 250}}}
    api = f"--unix-socket {_STORE}/jails/firecracker/{box.id}/root/api.sock"
    bench.shell.run(f"curl -sf {api} -X PATCH -d '{json.dumps(limit)}' localhost/drives/layer0")


@contextmanager
def empty_pool(bench: Bench) -> Iterator[None]:
    with bench.overriding({"pool.size": 0}):
        wait_until(lambda: not bench.client.template("python").pooled, "the pool to empty")
        yield


def park(bench: Bench, box: Sandbox) -> None:
    """It holds a file in memory, which its next command reads."""
    assert box.exec("head -c 32M /dev/zero >/dev/shm/held").ok
    wait_until(lambda: (use := bench.client.memory(box.id)).parked > 8 * use.private, "it to be parked")


@contextmanager
def short_of_memory(bench: Bench) -> Iterator[None]:
    """For a few seconds, files in memory leave only a tenth of each NUMA node's free."""
    tenth = "/MemTotal/ {n -= $4 / 10} /MemFree|ctive.file|SReclaimable/ {n += $4} END {print int(n)}"
    with evictable_snapshot(bench):
        try:
            bench.shell.run(f"""
                for node in /sys/devices/system/node/node[0-9]*; do
                    hog={_MEMORY_HOG}/${{node##*node}}; mkdir -p $hog
                    mount -t tmpfs -o size=100%,mpol=bind:${{node##*node}} hog $hog
                    fallocate -l $(awk '{tenth}' $node/meminfo)K $hog/held &
                done
                wait; sleep 1
                (sleep 4; rm -f {_MEMORY_HOG}/*/held) >/dev/null 2>&1 &""")
            yield
        finally:
            bench.shell.run(f"umount --lazy {_MEMORY_HOG}/*; rm -r {_MEMORY_HOG}")


@dataclass(frozen=True)
class Injection:
    """`cause` and `culprit` are the right answer. `during` spans a rollout, `before` comes just ahead of
    its command, `around` spans that, and `code` is added to it."""

    cause: str
    culprit: str
    during: Callable[[Bench], AbstractContextManager[object]] = nullcontext
    before: Callable[[Bench, Sandbox], None] = lambda *_: None
    around: Callable[[Bench], AbstractContextManager[object]] = nullcontext
    code: str = ""
    disk_rate: int = _USUAL_DISK_RATE


CLEAN = Injection("", "")
INJECTIONS = {
    "host hog": Injection("run_queue", f"host process {HOG}", around=host_hog),
    "busy sandboxes": Injection("run_queue", "other sandboxes", neighbours, set_neighbours_spinning),
    "tight quota": Injection("throttled", "quota", lambda bench: bench.overriding({"limits.cpu_quota": 0.3})),
    "evicted snapshot": Injection("page_fault", "snapshot pages", evictable_snapshot, evict_snapshot),
    "exit storm": Injection("kvm_exit", "cpuid exits", code=STORM.format(15_000)),
    "throttled disk": Injection("device_io", "host's disk", before=uncache_root_disk, disk_rate=512 << 10),
    "rate limit": Injection("device_io", "rate limit", before=limit_root_disk),
    "guest sleeps": Injection("guest_idle", "sleeps", code="time.sleep(1)"),
    "guest computes": Injection("guest", "computes", code="compute(300_000)"),
    "empty pool": Injection("pool", "empty pool", empty_pool),
    "wake": Injection(
        "wake",
        "parked",
        lambda bench: bench.overriding({"leases.park_after": 1}),
        park,
        code="held = open('/dev/shm/held', 'rb', 0)\nwhile held.read(1 << 20): pass",
    ),
    "memory pressure": Injection("memory_pressure", "free memory", short_of_memory),
}


def rollout(bench: Bench, injection: Injection, labels: dict[str, str]) -> None:
    """A create and a command. The refill that a create sets off is waited for: it is a cause too."""
    with injection.during(bench), bench.client.create("python", labels=labels) as box:
        bench.wait_for_pool()
        injection.before(bench, box)
        with throttled_disk(bench, injection.disk_rate), injection.around(bench):
            result = box.exec(["python3", "-"], stdin=WORK + injection.code)
        assert result.ok, result.stderr.decode(errors="replace")
    bench.wait_for_pool()
