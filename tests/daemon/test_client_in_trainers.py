"""The clients across forks, pickles, event loops and cancels."""

import asyncio
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from sandboxd import AsyncClient, Client, Sandbox
from tests.support.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def client(local_daemon):
    with local_daemon.client() as client:
        yield client


def in_a_fork(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_fork_may_come_while_the_renewer_holds_its_lock(client):
    held, release = threading.Event(), threading.Event()

    def hold():
        with client._renewer.of(box.id)._changed:
            held.set()
            release.wait()

    def work():
        box.renew()
        with box:
            assert box.exec("true").ok
        client.close()

    with client.create() as box:
        threading.Thread(target=hold).start()
        held.wait()
        try:
            in_a_fork(work)
        finally:
            release.set()


def test_a_fork_has_its_own_connections_and_leaves_its_parent_s_alone(local_daemon):
    clients = [AsyncClient(local_daemon.url)]

    def work():
        assert asyncio.run(clients[0].run("echo child")).stdout == b"child\n"
        clients.clear()
        gc.collect()

    async def main():
        await clients[0].status()
        await asyncio.to_thread(in_a_fork, work)
        # A create is not sent again for an hour, so it would show a connection that has gone deaf.
        async with asyncio.timeout(60), clients[0].create() as box:
            assert (await box.exec("echo parent")).stdout == b"parent\n"

    asyncio.run(main())


def test_every_handle_works_in_another_process(client, monkeypatch):
    monkeypatch.setenv("SANDBOXD_URL", "unix:///nowhere")
    spawn = multiprocessing.get_context("spawn")
    with client.create_group("python", 2) as group, ProcessPoolExecutor(1, spawn) as pool:
        assert pool.submit(client.run, "echo 1").result().stdout == b"1\n"
        assert pool.submit(Sandbox.exec, group[0], "echo 2").result().stdout == b"2\n"
        assert pool.submit(group[1].start("echo 3").wait).result().stdout == b"3\n"
        assert [box.refresh().id for box in pool.submit(max, [group]).result()] == [box.id for box in group]


async def test_the_async_handles_pickle_too(local_daemon):
    async with AsyncClient(local_daemon.url) as client, client.create_group("python", 1) as group:
        copy, (box,), job = pickle.loads(pickle.dumps((client, group, await group[0].start("echo 1"))))
        async with copy:
            assert (await job.wait()).stdout == b"1\n"
            assert (await box.exec("echo 2")).stdout == b"2\n"


def test_a_pickled_client_keeps_what_the_environment_gave_it(monkeypatch):
    monkeypatch.setenv("SANDBOXD_URL", "https://here:1")
    monkeypatch.setenv("SANDBOXD_TOKEN", "ours")
    client = Client(retry_for=7, local=True)
    assert client._transport._endpoint.tls_context
    monkeypatch.setenv("SANDBOXD_URL", "there:2")
    monkeypatch.setenv("SANDBOXD_TOKEN", "theirs")
    assert pickle.loads(pickle.dumps(client))._transport._endpoint == client._transport._endpoint


def test_event_loops_share_a_client_at_once(local_daemon):
    client = AsyncClient(local_daemon.url)
    box = asyncio.run(client.create())
    with ThreadPoolExecutor(3) as threads:
        said = threads.map(lambda n: asyncio.run(box.exec(f"echo {n}")).stdout, range(6))
        assert list(map(int, said)) == list(range(6))
    asyncio.run(box.destroy())


def test_loops_that_end_leave_no_connection_and_no_warning(local_daemon):
    code = """
import asyncio, gc, os, sandboxd
client, counts = sandboxd.AsyncClient(), set()
for _ in range(5):
    asyncio.run(client.status())
    counts.add(len(os.listdir("/proc/self/fd")))
assert len(counts) == 1, counts
"""
    ended = subprocess.run([sys.executable, "-Wall", "-c", code], env=local_daemon.env, capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize("count", [1, 2])
async def test_a_create_that_is_cancelled_at_any_point_leaves_nothing(local_daemon, client, count):
    labels = {"cancelled": str(os.getpid())}
    async with AsyncClient(local_daemon.url) as ours:
        await ours.status()
        for turns in range(6):
            task = asyncio.ensure_future(ours.create_group("python", count, labels=labels))
            for _ in range(turns):
                await asyncio.sleep(0)
            client.run("true")  # holds up the loop while the daemon answers
            if task.cancel():
                await asyncio.wait([task])
            else:
                await ours.destroy_all(labels)
    await asyncio.to_thread(wait_for, lambda: not client.list(labels))
