"""The units: restarts keep sandboxes, and a stop leaves nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import SandboxNotFound
from tests.support.testhost import HOLDER, JAILS
from tests.support.waiting import wait_for

# One line for each attempt that was refused, until the restart has ended.
KNOCK = """
systemctl restart sandboxd &
while kill -0 $! 2>/dev/null; do
    curl -s --unix-socket /run/sandboxd/sandboxd.sock localhost/healthz
    curl -s localhost:7070/healthz
    echo "status $?"
    curl -s --unix-socket /run/sandboxd/docker.sock localhost/_ping
    echo " $?"
done
"""


def test_sandboxes_and_their_commands_survive_a_kill_and_a_restart(testhost, client):
    with client.create("python", labels={"run": "kept"}, env={"A": "b"}) as box, ThreadPoolExecutor() as pool:
        wait = "echo run >>count; echo before; until test -e go; do sleep 1; done; echo after; exit 5"
        call = pool.submit(box.exec, wait)
        wait_for(lambda: box.exec("test -e count").ok)

        testhost.crash()
        knocks = testhost.run(KNOCK).splitlines()
        assert "ok" in knocks and "status 7" not in knocks, "curl's 7 is a refused connection"
        assert "OK 0" in knocks and " 7" not in knocks
        assert testhost.run("stat -c '%G %a' /run/sandboxd/docker.sock") == "sandboxd 660\n"

        assert [(kept.id, kept.info.pid) for kept in client.list({"run": "kept"})] == [(box.id, box.info.pid)]
        assert box.exec("touch go; echo $A").stdout == b"b\n"
        result = call.result()
        assert (result.exit_code, result.stdout) == (5, b"before\nafter\n")
        assert box.read("count") == b"run\n"


@pytest.mark.long
def test_a_stop_leaves_nothing(testhost, client):
    box = client.create("python")
    left = f"""
    echo processes $(pgrep -c 'firecracker|jailer|sandboxd')
    echo cgroups $(find {HOLDER} -type d 2>/dev/null | wc -l)
    echo namespaces $(ls -l /proc/[0-9]*/ns/net /proc/[0-9]*/fd 2>/dev/null | grep -o 'net:.*' | sort -u |
        grep -vcF "$(readlink /proc/1/ns/net)")
    echo mounts $(cat /proc/[0-9]*/mountinfo 2>/dev/null | grep -c /jails/)
    echo jails $(find {JAILS} /run/sandboxd/leases 2>/dev/null | wc -l)
    """
    assert all(testhost.figures(left).values()), "each count can see what it counts"
    try:
        after = testhost.figures(f"systemctl stop sandboxd; {left}")
    finally:
        testhost.run("systemctl start sandboxd")
    assert after == dict.fromkeys(("processes", "cgroups", "namespaces", "mounts", "jails"), 0)
    with pytest.raises(SandboxNotFound, match="gone"):
        box.exec(["true"])
    with client.create("python") as fresh:
        assert fresh.exec(["true"]).ok
