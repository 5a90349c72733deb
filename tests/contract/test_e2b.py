"""E2B's front, through its unmodified SDK."""

import asyncio
import io
import os

import e2b
import pytest
from e2b import AsyncSandbox, FileType, PtySize, Sandbox

from tests.support.fronts import point_clients_at
from tests.support.waiting import wait_for


@pytest.fixture(scope="module", autouse=True)
def _pointed(daemon, client):
    if os.geteuid() and client.status().backend == "bubblewrap":
        pytest.skip("only a root daemon gives bubblewrap E2B's `user`; Firecracker runs these tests")
    with pytest.MonkeyPatch.context() as monkeypatch:
        point_clients_at(daemon, monkeypatch)
        yield


@pytest.fixture(scope="module")
def _made(_pointed):
    made = []
    yield made
    for sandbox in made:
        sandbox.kill()


@pytest.fixture
def sandbox(_made):
    """One for the whole module, since each takes the emulator seconds."""
    if not (_made and _made[-1].is_running()):
        options = {"envs": {"A": "sandbox", "B": "sandbox"}, "metadata": {"k é": "a&b=c %41"}}
        _made.append(Sandbox.create(timeout=3600, allow_internet_access=False, **options))
    return _made[-1]


def until(handle, wanted):
    seen = b""
    for stdout, _, pty in handle:
        if wanted in (seen := seen + (pty or (stdout or "").encode())):
            return
    raise AssertionError(f"{wanted} is not in {seen}")


def test_info_list_connect_and_timeout(sandbox):
    info = Sandbox.connect(sandbox.sandbox_id, timeout=10).get_info()
    assert (info.template_id, info.metadata, info.memory_mb) == ("base", {"k é": "a&b=c %41"}, 256)
    assert (info.end_at - info.started_at).total_seconds() >= 3599, "a connect never shortens a life"
    sandbox.set_timeout(7200)
    (listed,) = Sandbox.list(e2b.SandboxQuery(metadata=info.metadata)).next_items()
    assert listed.sandbox_id == sandbox.sandbox_id and listed.end_at > info.end_at
    assert sandbox.is_running()


def test_a_command_has_its_user_folder_and_environment(sandbox):
    lines = []
    result = sandbox.commands.run(
        "echo $USER $PWD $A $B é; echo err >&2", envs={"B": "own"}, on_stdout=lines.append
    )
    assert (result.stdout, result.stderr) == ("user /home/user sandbox own é\n", "err\n")
    assert "".join(lines) == result.stdout
    with pytest.raises(e2b.CommandExitException) as failure:
        sandbox.commands.run("echo $UID $PWD; exit 3", user="root", cwd="/etc")
    assert (failure.value.exit_code, failure.value.stdout) == (3, "0 /etc\n")
    for bad in ({"cwd": "/nowhere"}, {"user": "nobody-here"}):
        with pytest.raises(e2b.InvalidArgumentException, match=next(iter(bad.values()))):
            sandbox.commands.run("true", **bad)


def test_a_command_of_a_user_that_the_code_removed_fails(sandbox):
    sandbox.commands.run("echo gone:x:7:7::/: >>/etc/passwd; sed -i /^gone:/d /etc/passwd", user="root")
    with pytest.raises(e2b.CommandExitException, match="cannot run as this user"):
        sandbox.commands.run("true", user="gone", cwd="relative")


def test_a_background_command_takes_stdin_and_outlives_its_stream(sandbox):
    first = sandbox.commands.run("echo pid $$.; cat; exit 0", background=True, stdin=True)
    until(first, f"pid {first.pid}.".encode())
    first.disconnect()
    assert [(it.pid, it.cmd) for it in sandbox.commands.list()] == [(first.pid, "/bin/bash")]
    again = sandbox.commands.connect(first.pid)
    again.send_stdin("one ")
    sandbox.commands.stream_input(first.pid, ["two ", b"three"])
    again.close_stdin()
    assert again.wait().stdout == "one two three"
    with pytest.raises(e2b.NotFoundException):
        sandbox.commands.connect(first.pid)


