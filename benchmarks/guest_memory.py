"""What the guest kernel's huge pages and `init_on_alloc` cost in memory and in time, in a guest of 1 GiB."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.frame import Bench, Report, Row, Table
from sandboxd.model.units import GIB, MIB

_SETTINGS = [("always", 1), ("madvise", 1), ("madvise", 0)]
_DROP_IN = "/etc/sandboxd/conf.d/95-benchmark.toml"
_REPEATS = 3
_HOLD = """
import mmap, os, time
heap = mmap.mmap(-1, 66 << 20, flags=mmap.MAP_PRIVATE)
began = time.monotonic()
for at in range(0, 64 << 20, {}):
    heap[at] = 1
print(time.monotonic() - began)
"""


@contextmanager
def _booted_with(bench: Bench, arguments: str) -> Iterator[None]:
    """The daemon restarts, and builds its snapshots again."""
    shown = bench.shell.run("cd /etc/sandboxd; grep -hs ^extra_boot_args *.toml conf.d/*.toml || true")
    usual = shown.split('"')[-2] if shown else ""
    bench.shell.write(_DROP_IN, f'firecracker.extra_boot_args = "{usual} {arguments}"\n')
    try:
        bench.shell.run("systemctl restart sandboxd")
        yield
    finally:
        bench.shell.run(f"rm {_DROP_IN}")


def _touch(bench: Bench, stride: int) -> tuple[float, float]:
    """The host's memory in MiB, and the seconds."""
    with bench.client.create("python", memory=GIB) as box:
        seconds = float(box.exec(["python3", "-c", _HOLD.format(stride)]).stdout)
        return bench.client.memory(box.id).private / MIB, seconds


def _measure(bench: Bench, huge_pages: str, zeroing: int) -> Row:
    row: Row = {"huge pages": huge_pages, "init_on_alloc": zeroing}
    with _booted_with(bench, f"transparent_hugepage={huge_pages} init_on_alloc={zeroing}"):
        for name, stride in (("sparse", 2 * MIB), ("dense", 4096)):
            sizes, seconds = zip(*(_touch(bench, stride) for _ in range(_REPEATS)), strict=True)
            row |= {f"{name} MiB": statistics.median(sizes), f"{name} s": statistics.median(seconds)}
    return row


def run(bench: Bench) -> Report:
    bench.callback(bench.shell.run, "systemctl restart sandboxd")
    rows = bench.steps(_SETTINGS, lambda setting: _measure(bench, *setting))
    names = ["huge pages", "init_on_alloc", "sparse MiB", "sparse s", "dense MiB", "dense s"]
    table = [[round(it, 2) if isinstance(it := row[name], float) else it for name in names] for row in rows]
    return Report([Table([name.upper() for name in names], table)], [], rows)
