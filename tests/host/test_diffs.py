"""Saves that write only what changed, and saves that go through a registry."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.host_registry import ADDRESS, host_registry
from tests.support.waiting import wait_for

MIB = 1 << 20
# Prints the pages in which one more diff on top of the last save is not the guest's memory.
COMPARE = r"""
import json, os, socket, sys
os.chdir(sys.argv[1])
def ask(line, **body):
    with socket.socket(socket.AF_UNIX) as api:
        api.connect("root/api.sock")
        text = json.dumps(body)
        api.sendall(f"{line} HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
        assert (answer := api.recv(4096)).startswith(b"HTTP/1.1 204"), answer
os.system("cp --reflink=auto base root/diff; chmod 666 root/diff")
ask("PATCH /vm", state="Paused")
ask("PUT /snapshot/create", snapshot_type="Diff", snapshot_path="state", mem_file_path="diff")
maps = map(str.split, open(f"/proc/{sys.argv[2]}/maps"))
start = next(int(it[0].split("-")[0], 16) - int(it[2], 16) for it in maps if "/memory" in "".join(it[5:]))
with open("root/diff", "rb") as diff, open(f"/proc/{sys.argv[2]}/mem", "rb", buffering=0) as live:
    live.seek(start)
    print([n for n, page in enumerate(iter(lambda: diff.read(4096), b"")) if page != live.read(4096)][:99])
"""


def change(box, name, size=MIB):
    """In memory and on the disk. Gives the sums of all changes so far."""
    assert box.exec(f"head -c {size} /dev/urandom >/dev/shm/{name}; echo {name} >>log", timeout=300).ok
    return sums(box)


def sums(box):
    result = box.exec("cksum /dev/shm/? log", timeout=300)
    assert result.ok, result
    return result.stdout


def jail(testhost, box):
    return f"{testhost.store}/jails/firecracker/{box.id}"


def fork(testhost, box, expected):
    """A child with the right sums, and how much the parent's VMM wrote for it."""
    written = f"grep wchar /proc/{box.info.pid}/io"
    before = testhost.figures(written)["wchar:"]
    (child,) = box.fork(1)
    assert sums(child) == expected
    return child, testhost.figures(written)["wchar:"] - before


@pytest.mark.long
def test_forks_of_forks_write_what_changed_and_miss_no_page(testhost, client):
    with client.create("python") as parent:
        child, first = fork(testhost, parent, change(parent, "a", 8 * MIB))
        with child:
            grandchild, second = fork(testhost, child, change(child, "b"))
            grandchild.destroy()
            expected = change(child, "c")
            child.checkpoint("gone")
            client.remove_checkpoint("gone")
            grandchild, third = fork(testhost, child, expected)
            grandchild.destroy()
            assert 8 * MIB < first < 32 * MIB and second < first and third < first - 6 * MIB
            change(child, "d")
            assert (
                testhost.run(f"python3 - {jail(testhost, child)} {child.info.pid}", stdin=COMPARE) == "[]\n"
            )


@pytest.mark.long
def test_a_save_that_is_cut_short_or_damaged_is_followed_by_a_whole_one(testhost, client):
    with client.create("python") as box, ThreadPoolExecutor() as threads:
        expected, note = change(box, "a", 32 * MIB), f"{jail(testhost, box)}/base.json"
        midway = (
            f"until [ -e {note} -a ! -s {note} ]; do [ -d {jail(testhost, box)} ] || exit; sleep 0.01; done;"
            " sleep 0.05; kill -KILL $pid"
        )
        killed = threads.submit(testhost.run, f"pid=$(systemctl show -P MainPID sandboxd); {midway}")
        wait_for(lambda: testhost.run("pgrep -f '[s]leep 0.05; kill'", check=False))
        child, written = fork(testhost, box, expected)
        killed.result()
        child.destroy()
        assert written > box.info.memory

        expected = change(box, "b")
        assert box.checkpoint("damaged").name and fork_size(testhost, box, expected) < 16 * MIB
        testhost.run(f"printf x | dd of={jail(testhost, box)}/base conv=notrunc")
        client.remove_checkpoint("damaged")
        assert fork_size(testhost, box, expected) > box.info.memory


def fork_size(testhost, box, expected):
    child, written = fork(testhost, box, expected)
    child.destroy()
    return written


@pytest.mark.long
def test_a_guest_that_tracks_nothing_is_saved_whole(testhost, client):
    client.override("test", {"host.track_dirty_pages": False, "pool.size": 0}, ttl=300)
    try:
        wait_for(lambda: not client.template("python").pooled)
        box = client.create("python")
    finally:
        client.clear_overrides("test")
    with box:
        child, written = fork(testhost, box, expected := change(box, "a"))
        with child:
            assert written > box.info.memory > 8 * fork_size(testhost, child, expected)


@pytest.mark.long
def test_pages_that_the_balloon_took_are_right_once_they_are_used_again(testhost, client):
    with client.create("python") as box:
        fork_size(testhost, box, change(box, "a", 100 * MIB))
        # The balloon is used only once the host holds more than the guest uses, with its kernel and cache.
        assert box.exec("rm /dev/shm/a; dd if=/dev/zero of=/dev/null bs=160M count=1").ok
        wait_for(lambda: testhost.run(f"journalctl -q EVENT=reclaimed SANDBOX_ID={box.id}"), step=2)
        child, _ = fork(testhost, box, change(box, "b", 16 * MIB))
        with child:
            assert child.exec(
                "dd if=/dev/zero of=/dev/shm/z bs=1M count=64; cmp -n 64M /dev/shm/z /dev/zero"
            ).ok


@pytest.mark.long
def test_pages_in_swap_are_saved(testhost, client):
    with client.create("python") as box:
        expected = change(box, "a", 16 * MIB)
        client.override("test", {"leases.park_after": "1s"}, ttl=300, force=True)
        try:
            wait_for(lambda: client.memory(box.id).parked > 16 * MIB, "it to be parked", step=0.5)
        finally:
            client.clear_overrides("test")
        assert 16 * MIB < fork_size(testhost, box, expected) < 64 * MIB


@pytest.mark.long
@pytest.mark.usefixtures("world")
def test_unread_data_from_the_network_survives_a_second_fork(testhost, client):
    talk = (
        "exec 3<>/dev/tcp/203.0.113.2/8001; read _; seq 10000 19999 >&3; sleep 2; touch sent;"
        " read _; head -c 20000 <&3"
    )
    with client.create("python", network="internet") as box:
        job = box.start(["bash", "-c", talk], keep_stdin=True)
        box.fork(1)[0].destroy()
        job.write_stdin("\n")
        wait_for(lambda: box.exec("test -e sent").ok)
        with box.fork(1) as (child,):
            child.command(job.id).write_stdin("\n")
            assert (
                child.command(job.id).wait().stdout
                == b"".join(b"%d\n" % n for n in range(10000, 19999))[:20000]
            )


@pytest.mark.long
def test_saved_sandboxes_come_back_from_a_registry(testhost, client):
    with host_registry(testhost), client.create("python") as box:
        expected = change(box, "a")
        box.checkpoint("files", memory=False)
        box.pause()
        files = client.export_checkpoint("files", f"{ADDRESS}/saved:files", remove=True)
        paused = box.export(f"{ADDRESS}/saved:paused", remove=True)
        assert testhost.run(f"cd {testhost.store}; find paused checkpoints -mindepth 1") == ""
        client.import_saved(files.reference)
        try:
            assert client.import_saved(paused.reference).sandbox.id == box.id
            assert testhost.run(f"stat -c %h {testhost.store}/paused/{box.id}/layer0") == "2\n"
            with client.create(checkpoint="files") as copy:
                assert copy.read("log") == b"a\n"
        finally:
            client.remove_checkpoint("files")
        box.resume()
        assert sums(box) == expected and fork_size(testhost, box, change(box, "b")) < 32 * MIB