def test_a_kill_and_a_time_out_end_a_command(sandbox):
    sleeper = sandbox.commands.run("sleep 600", background=True)
    with pytest.raises(e2b.InvalidArgumentException, match="stdin=True"):
        sleeper.send_stdin("x")
    assert sleeper.kill()
    with pytest.raises(e2b.CommandExitException, match="-1"):
        sleeper.wait()
    assert not sleeper.kill()
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 600", timeout=0.5)
    wait_for(lambda: not sandbox.commands.list())


def test_a_terminal_resizes_and_reconnects(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=30, cols=90))
    sandbox.pty.send_stdin(terminal.pid, b"stty size\n")
    until(terminal, b"30 90")
    terminal.disconnect()
    again = sandbox.pty.connect(terminal.pid)
    sandbox.pty.resize(terminal.pid, PtySize(rows=40, cols=100))
    sandbox.pty.stream_input(terminal.pid, [b"stty size\n"])
    until(again, b"40 100")
    assert sandbox.pty.kill(terminal.pid)
    with pytest.raises(e2b.CommandExitException):
        again.wait()


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}])
def test_a_file_comes_back_as_it_went(sandbox, options):
    data = os.urandom(1000) * 700
    assert sandbox.files.write("deep/er/data", io.BytesIO(data), **options).path == "/home/user/deep/er/data"
    assert b"".join(sandbox.files.read("~/deep/er/data", format="stream")) == data


def test_file_calls(sandbox):
    files, odd = sandbox.files, '/tmp/t/a "b\\\n-é'
    written = files.write_files([{"path": odd, "data": "é"}, {"path": "/tmp/t/d/empty", "data": b""}])
    assert [it.path for it in written] == [odd, "/tmp/t/d/empty"] and files.read(odd) == "é"
    sandbox.commands.run("ln -s d /tmp/t/link")
    assert [(it.path, it.type, it.symlink_target_type) for it in files.list("/tmp/t", depth=2)] == [
        (odd, FileType.FILE, None),
        ("/tmp/t/d", FileType.DIR, None),
        ("/tmp/t/d/empty", FileType.FILE, None),
        ("/tmp/t/link", FileType.SYMLINK, FileType.DIR),
    ]
    moved = files.rename(odd, "new/name")
    assert (moved.path, moved.size, moved.owner, moved.mode) == ("/home/user/new/name", 2, "user", 0o644)
    assert files.make_dir("/tmp/t/x/y") and not files.make_dir("/tmp/t/x")
    assert files.get_info("/tmp/t/x").owner == "user"
    files.remove("/tmp/t")
    assert not files.exists("/tmp/t")
    for call in (files.read, files.list):
        with pytest.raises(e2b.FileNotFoundException):
            call("/tmp/t")
    with pytest.raises(e2b.InvalidArgumentException, match="directory"):
        files.read("/tmp")


def test_links_and_modes_are_told_as_e2b_tells_them(sandbox):
    script = "mkdir -m 1750 l l/d; cd l; ln -s d one; ln -s ./one two; ln -s gone dangling; touch -d @1.25 d"
    sandbox.commands.run(script)
    entries = sandbox.files.list("l")
    assert [(it.name, it.symlink_target, it.mode, it.permissions) for it in entries] == [
        ("d", None, 0o750, "dtrwxr-x---"),
        ("dangling", "/home/user/l/dangling", 0, "Lrwxrwxrwx"),
        ("one", "/home/user/l/d", 0o750, "Lrwxrwxrwx"),
        ("two", "/home/user/l/d", 0o750, "Lrwxrwxrwx"),
    ]
    assert entries[0].modified_time.timestamp() == 1.25
    assert sandbox.files.exists("l/dangling") and sandbox.files.list("l/two") == []
    sandbox.files.remove("l/two")
    assert sandbox.files.exists("l/d")


