"""Linux lets a process that leaves no room for its own code crawl on for ever."""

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
# Fills its data up to so many KiB, and runs code from all over Python until it is lent room for that.
FILL = """
import sys, time
def grow(kib):
    held = int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0])
    return b"x" * ((kib - held) << 10)
limit = f"/sys/fs/cgroup{open('/proc/self/cgroup').read()[3:-1]}/memory.max"
first, kept = open(limit).read(), [grow(int(sys.argv[1]))]
while open(limit).read() == first:
    eval(compile("sorted({str(n / 3).upper() for n in range(3)})", "", "eval"))
if sys.argv[2:]:
    kept.append(grow(int(sys.argv[2])))
    time.sleep(600)
"""
REREAD = """
import mmap, time
with open("big", "rb") as file:
    data, end = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), time.monotonic() + 13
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


def run(box, code, *sizes, **options):
    assert box.exec(FORGET).ok
    return box.exec(["python3", "-c", code, *map(str, sizes)], timeout=120, wall_clock=True, **options)


def assert_ended_by_agent(box, result):
    assert (result.oom_killed, result.signal, result.timed_out) == (True, 9, False)
    assert count(box, "oom_kill") == 0, "Linux came first, so this did not thrash"


def test_its_own_limit_holds_for_its_data_and_for_it_alone(client):
    with client.create("python") as box:
        next(box.start(HOLD).output())
        assert run(box, FILL, 9400, memory_limit=10 * MIB).ok
        assert_ended_by_agent(box, run(box, FILL, 9400, 10400, memory_limit=10 * MIB))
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
        assert_ended_by_agent(box, run(box, CREEP, limit // MIB - output_mib - 8))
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
