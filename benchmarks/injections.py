"""Ways to make a rollout slow, one cause each. They change nothing outside the test host."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from benchmarks.frame import Bench, wait_until

HOG = "sha256sum"
_SLICE = "/sys/fs/cgroup/sandboxd.slice"
_HOLDER = f"{_SLICE}/sandboxd-holder.service"
_HOG_CGROUP = "/sys/fs/cgroup/benchmark-hog"
_STORE = "/var/lib/sandboxd"

#: Every rollout computes, and reads from its root disk past the guest's cache.
WORK = """
import mmap, os, sys, time
def compute(n):
    sum(i * i for i in range(n))
compute(20_000)
os.preadv(os.open(sys.executable, os.O_RDONLY | os.O_DIRECT), [mmap.mmap(-1, 1 << 20)], 0)
"""
#: Reads the serial port's scratch register in a loop. Each read is an exit to the VMM.
STORM = r"""
import _ctypes
libc = _ctypes.dlopen(None)
_ctypes.call_function(_ctypes.dlsym(libc, "ioperm"), (0x3FF, 1, 1))
code = mmap.mmap(-1, 4096, prot=7)
code.write(b"\xba\xff\x03\0\0\xec\xff\xcf\x75\xfb\xc3")  # mov edx, 0x3ff; 1: in al, dx; dec edi; jnz 1b; ret
class Byte(_ctypes._SimpleCData):
    _type_ = "B"
_ctypes.call_function(_ctypes.addressof(Byte.from_buffer(code)), ({},))
"""


@contextmanager
def host_hog(bench: Bench) -> Iterator[None]:
    """One on each CPU, with three times the weight of all sandboxes."""
    pids = bench.shell.run(f"""
        mkdir -p {_HOG_CGROUP}; echo 300 >{_HOG_CGROUP}/cpu.weight
        for cpu in $(seq 0 $(($(nproc) - 1))); do
            taskset -c $cpu sh -c 'ulimit -t 300; exec {HOG} /dev/zero' >/dev/null 2>&1 &
            echo $! | tee {_HOG_CGROUP}/cgroup.procs
        done""").split()
    try:
        yield
    finally:
        bench.shell.run(f"kill {' '.join(pids)}; until rmdir {_HOG_CGROUP}; do sleep 0.1; done")


@contextmanager
def busy_sandboxes(bench: Bench, per_cpu: int = 2) -> Iterator[None]:
    with ExitStack() as stack:
        count = per_cpu * bench.client.status().host.cpus
        neighbours = stack.enter_context(bench.client.create_group("python", count))
        bench.wait_for_pool()
        for neighbour in neighbours:
            neighbour.start("while :; do :; done")
        yield


def _files(pattern: str) -> str:
    """Those of the image that clones run from."""
    return f"$(find {_STORE} -path {_STORE}/jails -prune -o -name '{pattern}' -links +1 -print)"


@contextmanager
def evicted_snapshot(bench: Bench) -> Iterator[None]:
    """Pages that an earlier holder read in are charged to the slice, so it is reclaimed once as a whole."""
    bench.shell.run(f"echo 4G >{_SLICE}/memory.reclaim || true")
    try:
        bench.client.create("python").destroy()  # brings the daemon's own pages back
        bench.wait_for_pool()
        yield
    finally:
        bench.shell.run(f"""
            for file in {_files("memory.node*")}; do
                cache={_HOLDER}/${{file##*.}}/cache
                sh -c "echo 0 >$cache/cgroup.procs; exec dd if=$file of=/dev/null bs=4M"
            done""")


def evict_snapshot(bench: Bench) -> None:
    """Unlike dropping caches, reclaim takes pages that clones have mapped. It fails once none are left."""
    bench.shell.run(f"for node in {_HOLDER}/node*; do echo 4G >$node/memory.reclaim || true; done")


@contextmanager
def throttled_disk(bench: Bench, bytes_per_second: int = 1 << 20) -> Iterator[None]:
    limit = f"echo $(findmnt -nro MAJ:MIN -T {_STORE}) rbps={{}} >{_HOLDER}/io.max"
    bench.shell.run(limit.format(bytes_per_second))
    try:
        yield
    finally:
        bench.shell.run(limit.format("max"))


def uncache_root_disk(bench: Bench) -> None:
    """A limit on the disk binds only reads that reach it."""
    bench.shell.run(f"for file in {_files('root.ext4')}; do dd if=$file iflag=nocache count=0; done")


@contextmanager
def empty_pool(bench: Bench) -> Iterator[None]:
    with bench.overriding({"pool.size": 0}):
        wait_until(lambda: not bench.client.template("python").pooled, "the pool to empty")
        yield


@dataclass(frozen=True)
class Injection:
    """`cause` and `culprit` are the right answer. `during` spans a rollout, `before` comes just ahead of
    its command, and `code` is added to that."""

    cause: str
    culprit: str
    during: Callable[[Bench], AbstractContextManager[object]] = nullcontext
    before: Callable[[Bench], None] = lambda _: None
    code: str = ""


CLEAN = Injection("", "")
INJECTIONS = {
    "host hog": Injection("run_queue", f"host process {HOG}", host_hog),
    "busy sandboxes": Injection("run_queue", "other sandboxes", busy_sandboxes),
    "tight quota": Injection("throttled", "quota", lambda bench: bench.overriding({"limits.cpu_quota": 0.3})),
    "evicted snapshot": Injection("page_fault", "snapshot pages", evicted_snapshot, evict_snapshot),
    "exit storm": Injection("kvm_exit", "exits", code=STORM.format(5000)),
    "throttled disk": Injection("device_io", "host's disk", throttled_disk, uncache_root_disk),
    "guest sleeps": Injection("guest_idle", "sleeps", code="time.sleep(0.7)"),
    "guest computes": Injection("guest", "computes", code="compute(300_000)"),
    "empty pool": Injection("pool", "empty pool", empty_pool),
}


def rollout(bench: Bench, injection: Injection, labels: dict[str, str]) -> None:
    """A create and a command. The refill that a create sets off is waited for: it is a cause too."""
    with injection.during(bench), bench.client.create("python", labels=labels) as box:
        bench.wait_for_pool()
        injection.before(bench)
        result = box.exec(["python3", "-"], stdin=WORK + injection.code)
        assert result.ok, result.stderr.decode(errors="replace")
    bench.wait_for_pool()
