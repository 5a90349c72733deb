"""`density = "auto"` and the gate in a running daemon."""

import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import CommandNotFound, Conflict, HostOverloaded, LimitExceeded
from sandboxd.client import calls
from tests.support.local import ADMIN_TOKEN
from tests.support.waiting import wait_for

# It outlasts the test, so only a free seat lets a command through.
GATE = '[gate]\nenabled = true\nper_cpu = 0.01\nmax_wait = "1h"\n'
SPIN = "touch spinning; until test -e go; do :; done"


def test_the_floor_admits_a_group_and_every_change_is_shown(start_daemon):
    daemon = start_daemon(
        'density = "auto"\n[auto_density]\nstart = 1\nfloor = 1\nceiling = 8\nslowdown = 100\n'
    )
    with daemon.client() as client:
        assert client.status().density == len(client.status().nodes)
        with pytest.raises(LimitExceeded, match=r"auto_density\.ceiling"):
            client.create_group("python", 9)
        group = client.create_group("python", 5, timeout=60)
        with pytest.raises(HostOverloaded, match=r"auto_density\.slowdown"):
            client.create(timeout=0.01)
        shown = daemon.sandboxctl("status", check=True).stdout
        assert "5 leased of 5 (auto)" in shown
        for text in (
            shown,
            daemon.sandboxctl("top", "-i", "10ms", check=True).stdout,
            daemon.log.read_text(),
        ):
            assert "a group of 5 must fit" in text
        request = urllib.request.Request(
            f"{daemon.tcp_url}/metrics", None, {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        )
        with urllib.request.urlopen(request) as reply:
            assert b'sandboxd_density_changes_total{node="0"} 2.0' in reply.read()

        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(client.create)
            wait_for(lambda: all(box.exec(["true"]).ok for box in group) and waiting.done())
        assert "p99 slowdown is" in daemon.log.read_text()
        learnt = client.status().density
        assert client.reload().density == learnt > 5

        daemon.configure("density = 2")
        status = client.status()
        assert (status.density, status.leased, status.nodes[0].auto) == (2, 6, None)


def test_contention_lowers_the_limit_and_ends_no_lease(start_daemon):
    daemon = start_daemon('density = "auto"\n[auto_density]\nstart = 64\nfloor = 1\nslowdown = 1.1\n')
    with daemon.client() as client:
        crowd = 3 * client.status().host.cpus
        with client.create() as box, client.create() as other:
            box.start(f"for i in $(seq {crowd}); do while :; do :; done & done; wait")
            loop = "i=0; while [ $i -lt 30000 ]; do i=$((i+1)); done"
            wait_for(lambda: other.exec(loop).ok and client.status().density < 64)
            assert client.status().leased == 2 and box.exec(["true"]).ok


def test_the_gate_holds_a_command_behind_a_busy_one_but_not_behind_a_sleeper(start_daemon):
    with start_daemon(GATE).client() as client, ThreadPoolExecutor() as pool:
        boxes = [client.create() for _ in range(len(client.status().nodes) + 1)]
        first = next(a for a in boxes if sum(a.info.node == b.info.node for b in boxes) > 1)
        second = next(b for b in boxes if b is not first and b.info.node == first.info.node)

        def gated():
            return sum(node.gated for node in client.status().nodes)

        background = first.start(SPIN)
        assert second.exec(["true"]).ok
        background.kill()
        sleeper = pool.submit(first.exec, "touch sleeping; exec sleep 600", timeout=600)
        wait_for(lambda: first.exec("test -e sleeping", wall_clock=True).ok)
        assert second.exec(["true"]).ok and not sleeper.done()

        def hold_up():
            """On a starved machine a spinner can look asleep, and lose its seat. Then this is tried again."""
            first.exec("rm -f go spinning", wall_clock=True)
            second.exec("rm -f once", wall_clock=True)
            spinner = pool.submit(first.exec, SPIN)
            wait_for(lambda: first.exec("test -e spinning", wall_clock=True).ok)
            name = str(time.monotonic_ns())
            call = calls.execute(second.id, name, "echo x >>once", {"timeout": 0.5})
            sent = [pool.submit(client._send, call) for _ in range(2)]
            doomed = pool.submit(client._send, calls.execute(second.id, f"{name}k", "echo y >>once", {}))
            wait_for(lambda: gated() == 3 or doomed.done())
            time.sleep(0.6)
            if held := gated() == 3:
                with pytest.raises(CommandNotFound):
                    second.command(f"{name}k").kill()
            first.write("go", b"")
            results = [future.result() for future in (spinner, *sent)]
            refusal = doomed.exception()
            return held and (refusal, results[1:])

        refusal, results = wait_for(hold_up)
        assert isinstance(refusal, Conflict), "it was killed while it waited"
        assert second.read("once") == b"x\n", "a resent call joins the first"
        for result in results:
            assert result.ok and result.duration > result.timing["dispatch"] > 0.5
        first.destroy()
