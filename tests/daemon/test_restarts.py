"""What one daemon hands to the next. tests/host/test_service.py does it under systemd."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sandboxd import Conflict, SandboxLost, SandboxNotFound
from sandboxd.client import calls
from tests.support.local import BIN
from tests.support.waiting import wait_for, wait_for_full_pool


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_leases_commands_and_deadlines_carry_over(start_daemon, number):
    daemon = start_daemon()
    with daemon.client() as client, ThreadPoolExecutor() as pool:
        create = calls.create("python", {"labels": {"a": "b"}, "env": {"E": "1"}, "ttl": 100})
        box, doomed = client.get(client._send(create).id), client.create("python")
        box.renew(900)
        answered = calls.execute(box.id, "answered", "echo x >>once; echo said", {})
        forgotten = calls.execute(box.id, "forgotten", "echo x >>once", {})
        client._send(forgotten)
        for _ in range(40):
            box.exec(["true"])
        client._send(answered)
        script = "echo x >>once; until test -e go; do sleep 0.1; done; echo $E; wc -c"
        in_flight = pool.submit(box.exec, script, stdin=bytes(1 << 20))
        box.start("sleep 7006 &", timeout=1)
        wait_for(lambda: box.read("once") == b"x\n" * 3)
        overdue = box.start("sleep 1.5; echo late", timeout=1, wall_clock=True)
        endless = box.start(["sleep", "600"], timeout=4)

        daemon.stop(number)
        psutil.Process(doomed.info.pid).kill()
        time.sleep(1.5)
        daemon.start()

        (kept,) = client.list()
        assert (kept.id, kept.labels, kept.info.ttl) == (box.id, {"a": "b"}, 900)
        assert kept.info.expires_at == pytest.approx(box.info.expires_at, abs=0.5)
        assert client._send(create).id == box.id
        box.write("go", b"")
        assert in_flight.result().stdout == b"1\n1048576\n"
        assert client._send(answered).stdout == b"said\n"
        with pytest.raises(Conflict, match="has run"):
            client._send(forgotten)
        assert box.read("once") == b"x\n" * 3
        assert overdue.wait().timed_out, "it ended while no daemon watched, but too late"
        assert endless.wait().timed_out
        assert box.exec(["pgrep", "-f", "^sleep 7006"]).ok, "its parent ended in time"
        with pytest.raises(SandboxLost, match="signal 9"):
            doomed.exec(["true"])

        def tidy():
            sandboxes = [one for one in psutil.Process(daemon.holder.pid).children() if one.name() == "bwrap"]
            return (
                len(sandboxes)
                == len(list(daemon.store.glob("jails/*/*")))
                == 1 + client.template("python").pooled
            )

        wait_for_full_pool(client)
        wait_for(tidy, "the orphans to be cleared away")


def test_a_bad_config_at_a_restart_costs_no_lease_and_fates_are_remembered(start_daemon):
    daemon = start_daemon("density = 5")
    with daemon.client() as client, client.create("python") as box:
        expired = client.create("python", ttl=0.01)
        wait_for(lambda: len(client.list()) == 1)
        daemon.write_drop_in("densty = 6")
        daemon.crash()
        status = client.status()
        assert status.density == 5 and "densty" in status.config_error
        assert box.exec(["true"]).ok
        with pytest.raises(SandboxNotFound, match="expired"):
            expired.refresh()


def test_time_before_a_command_starts_is_not_its_own(local_daemon):
    with local_daemon.client() as client, client.create("python") as box, ThreadPoolExecutor() as pool:
        (agent,) = psutil.Process(box.info.pid).children()
        agent.suspend()
        call = pool.submit(box.exec, ["sleep", "0.3"], timeout=1.5)
        time.sleep(2)
        agent.resume()
        assert call.result().ok


def test_after_the_holder_has_gone_templates_work_and_ids_are_gone(start_daemon):
    daemon = start_daemon()
    with daemon.client() as client:
        box, key = client.create("python"), client.template("python").key
        daemon.stop_holder()
        assert daemon.process.wait(60) == 1
        daemon.start()
        with pytest.raises(SandboxNotFound, match="gone"):
            box.exec(["true"])
        with client.create("python") as fresh:
            assert fresh.exec(["true"]).ok and client.template("python").key == key


def test_a_second_daemon_and_a_bad_config_get_one_line(local_daemon, tmp_path):
    def start(config):
        done = subprocess.run([BIN / "sandboxd", "--config", config], capture_output=True, text=True)
        assert done.stderr.count("\n") == 1
        return done.returncode, done.stderr

    status, said = start(local_daemon.config)
    assert status == 1 and "another sandboxd is using" in said
    (tmp_path / "bad.toml").write_text('[templates.python]\nmemory = "12"')
    status, said = start(tmp_path / "bad.toml")
    assert status == 78 and "12 B of memory" in said
