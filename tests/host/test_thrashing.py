"""A process that leaves no room for its own code is out of memory, though Linux would let it crawl on."""

import pytest

from sandboxd.model.units import GIB, MIB

pytestmark = pytest.mark.host

# Takes so many MiB at once, and then grows in small steps, running code from all over Python in between.
CREEP = """
import sys
kept = [b"x" * (int(sys.argv[1]) << 20)]
while True:
    kept.append(b"x" * (128 << 10))
    eval(compile("sorted({str(n / 3).upper() for n in range(3)})", "", "eval"))
"""
REREAD = """
import mmap, time
with open("big", "rb") as file:
    data, end = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), time.monotonic() + 8
    while time.monotonic() < end:
        data[:: -128 << 10]  # backwards, so that nothing is read ahead
"""
# No Python, whose code would then be cached for this command.
HOLD = "dd if=/dev/zero bs=12M count=1 | { head -c 1; sleep 600; }"
# Code that is cached for another cgroup is safe from this one's limit.
FORGET = "sync; echo 1 >/proc/sys/vm/drop_caches"


def count(box, event):
    events = box.read("/sys/fs/cgroup/workload/memory.events").decode()
    return int(dict(map(str.split, events.splitlines()))[event])


def creep(box, first_mib, **options):
    assert box.exec(FORGET).ok
    result = box.exec(["python3", "-c", CREEP, str(first_mib)], timeout=120, wall_clock=True, **options)
    assert (result.oom_killed, result.signal, result.timed_out) == (True, 9, False)
    assert count(box, "oom_kill") == 0, "Linux came first, so this did not thrash"


def test_under_its_own_limit_it_alone_is_ended(client):
    with client.create("python") as box:
        next(box.start(HOLD).output())
        creep(box, 3, memory_limit=8 * MIB)
        assert box.exec(["pgrep", "-x", "dd"]).ok


@pytest.mark.long
@pytest.mark.parametrize("output_mib", [0, 32], ids=["the commands' limit", "the guest's memory"])
def test_with_no_limit_of_its_own_it_is_ended(client, output_mib):
    with client.create("python") as box:
        box.start(["sleep", "7004"])
        # The agent keeps this output, in memory that no cgroup counts.
        flood = f"head -c {output_mib}M /dev/zero; touch flooded; sleep 600"
        box.start(flood, max_output=output_mib * MIB or None)
        assert box.exec("until test -e flooded; do sleep 1; done").ok
        limit = int(box.read("/sys/fs/cgroup/workload/memory.max"))
        creep(box, limit // MIB - output_mib - 8)
        assert box.exec(["pgrep", "-f", "^sleep 7004"]).ok


@pytest.mark.long
def test_a_file_larger_than_the_limit_may_be_read_over_and_over(client):
    # So large that all of its page cache is less than the room that the commands together must have.
    with client.create("python", memory=GIB) as box:
        next(box.start(HOLD).output())
        assert box.exec(f"head -c 24M /dev/zero >big; {FORGET}").ok
        assert box.exec(["python3", "-c", REREAD], memory_limit=12 * MIB).ok
        assert count(box, "max") > 100
        assert box.exec(["pgrep", "-x", "dd"]).ok
