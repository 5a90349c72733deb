"""A daemon of several processes is one daemon to its users. Connections go to the workers in turn."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from sandboxd import Conflict, HostOverloaded, LimitExceeded, SandboxInfo, SandboxLost, SandboxNotFound
from sandboxd.client import calls
from sandboxd.model.ids import worker_of
from tests.release.release import ReleaseDaemon
from tests.support.local import ADMIN_TOKEN
from tests.support.memory.daemon import MemoryDaemon
from tests.support.waiting import wait_for, wait_for_full_pool
from tests.support.workers import one_on_each, worker_processes

TWO = "workers = 2\n"


def keyed(key, **fields):
    return calls.Call("POST", "/v1/sandboxes", SandboxInfo, calls.encode({"idempotency_key": key, **fields}))


@pytest.fixture(scope="module")
def _shared():
    with MemoryDaemon(TWO) as daemon:
        yield daemon


@pytest.fixture
def daemon(_shared):
    yield _shared
    with _shared.client() as client:
        for box in client.list():
            box.destroy()
        wait_for(lambda: not any(node.leased for node in client.status().nodes), "all room to come back")
    _shared.configure(TWO)


def test_any_worker_answers_for_every_sandbox(daemon):
    with one_on_each(daemon) as (one, other):
        before = one.status().counters["commands"]
        boxes = [client.create("python", labels={"run": "a"}) for client in (one, other)]
        assert {worker_of(box.id) for box in boxes} == {1, 2}
        other.get(boxes[0].id).write("note", b"from the other")
        assert boxes[0].exec("cat note").stdout == b"from the other"
        assert one.get(boxes[1].id).exec("echo hi").stdout == b"hi\n"

        status = other.status()
        assert (status.workers, status.leased, status.counters["commands"]) == (2, 2, before + 2)
        assert [box.id for box in one.list()] == [box.id for box in boxes]
        assert one.why(labels={"run": "a"}).count == 4
        assert other.why(sandbox=boxes[0].id).count == 2
        text = requests.get(
            f"{daemon.tcp_url}/metrics", headers={"Authorization": f"Bearer {ADMIN_TOKEN}"}
        ).text
        assert f'sandboxd_events_total{{event="commands"}} {before + 2}.0' in text
        for _ in range(2):
            assert requests.get(f"{daemon.tcp_url}/v1/sandboxes/{boxes[0].id}").status_code == 401

        one.get(boxes[1].id).destroy()
        with pytest.raises(SandboxNotFound, match="destroyed"):
            boxes[1].exec("true")


def test_limits_are_the_hosts_and_a_group_is_admitted_whole(daemon):
    daemon.configure(TWO + "density = 3")
    with one_on_each(daemon) as (one, other), ThreadPoolExecutor() as pool:
        first, second, third = one.create_group("python", 3)
        with pytest.raises(HostOverloaded):
            other.create("python", timeout=0)
        with pytest.raises(LimitExceeded):
            other.create_group("python", 4)
        pair = pool.submit(other.create_group, "python", 2)
        wait_for(lambda: one.status().queued == 2)
        first.destroy()
        assert ((status := one.status()).leased, status.queued) == (2, 2)
        second.destroy()
        assert {worker_of(box.id) for box in pair.result()} == {3 - worker_of(third.id)}


def test_a_resend_finds_its_sandbox_from_any_worker(daemon):
    create = keyed("once")
    with one_on_each(daemon) as clients, ThreadPoolExecutor() as pool:
        (sandbox_id,) = {info.id for info in pool.map(lambda client: client._send(create), clients * 4)}
        for client in clients:
            with pytest.raises(Conflict, match="different request"):
                client._send(keyed("once", env={"A": "b"}))
        assert clients[0].status().leased == 1
        clients[0].get(sandbox_id).destroy()
        assert clients[1]._send(create).id != sandbox_id


def test_a_workers_key_cannot_be_used_again_for_a_checkpoints_copy(daemon):
    with daemon.client() as client:
        client.get(client._send(keyed("taken")).id).checkpoint("any")
        with pytest.raises(Conflict, match="different request"):
            client._send(keyed("taken", checkpoint="any"))
        client.remove_checkpoint("any")


def test_saved_sandboxes_are_the_hosts(daemon):
    with one_on_each(daemon) as (one, other):
        box = one.create("python")
        box.write("note", b"kept")
        for _ in range(2):  # the second time, its worker must not go by what it remembers
            other.get(box.id).checkpoint("saved")
            with pytest.raises(Conflict):
                other.create("python").checkpoint("saved")
            assert other.create(checkpoint="saved").read("note") == b"kept"
            one.remove_checkpoint("saved")
        (child,) = other.get(box.id).fork(1)
        child.pause()
        one.get(child.id).resume()
        assert child.read("note") == b"kept"


def test_a_workers_death_loses_no_lease_no_key_and_no_room(daemon):
    daemon.configure(TWO + "density = 2")
    creates = [keyed(key) for key in "ab"]
    with one_on_each(daemon) as clients, ThreadPoolExecutor() as pool:
        boxes = [client.get(client._send(it).id) for client, it in zip(clients, creates, strict=True)]
        running = [pool.submit(box.exec, "echo x >>once; sleep 1; cat once") for box in boxes]
        wait_for(lambda: all(box.exec("cat once").stdout for box in boxes))
        for process in worker_processes(daemon):
            process.kill()
        assert [it.result().stdout for it in running] == [b"x\n"] * 2
        for client in clients:
            assert [client._send(it).id for it in creates] == [box.id for box in boxes]
            with pytest.raises(HostOverloaded):
                client.create("python", timeout=0)
        assert clients[0].status().counters["worker_restarts"] == 2
        assert "2 worker_restarts" in daemon.sandboxctl("status", check=True).stdout
        wait_for_full_pool(clients[0])


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=lambda number: number.name)
def test_a_change_in_their_number_loses_nothing(number):
    with MemoryDaemon("workers = 1") as daemon:
        commands, paused = {}, []
        for count, then in ((1, 3), (3, 2), (2, 1)):
            with one_on_each(daemon, count) as clients:
                for client in clients:
                    box = client.create("python")
                    box.write("name", box.id.encode())
                    commands[box.id] = box.start("sleep 600").id
                    paused.append(client.create("python").id)
                    client.get(paused[-1]).pause()
            daemon.write_drop_in(f"workers = {then}")
            daemon.restart(number)
            with one_on_each(daemon, then) as clients:
                for client in clients:
                    assert ((status := client.status()).workers, status.leased) == (then, len(commands))
                    assert sum(node.leased for node in status.nodes) == len(commands)
                    for sandbox_id, command in commands.items():
                        assert client.get(sandbox_id).read("name") == sandbox_id.encode()
                        assert [it.id for it in client.get(sandbox_id).commands()] == [command]
                    assert {client.get(it).info.state for it in paused} == {"paused"}
        with daemon.client() as client:
            for sandbox_id in commands:
                client.get(sandbox_id).destroy()
        daemon.restart(number)
        assert not worker_processes(daemon)
        assert not psutil.Process(daemon.holder.pid).children(), "their launchers have ended"
        with daemon.client() as client:
            for sandbox_id in paused:
                client.get(sandbox_id).resume()
                assert client.get(sandbox_id).exec("echo back").stdout == b"back\n"


@pytest.mark.long
def test_workers_take_over_from_the_first_release_under_its_holder():
    with ReleaseDaemon() as daemon:
        with daemon.client() as client:
            create = keyed("old")
            ids = [client._send(create).id, *(box.id for box in client.create_group("python", 3))]
            script = "echo x >>once; until test -e go; do sleep 0.1; done; cat once"
            command = client.get(ids[0]).start(script).id
        daemon.write_drop_in(TWO)
        daemon.upgrade()
        with one_on_each(daemon) as clients:
            clients[0].get(ids[0]).write("go", b"")
            for client in clients:
                assert client._send(create).id == ids[0]
                assert client._send(calls.execute(ids[0], command, script, {})).stdout == b"x\n"
                assert all(client.get(it).exec("true").ok for it in ids)
                assert client.run("echo new").stdout == b"new\n"


@pytest.mark.long
def test_the_end_of_a_workers_launcher_costs_only_its_sandboxes(start_daemon):
    daemon = start_daemon(TWO)
    with one_on_each(daemon) as clients:
        doomed, spared = (client.create("python") for client in clients)
        psutil.Process(doomed.info.pid).parent().kill()
        wait_for(lambda: clients[1].status().counters["worker_restarts"])
        with pytest.raises(SandboxLost):
            doomed.exec("true")
        assert spared.exec("true").ok
    with one_on_each(daemon) as clients:
        assert all(client.run("true").ok for client in clients)
        assert sum(node.leased for node in clients[0].status().nodes) <= 2
