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

from sandboxd import AsyncClient, Case, Client, FileNotFound, Sandbox, SandboxNotFound
from sandboxd.client import calls
from tests.support.scripted import done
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
        in_a_fork(work)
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


@pytest.fixture(params=[Client, AsyncClient])
async def either(request, local_daemon):
    client = request.param(local_daemon.url)
    yield client
    await done(client.close())


async def test_a_directory_goes_in_and_comes_out(either, tmp_path):
    (tmp_path / "project/empty").mkdir(parents=True)
    (tmp_path / "project/run").write_text("#!/bin/sh\necho made >made; ln -s /etc/passwd out")
    (tmp_path / "project/run").chmod(0o755)
    os.mkfifo(tmp_path / "project/pipe")
    box = await done(either.create())
    ((left_out, _),) = await done(box.copy_in(tmp_path / "project"))
    assert left_out == str(tmp_path / "project/pipe")
    assert (await done(box.exec("./run", cwd="project"))).ok
    ((left_out, _),) = await done(box.copy_out("project", tmp_path / "back"))
    await done(box.destroy())
    assert left_out.endswith("out")
    assert sorted(os.listdir(tmp_path / "back")) == ["empty", "made", "run"]
    assert (tmp_path / "back/made").read_text() == "made\n"


async def test_a_cancelled_copy_stops_and_replaces_nothing(local_daemon, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")

    def feed():
        with pytest.raises(BrokenPipeError), pipe.open("wb", buffering=0) as file:
            loop.call_soon_threadsafe(copy.cancel)
            while True:
                file.write(b"x" * 4096)

    async with AsyncClient(local_daemon.url) as client, client.create() as box:
        loop, copy = asyncio.get_running_loop(), asyncio.create_task(box.copy_in(pipe, "file"))
        await asyncio.to_thread(feed)
        assert copy.cancelled()
        assert not (await box.exec("test -e file")).ok


async def test_a_group_is_destroyed_whole_and_twice(either):
    group = await done(either.create_group("python", 2, labels={"test": "group"}))
    await done(group[0].destroy())
    for _ in range(2):
        await done(group.destroy())
        assert await done(either.list({"test": "group"})) == []


def test_the_daemon_can_say_why_a_read_fails(client):
    with client.create() as box:
        box.write("file", bytes(1 << 20))
        assert client._send(calls.read(box.id, "file").checks[-1]) == b""
        with pytest.raises(FileNotFound):
            client._send(calls.read(box.id, "none").checks[-1])


async def test_a_sandbox_that_ends_during_a_read_is_named_as_the_cause(either, client):
    box = await done(either.create())
    await done(box.exec("truncate -s 100M file"))
    pieces = box.read_chunks("file")
    await done(anext(pieces) if isinstance(either, AsyncClient) else next(pieces))
    client.destroy(box.id)
    with pytest.raises(SandboxNotFound, match="destroyed"):
        await done(pieces)


def test_a_lone_surrogate_in_the_code_of_cases_gets_a_verdict(client):
    assert client.run_cases("echo '\ud800'", [Case(expected="?")], language="bash", timeout=60).passed == 1


def test_a_missing_folder_is_not_found_even_where_an_earlier_copy_lies(client, tmp_path):
    (tmp_path / "results").mkdir()
    with client.create() as box, pytest.raises(FileNotFound):
        box.copy_out("results", tmp_path)
