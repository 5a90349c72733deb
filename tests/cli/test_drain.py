import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd import HostOverloaded
from tests.support.local import BIN
from tests.support.waiting import wait_for


def test_a_drain_refuses_creates_through_a_restart_and_waits_for_leases(start_daemon):
    daemon = start_daemon("density = 1")

    def drain(*options):
        return subprocess.run([BIN / "sandboxctl", "drain", *options], env=daemon.env, capture_output=True)

    with daemon.client() as client, ThreadPoolExecutor() as pool:
        box, queued = client.create("python"), pool.submit(client.create, "python")
        wait_for(lambda: client.status().queued)
        impatient = drain("--timeout", "0")
        assert impatient.returncode == 1 and b"1 sandboxes are still leased" in impatient.stderr
        with pytest.raises(HostOverloaded, match="draining"):
            queued.result()

        daemon.restart()
        with pytest.raises(HostOverloaded, match="draining"):
            client.create("python")
        patient = pool.submit(drain)
        assert box.exec(["true"]).ok and not patient.done()
        box.destroy()
        assert patient.result().returncode == drain("--undo").returncode == 0
        client.create("python").destroy()
