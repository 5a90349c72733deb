"""Two workers on Firecracker, under systemd, with the probes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandboxd.model.ids import worker_of
from tests.support.soak import list_workers
from tests.support.waiting import wait_for
from tests.support.workers import one_on_each

pytestmark = pytest.mark.long


@pytest.fixture
def workers(testhost):
    yield
    with testhost.client() as client:
        for box in client.list():
            box.destroy()
    testhost.restart("")


def test_two_workers_are_one_daemon_through_deaths_and_changes(testhost, workers):
    with testhost.client() as client:
        ids = [client.create("python", ttl=3600).id]
    testhost.restart("workers = 2")
    with one_on_each(testhost) as (one, other), ThreadPoolExecutor() as pool:
        made = [client.create("python", ttl=3600, network=["192.0.2.2:80"]) for client in (one, other)]
        assert {worker_of(box.id) for box in made} == {1, 2}
        made[0].write("note", b"kept")
        (child,) = other.get(made[0].id).fork(1)
        assert child.read("note") == b"kept"
        ids += [box.id for box in (*made, child)]
        infos = [one.get(it).info for it in ids]
        assert len({info.uid for info in infos}) == len({info.cgroup for info in infos}) == len(ids)
        for info in infos:
            assert info.cgroup.endswith(testhost.run(f"cut -d: -f3 /proc/{info.pid}/cgroup").strip())
        scores = testhost.run(
            "for pid in $(pgrep -f -- '--worke[r]$'); do cat /proc/$pid/oom_score_adj; done"
        )
        assert scores.split() == ["-1000"] * 2, "a launcher's death would lose its sandboxes"

        script = "echo x >>once; until test -e go; do sleep 0.5; done; cat once"
        running = [pool.submit(box.exec, script, timeout=600) for box in made]
        wait_for(lambda: all(box.exec("test -e once").ok for box in made))
        testhost.run(f"kill -KILL $({list_workers(testhost.pids()[0])})")
        for box in made:
            box.write("go", b"")
        assert [it.result().stdout for it in running] == [b"x\n"] * 2

        wait_for(lambda: one.status().probes.state == "on", "the probes", timeout=300, step=1)
        for box in made:
            wait_for(lambda box=box: not box.exec("true").timing_partial, "the probes to reach its worker")

    testhost.restart("workers = 1")
    with testhost.client() as client:
        assert (client.status().workers, client.status().leased) == (1, len(ids))
        assert all(client.get(it).exec("true").ok for it in ids)
        assert client.run("echo new").stdout == b"new\n"
