"""The E2B calls that only Firecracker has."""

import e2b
import pytest
from e2b import Sandbox, Template

from tests.support.fronts import point_clients_at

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
