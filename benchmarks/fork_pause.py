"""How long does a fork stop its parent, and how much disk does a checkpoint take?

Each step starts a guest, changes little in it, and forks it. A guest without dirty page tracking is saved as
the first release saved every one. The others then fork a child's child, and make a checkpoint after filling
a heap. A checkpoint's disk is what the store's file system loses in free space.
"""

from statistics import median

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.recycle.ways import STORE, spread
from sandboxd import HostError, Sandbox
from sandboxd.model.units import GIB, MIB, format_size

_SMALL, _LARGE = 256 * MIB, 2 * GIB
_CHANGE = 96 * MIB
_LITTLE = "head -c 1M /dev/urandom >/dev/shm/little; cksum </dev/shm/little"
_CHECKPOINT = "fork-pause-benchmark"


def _pause(parent: Sandbox) -> tuple[float, Sandbox]:
    expected = parent.exec(_LITTLE).stdout
    (child,) = parent.fork(1)
    if child.exec("cksum </dev/shm/little").stdout != expected:
        raise HostError(f"{child.id} lacks its parent's change")
    return child.info.stages["capture"], child


def _used(bench: Bench) -> int:
    """Once nothing is being deleted."""
    settled = f'while [ -n "$(ls {STORE}/work)" ]; do sleep 0.2; done; sync -f {STORE}; sleep 1'
    return int(bench.shell.run(f"{settled}; df -B1 --output=used {STORE} | tail -1"))


def _checkpoint_disk(bench: Bench, box: Sandbox) -> int:
    if not box.exec(f"head -c {_CHANGE} /dev/urandom >/dev/shm/heap", timeout=300).ok:
        raise HostError(f"{box.id} has no room for the heap")
    before = _used(bench)
    box.checkpoint(_CHECKPOINT)
    try:
        return _used(bench) - before
    finally:
        bench.client.remove_checkpoint(_CHECKPOINT)


def _step(bench: Bench, memory: int, tracked: bool, with_disk: bool) -> Row:
    row: Row = {"memory": memory, "tracked": tracked}
    # With no pool, each guest is restored under the setting.
    with (
        bench.overriding({"host.track_dirty_pages": tracked}),
        bench.client.create("python", memory=memory, timeout=600) as parent,
    ):
        row["first"], child = _pause(parent)
        with child:
            if tracked:
                row["of a child"], grandchild = _pause(child)
                grandchild.destroy()
        if tracked:
            row["again"], child = _pause(parent)
            child.destroy()
        if with_disk:
            row["disk"] = _checkpoint_disk(bench, parent)
    return row


def run(bench: Bench) -> Report:
    repeats, full = bench.option("repeats", 5), bench.option("full_repeats", 2)
    plan = [(size, True, turn == 0) for turn in range(repeats) for size in (_SMALL, _LARGE)]
    for turn in range(full):
        plan.insert((2 * turn + 1) * len(plan) // (2 * full), (_LARGE, False, False))
    with bench.overriding({"pool.size": 0, "host.memory_overcommit": 4}):
        rows = bench.steps(plan, lambda step: _step(bench, *step))

    def figures(key: str, memory: int, tracked: bool = True) -> list[float]:
        return [
            row[key] for row in rows if (row["memory"], row["tracked"]) == (memory, tracked) and key in row
        ]

    names = {"first": "a first fork, s", "again": "a second fork, s", "of a child": "a fork of a fork, s"}
    table = [
        [name, spread(figures(key, _SMALL)), spread(figures(key, _LARGE))] for key, name in names.items()
    ]
    table.append(["without tracking, s", None, spread(whole := figures("first", _LARGE, tracked=False))])
    disks = [max(figures("disk", size)) for size in (_SMALL, _LARGE)]
    table.append([f"a checkpoint after {format_size(_CHANGE)}", *map(format_size, disks)])
    large = median(figures("first", _LARGE))
    growth, gain, disk = large / median(figures("first", _SMALL)), median(whole) / large, max(disks) / _CHANGE
    targets = [
        Target(
            "the pause at 2 GiB is within 1.5 times that at 256 MiB", f"{growth:.2f} times", growth <= 1.5
        ),
        Target("it is 10 times shorter than a full snapshot's", f"{gain:.0f} times", gain >= 10),
        Target("a checkpoint's disk is within 1.2 times what changed", f"{disk:.2f} times", disk <= 1.2),
    ]
    return Report([Table(["THE PARENT'S PAUSE", "256 MIB", "2 GIB"], table)], targets, rows)
