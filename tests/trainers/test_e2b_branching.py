"""The E2B calls that only Firecracker has."""

import e2b
import pytest
import requests
from e2b import Sandbox, Template

from tests.support.fronts import point_clients_at
from tests.support.ports import start_web_server
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.long,
    pytest.mark.host,
    pytest.mark.parametrize("daemon", ["firecracker"], indirect=True),
]

COUNTER = "n=0; while read line; do echo $((n += 1)); done"


@pytest.fixture(autouse=True)
def _pointed(daemon, monkeypatch):
    point_clients_at(daemon, monkeypatch)


def count(sandbox, pid):
    handle = sandbox.commands.connect(pid)
    handle.send_stdin("\n")
    number = int(next(iter(handle))[0])
    handle.disconnect()
    return number


def test_a_process_goes_on_in_a_fork_a_snapshot_and_after_a_pause():
    with Sandbox.create(allow_internet_access=False, request_timeout=300) as parent:
        counter = parent.commands.run(COUNTER, background=True, stdin=True, timeout=600)
        counter.disconnect()
        assert count(parent, counter.pid) == 1
        (child,) = parent.fork()
        with child:
            assert [count(box, counter.pid) for box in (child, child, parent)] == [2, 3, 2]
        snapshot = parent.create_snapshot()
        assert [it.snapshot_id for it in parent.list_snapshots().next_items()] == [snapshot.snapshot_id]
        with Sandbox.create(snapshot.snapshot_id, allow_internet_access=False) as copy:
            assert (count(copy, counter.pid), copy.commands.run("whoami").stdout) == (3, "user\n")
        assert Sandbox.delete_snapshot(snapshot.snapshot_id) and not Sandbox.delete_snapshot(
            snapshot.snapshot_id
        )
        assert parent.pause() and not parent.pause() and not parent.is_running()
        (paused,) = Sandbox.list(e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED])).next_items()
        assert count(Sandbox.connect(paused.sandbox_id), counter.pid) == 3


def test_a_sandbox_pauses_at_its_time_out_and_traffic_wakes_its_server(client):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    with Sandbox.create(lifecycle=lifecycle, allow_internet_access=False, request_timeout=300) as sandbox:
        assert sandbox.get_info().lifecycle.items() >= lifecycle.items()
        assert sandbox.commands.run("sudo whoami").stdout == "root\n"
        start_web_server(client.get(sandbox.sandbox_id))
        url = f"http://{sandbox.get_host(8000)}"
        lines = requests.get(f"{url}/events", stream=True).iter_lines(1)
        assert next(lines) == b"first"
        sandbox.fork()[0].kill()
        requests.get(f"{url}/go-on")
        assert list(lines) == [b"second"], "a connection outlasts a fork"
        sandbox.set_timeout(1)
        wait_for(lambda: sandbox.get_info().state == e2b.SandboxState.PAUSED)
        assert requests.get(url).json()["path"] == "/"


def test_without_memory_the_files_stay_and_the_processes_go(client):
    change = "sudo rm -r /usr/share/zoneinfo /etc/issue; sudo mkdir /usr/share/zoneinfo; echo 1 >a; ln a b"
    look = "ls -A /usr/share/zoneinfo; ls /etc/issue; stat -c '%h %U' b; cat b; hostname; pgrep sleep; true"
    lifecycle = {"on_timeout": {"action": "pause", "mode": "filesystem"}}
    slow = {"allow_internet_access": False, "request_timeout": 600}
    with Sandbox.create(lifecycle=lifecycle, timeout=3600, **slow) as sandbox:
        sandbox.commands.run(change)
        sandbox.files.write("c", "", metadata={"k": "v"})
        counter = sandbox.commands.run(f"sleep 9999 & {COUNTER}", background=True, stdin=True, timeout=0)
        counter.disconnect()
        snapshot = sandbox.create_snapshot(mode="filesystem").snapshot_id
        assert count(sandbox, counter.pid) == 1, "its processes run on"
        assert next(it.size for it in client.checkpoints() if it.name == snapshot) < 1 << 20
        with Sandbox.create(snapshot, **slow) as copy:
            assert copy.commands.run(look).stdout == f"2 user\n1\n{copy.sandbox_id}\n"
        Sandbox.delete_snapshot(snapshot)
        for pause in (
            lambda: sandbox.pause(mode="filesystem"),
            lambda: sandbox.set_timeout(1),
            sandbox.pause,
        ):
            pause()
            wait_for(lambda: sandbox.get_info().state == e2b.SandboxState.PAUSED)
            sandbox.connect(timeout=3600)
            assert sandbox.commands.run(look).stdout == f"2 user\n1\n{sandbox.sandbox_id}\n"
            assert sandbox.files.get_info("c").metadata == {"k": "v"} and not sandbox.commands.list()


def test_network_options_reach_the_engine(client):
    """tests/host/test_network.py shows each policy against listeners."""
    only = {"allow_out": ["203.0.113.2"], "deny_out": ["0.0.0.0/0"]}
    with Sandbox.create() as sandbox:
        assert client.get(sandbox.sandbox_id).info.network == "internet"
        for options, policy in ((only, ["203.0.113.2/32"]), ({"allow_internet_access": False}, "none")):
            sandbox.update_network(options)
            assert client.get(sandbox.sandbox_id).info.network == policy
        assert sandbox.get_info().allow_internet_access is False


def test_a_start_command_is_running_in_each_sandbox(image):
    template = Template().from_image(image).set_start_cmd("echo $$ >pid; exec sleep 9999", "test -s pid")
    Template.build(template, "started", memory_mb=256)
    with Sandbox.create("started", allow_internet_access=False) as sandbox:
        assert sandbox.commands.run("whoami; cat /proc/$(cat pid)/comm").stdout == "user\nsleep\n"
