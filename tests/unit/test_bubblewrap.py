"""The bubblewrap backend, with real namespaces and a private launcher."""

import io
import os
import shutil
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from sandboxd.backends.base import Root
from sandboxd.backends.bubblewrap.backend import BubblewrapBackend
from sandboxd.backends.bubblewrap.command import SOCKET_NAME, bubblewrap_command
from sandboxd.errors import HostError
from sandboxd.guestlink import GuestLink, dial_unix, read_changes
from sandboxd.host.launcher.client import HOLDER_VARIABLE, open_launcher
from tests.unit import agent_rig
from tests.unit.agent_rig import AGENT, RECIPE, launch, out, pieces, read_file, run

rig, link = agent_rig.rig, agent_rig.link


def python(code):
    return ["python3", "-c", code]


async def test_sandboxes_share_nothing(rig):
    first, second = (await rig.start()).link, (await rig.start()).link
    await out(first, "touch /tmp/f /dev/shm/f; rm /etc/passwd; mount -t tmpfs marker /mnt; sleep 600 &")
    for other in (second, (await rig.start()).link):
        await out(other, "test ! -e /tmp/f -a ! -e /dev/shm/f -a -e /etc/passwd")
        await out(other, "! grep marker /proc/mounts && ! pgrep -x sleep")
    for kind in ("net", "ipc", "uts", "mnt", "pid", "user"):
        path = f"/proc/self/ns/{kind}"
        seen = {
            os.readlink(path),
            await out(first, ["readlink", path]),
            await out(second, ["readlink", path]),
        }
        assert len(seen) == 3


async def test_a_sandbox_has_none_of_the_hosts_files_network_or_root(rig, link):
    await out(link, ["test", "!", "-e", str(rig.site.config.store), "-a", "!", "-e", "/link"])
    assert await out(link, "ip -o link show up | cut -d: -f2") == "lo"
    assert await out(link, "id -u") == "0"
    inside, outside, _ = (await out(link, "cat /proc/self/uid_map")).split()
    assert inside == "0" and outside != "0"


async def test_destroying_leaves_no_process_and_no_file(rig):
    machine = await rig.start()
    await out(machine.link, "setsid sleep 600 &")
    family = psutil.Process(machine.process.pid).children(recursive=True)
    assert len(family) == 2
    assert rig.backend.leftovers() == [machine.process.name]
    await rig.destroy(machine.process.name)
    assert not rig.backend.leftovers()
    assert not family[1].is_running()


async def test_a_new_daemon_finds_the_sandbox_and_its_running_command(rig, monkeypatch, tmp_path):
    old = await rig.start()
    command = launch("echo >>runs; echo before; cat; wc -l <runs", keep_stdin=True)
    await old.link.start("c", command)
    old.link.close()

    monkeypatch.setenv(HOLDER_VARIABLE, str(tmp_path / "launcher.sock"))
    async with open_launcher(tmp_path, []) as launcher:
        backend = BubblewrapBackend(replace(rig.site, launcher=launcher))
        assert backend.leftovers() == [old.process.name]
        new = backend.attach(launcher.children[old.process.name])
        await new.link.start("c", command)
        await new.link.write_stdin("c", b"after\n", close=True)
        assert (await new.link.wait("c")).stdout == b"before\nafter\n1\n"
        new.link.close()


async def test_a_memory_hog_is_killed_and_its_neighbour_is_not(link):
    await link.start("neighbour", launch(["cat"], keep_stdin=True))
    hog = f"import time; x = b'x' * {RECIPE.memory * 3 // 2}; time.sleep(600)"
    ended = (await run(link, python(hog), backstop=60)).exit
    assert (ended.oom_killed, ended.killed, ended.exit_code) == (True, False, 137)
    await link.write_stdin("neighbour", b"", close=True)
    neighbour = (await link.wait("neighbour")).exit
    assert (neighbour.oom_killed, neighbour.exit_code) == (False, 0)


async def test_memory_that_forks_and_vforks_share_counts_once(link):
    # The spawned child blocks on opening the FIFO, between its vfork and its exec.
    code = f"""if True:
        import os, time
        x = b'x' * {RECIPE.memory * 2 // 3}
        if not os.fork():
            time.sleep(0.3)
            os._exit(0)
        os.wait()
        os.mkfifo('fifo')
        os.system('(sleep 0.3; : >fifo) &')
        os.posix_spawn('/bin/true', ['true'], {{}}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'fifo', 0, 0)])
    """
    ended = (await run(link, python(code))).exit
    assert (ended.exit_code, ended.oom_killed) == (0, False)


async def test_processes_are_limited_in_each_sandbox_apart(rig):
    config = rig.site.config
    rig.site.config = replace(config, limits=replace(config.limits, pids=64))
    first, second = (await rig.start()).link, (await rig.start()).link
    crowd = "for n in $(seq {}); do sleep 600 & done"
    assert b"fork" in (await run(first, crowd.format(100))).stderr
    assert await out(first, ["echo", "still starts"]) == "still starts"
    await out(second, crowd.format(40))


async def test_a_full_disk_fails_only_the_write(link):
    assert b"No space left" in (await run(link, "cat /dev/zero >big")).stderr
    assert int(await out(link, "stat -c %s big")) <= RECIPE.disk
    await out(link, "rm big; echo again >small")


async def test_a_missing_agent_is_named(rig):
    with pytest.raises(HostError, match="no guest agent at /gone"):
        BubblewrapBackend(replace(rig.site, config=replace(rig.site.config, agent=Path("/gone"))))


async def test_an_ordinary_user_can_run_one_on_an_empty_image(rig):
    uid = None if os.geteuid() else 65534
    # pytest's own folders are closed to other users.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "root").mkdir()
        for path in (folder / "agent", folder / "root/program"):
            shutil.copy(AGENT, path)
        for path in (folder, *folder.rglob("*")) if uid else ():
            os.chown(path, uid, uid)
        argv = bubblewrap_command(
            shutil.which("bwrap"), folder / "agent", Root((folder / "root",)), folder, RECIPE, 64, None
        )
        process = await rig.site.launcher.spawn("plain", argv, uid=uid)
        link = GuestLink(dial_unix(str(folder / SOCKET_NAME)), patience=30)
        await link.prepare("plain", "/workspace")
        await link.write_file("/workspace/f", pieces(b"data"))
        assert await read_file(link, "/workspace/f") == b"data"
        assert b"runs as PID 1" in (await run(link, ["/program"])).stderr
        layer = io.BytesIO(b"".join([piece async for piece in read_changes(link)]))
        with tarfile.open(fileobj=layer) as archive:
            file = archive.getmember("workspace/f")
            assert (file.uid, archive.extractfile(file).read()) == (0, b"data")
            assert "program" not in archive.getnames()
            assert not any("xattr" in key for member in archive for key in member.pax_headers)
        link.close()
        await process.stop()