def test_metadata_stay_with_a_file_until_it_is_written_again(sandbox):
    files = sandbox.files
    assert files.write("meta/a", "x", metadata={"Step": "1 =", "b": ""}).metadata == {"step": "1 =", "b": ""}
    assert (
        files.rename("meta/a", "meta/b").metadata
        == files.list("meta")[0].metadata
        == {"step": "1 =", "b": ""}
    )
    with pytest.raises(e2b.InvalidArgumentException, match="4096"):
        files.write("meta/b", "lost", metadata={"a": "x" * 4096})
    assert files.read("meta/b") == "x"
    files.write("meta/b", "y")
    assert files.get_info("meta/b").metadata is None


def test_a_watcher_has_every_change_by_the_time_it_is_asked(sandbox):
    files = sandbox.files
    files.make_dir("w/old")
    deep, shallow = files.watch_dir("w", recursive=True, include_entry=True), files.watch_dir("w")

    def seen(watcher):
        return [f"{event.type.value} {event.name}" for event in watcher.get_new_events()]

    files.write("w/a", "1")
    files.write("w/a", "2")
    assert seen(shallow) == seen(deep) == ["create a", "chmod a", "write a", "chmod a", "write a"]
    files.rename("w/old", "w/new")
    assert seen(shallow) == seen(deep) == ["rename old", "create new"]
    sandbox.commands.run("mkdir -p w/new/x/y; echo 12 >w/new/x/y/z; rm w/a")
    assert seen(shallow) == ["remove a"]
    events = {(event.type.value, event.name): event.entry for event in deep.get_new_events()}
    assert events["write", "new/x/y/z"].size == 3 and events["remove", "a"] is None
    deep.stop(), shallow.stop()
    for path, error in (
        ("nowhere", e2b.FileNotFoundException),
        ("w/new/x/y/z", e2b.InvalidArgumentException),
    ):
        with pytest.raises(error):
            files.watch_dir(path)


async def test_the_async_sdk_hears_of_changes(sandbox):
    same, events = await AsyncSandbox.connect(sandbox.sandbox_id), asyncio.Queue()
    watcher = await same.files.watch_dir("/tmp", events.put_nowait)
    await same.files.make_dir("/tmp/heard")
    event = await events.get()
    assert (event.type.value, event.name) == ("create", "heard")
    await watcher.stop()


@pytest.mark.long_in_host
def test_metrics_follow_what_the_sandbox_uses(sandbox):
    before = sandbox.get_metrics()[-1]
    script = (
        "head -c 8M /dev/zero >big; x=$(head -c 20M /dev/zero | tr '\\0' x); echo ready; while :; do :; done"
    )
    busy = sandbox.commands.run(script, background=True)
    until(busy, b"ready")
    *earlier, after = wait_for(
        lambda: (
            (all := sandbox.get_metrics())[-1].timestamp > before.timestamp
            and all[-1].mem_used > before.mem_used + (15 << 20)
            and all
        )
    )
    busy.kill()
    assert earlier[0] == before and (after.cpu_count, after.mem_total) == (1, 256 << 20)
    assert (
        0 < after.cpu_used_pct <= 100 and before.disk_used + (8 << 20) <= after.disk_used < after.disk_total
    )
    assert sandbox.get_metrics(end=before.timestamp) == [before]


async def test_the_async_sdk_and_the_end_of_a_sandbox(sandbox):
    same = await AsyncSandbox.connect(sandbox.sandbox_id)
    await same.files.write("async", "x" * 600_000)
    assert (await same.commands.run("cat async")).stdout == await same.files.read("async") == "x" * 600_000
    sleeper = await same.commands.run("sleep 600", background=True)
    assert await same.kill() and not await same.kill() and not await same.is_running()
    with pytest.raises(e2b.SandboxNotRunningException):
        await sleeper.wait()
    with pytest.raises(e2b.SandboxNotRunningException):
        await same.files.read("async")
    with pytest.raises(e2b.SandboxNotFoundException):
        await AsyncSandbox.connect(sandbox.sandbox_id)
