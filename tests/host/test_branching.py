"""Fork, pause, checkpoints and the balloon."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import CheckpointNotFound, Conflict, SandboxNotFound, SandboxPaused
from tests.support.waiting import wait_for

MIB = 1 << 20
# The count lives in the shell's memory alone.
COUNTER = "n=0; while read _; do n=$((n + 1)); echo $n >count.new; mv count.new count; done"


def tick(box, command_id, expected):
    box.command(command_id).write_stdin("\n")
    wait_for(
        lambda: box.exec(["cat", "count"]).stdout == b"%d\n" % expected, f"{box.id} to count to {expected}"
    )


def assert_right_time_and_name(box):
    before = time.time()
    now, *names = box.exec("date +%s.%N; echo $HOSTNAME; cat /etc/hostname").stdout.decode().split()
    assert before - 3 < float(now) < time.time() + 3
    assert names == [box.id, box.id]


def test_children_go_on_from_the_parent_and_then_apart(testhost, client):
    with client.create("python", labels={"run": "fork"}, env={"A": "parent"}) as parent:
        counter = parent.start(COUNTER, keep_stdin=True)
        tick(parent, counter.id, 1)
        parent.write("disk", "shared")
        shell = parent.shell()
        before = shell.run("cd /usr; x=1; echo $$ $PWD $x").stdout
        with parent.fork(2, labels={"turn": "1"}) as children, ThreadPoolExecutor() as pool:
            identity = "hostname; head -c 16 /dev/urandom | od -An -x; echo $A; cat disk; hostname >disk"
            seen = list(pool.map(lambda box: box.exec(identity).stdout.decode().split("\n"), children))
            assert [lines[0] for lines in seen] == [child.id for child in children]
            assert seen[0][1] != seen[1][1]
            assert [lines[2:] for lines in seen] == [["parent", "shared"]] * 2
            assert (children[0].labels, children[0].info.parent) == ({"run": "fork", "turn": "1"}, parent.id)
            assert children[0].shell(name=shell.name).run("echo $$ $PWD $x").stdout == before != b""
            tick(children[0], counter.id, 2)
            tick(children[0], counter.id, 3)
            tick(children[1], counter.id, 2)
            assert_right_time_and_name(children[1])
            assert [child.read("disk").decode().strip() for child in children] == [
                child.id for child in children
            ]
        tick(parent, counter.id, 2)
        assert parent.read("disk") == b"shared"
        assert_right_time_and_name(parent)
        limit = f"cat {parent.info.cgroup}/memory.max"
        assert int(testhost.run(limit)) < 1.5 * parent.info.memory, "the capture's extra room is taken back"

        timed = parent.start(["sleep", "600"], timeout=600)
        with pytest.raises(Conflict, match="time-out"):
            parent.fork()
        timed.kill()


@pytest.mark.long
def test_paused_sandboxes_and_checkpoints_outlive_a_stop_and_an_upgrade(testhost, client):
    box = client.create("python", labels={"run": "pause"})
    counter = box.start(COUNTER, keep_stdin=True)
    tick(box, counter.id, 1)
    assert box.checkpoint("first").sandbox == box.id
    tick(box, counter.id, 2)
    pid = box.info.pid
    box.pause()
    wait_for(lambda: not testhost.run(f"ls -d /proc/{pid}", check=False), "the VMM to end")
    with pytest.raises(SandboxPaused):
        box.exec(["true"])

    # As after a reboot, /run is empty. A checkpoint from another CPU has turned up too.
    manifest = json.loads(testhost.run("cat /var/lib/sandboxd/checkpoints/first/saved.json"))
    manifest["needs"]["CPU"] = "GenuineIntel family 6 model 173"
    testhost.run(
        "systemctl stop sandboxd; rm -r /run/sandboxd; cd /var/lib/sandboxd/checkpoints;"
        "mkdir foreign; cat >foreign/saved.json;"
        "cp first/firecracker own; printf upgraded >>own; mv own first/firecracker;"
        "systemctl start sandboxd",
        stdin=json.dumps(manifest),
    )
    try:
        assert [(found.id, found.info.state) for found in client.list({"run": "pause"})] == [
            (box.id, "paused")
        ]
        box.resume()
        tick(box, counter.id, 3)
        assert_right_time_and_name(box)

        with client.create(checkpoint="first") as copy:
            tick(copy, counter.id, 2)
            own_binary = testhost.run(f"tail -c 8 /proc/{copy.info.pid}/exe")
            assert own_binary == "upgraded", "it runs on the Firecracker that saved it, not on the host's"
        with pytest.raises(Conflict, match="GenuineIntel family 6 model 173"):
            client.create(checkpoint="foreign")
        assert {info.name: bool(info.problem) for info in client.checkpoints()} == {
            "first": False,
            "foreign": True,
        }
    finally:
        box.destroy()
        for info in client.checkpoints():
            client.remove_checkpoint(info.name)
    with pytest.raises(CheckpointNotFound):
        client.create(checkpoint="first")
    with pytest.raises(SandboxNotFound):
        box.resume()
    assert testhost.run("cd /var/lib/sandboxd; find paused checkpoints -mindepth 1") == ""


def test_freed_memory_goes_back_to_the_host(testhost, client):
    with client.create("python") as box:
        assert box.exec("dd if=/dev/zero of=/dev/null bs=160M count=1").ok
        assert client.memory(box.id).private > 160 * MIB
        testhost.configure('leases = { reclaim_after = "2s", park_after = "never" }')
        try:
            wait_for(lambda: client.memory(box.id).private < 60 * MIB, step=1)
        finally:
            testhost.configure("")
        assert box.exec("dd if=/dev/zero of=/dev/null bs=160M count=1").ok, "and the guest can have it again"


@pytest.mark.long
def test_scattered_free_pages_leave_the_vmm_room_for_its_own_mappings(testhost, client):
    scatter = """
import mmap, os, time
heap = mmap.mmap(-1, 160 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
for page in range(0, len(heap), 4 * 4096):
    heap.madvise(mmap.MADV_DONTNEED, page, 3 * 4096)
if not os.fork():
    time.sleep(3600)
"""
    usual, limit = testhost.run("sysctl -n vm.max_map_count").strip(), 8192
    with client.create("python") as box:
        testhost.run(f"sysctl vm.max_map_count={limit}")
        try:
            assert box.exec(["python3", "-c", scatter], timeout=120).ok
            wait_for(lambda: testhost.run(f"journalctl -q EVENT=reclaimed SANDBOX_ID={box.id}"), step=2)
            assert limit // 4 < int(testhost.run(f"wc -l </proc/{box.info.pid}/maps")) < limit - 1000
            with box.fork(1) as (child,):
                assert child.exec(["pgrep", "python3"]).ok and box.exec(["pgrep", "python3"]).ok
        finally:
            testhost.run(f"sysctl vm.max_map_count={usual}")


def test_a_fork_may_follow_a_kill_at_once(client):
    with client.create("python") as box:
        job = box.start("dd if=/dev/zero of=/dev/null bs=100M", timeout=600)
        job.kill()
        with box.fork(1) as (child,):
            assert child.command(job.id).wait().exit_code == 137
