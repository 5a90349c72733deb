"""Containers through the `docker` CLI and docker-py, on both backends."""

import hashlib
import io
import os
import random
import subprocess
import tarfile
import time

import pytest
from docker.errors import APIError, NotFound

from tests.support.docker import Docker
from tests.support.images import entry, folder, symlink, tar
from tests.support.local import LocalDaemon
from tests.support.waiting import wait_for

DATA = random.Random(1).randbytes(700_000)
#: On Firecracker, only `make test-docker` runs it.
LONG_THERE = pytest.mark.parametrize(
    "daemon",
    ["bubblewrap", pytest.param("firecracker", marks=[pytest.mark.host, pytest.mark.long])],
    indirect=True,
    scope="session",
)


@pytest.fixture
def docker(daemon):
    with Docker(daemon.docker_host) as clients:
        yield clients
        for it in clients.py.api.containers(all=True):
            clients.py.api.remove_container(it["Id"], force=True)


@pytest.fixture
def idle(docker):
    return docker.py.containers.run("python", ["sleep", "600"], detach=True, network_mode="none")


def test_an_attached_run_has_its_streams_and_exit_code(docker):
    script = 'cat; echo "$PWD $A" >&2; exit 3'
    done = docker.run(
        "run", "--rm", "-i", "-w", "/new/dir", "-e", "A=b", "python", "sh", "-c", script, stdin=DATA
    )
    assert (done.returncode, done.stderr, done.stdout == DATA) == (3, b"/new/dir b\n", True)
    assert docker("ps", "--all", "--quiet") == ""


@LONG_THERE
def test_a_stopped_container_keeps_its_files_and_logs_and_starts_again(docker, tmp_path):
    script = "echo run >>/tmp/runs; echo out; echo err >&2; setsid sleep 600 & wc -l </tmp/runs; exit 7"
    name = docker("run", "-d", "--name", "job", "--network", "none", "python", "sh", "-c", script)
    assert docker("wait", "job") == "7"
    logs = docker.run("logs", name[:12])
    assert (logs.stdout, logs.stderr) == (b"out\n1\n", b"err\n")
    docker("cp", "job:/tmp/runs", tmp_path)
    assert (tmp_path / "runs").read_text() == "run\n"
    assert "is not running" in docker.fails("exec", "job", "true")
    again = docker.run("start", "--attach", "job")
    assert (again.returncode, again.stdout) == (7, b"out\n2\n")
    assert list(docker.py.api.logs("job", stderr=False, stream=True, tail=10)) == [
        b"out\n",
        b"1\n",
        b"out\n",
        b"2\n",
    ]


@LONG_THERE
def test_exec_has_stdin_a_terminal_and_an_exit_code(docker, idle):
    done = docker.run("exec", "-i", "-w", "/tmp", idle.id, "sh", "-c", "cat; pwd >&2; exit 5", stdin=DATA)
    assert (done.returncode, done.stderr, done.stdout == DATA) == (5, b"/tmp\n", True)
    assert docker("exec", "-i", idle.id, "head", "-c", "1", stdin=b"x" * 3_000_000) == "x"
    assert idle.exec_run("sh -c 'test -t 1 && echo $A'", tty=True, environment={"A": "b"}) == (0, b"b\r\n")
    assert idle.exec_run("sh -c 'echo 1; echo 2 >&2; kill -9 $$'", demux=True) == (137, (b"1\n", b"2\n"))
    refused = docker.run("exec", "-u", "nobody-here", idle.id, "true")
    assert refused.returncode == 126 and b"no user 'nobody-here'" in refused.stderr


@LONG_THERE
def test_the_pid_of_an_exec_is_the_one_to_kill_from_inside(docker, idle):
    api = docker.py.api
    made = api.exec_create(idle.id, ["sh", "-c", "echo up; exec sleep 600"])
    stream = api.exec_start(made, stream=True)
    assert next(stream) == b"up\n"
    state = api.exec_inspect(made)
    assert (state["Running"], state["ExitCode"]) == (True, None)
    assert idle.exec_run(["sh", "-c", f"kill {state['Pid']}"]).exit_code == 0
    assert list(stream) == [] and api.exec_inspect(made)["ExitCode"] == 143
    stream.close()


@LONG_THERE
def test_stop_waits_and_then_kills_everything(docker):
    script = "trap 'echo asked' TERM; echo up; while :; do sleep 0.1; done 2>/dev/null"
    it = docker.py.containers.run("python", ["sh", "-c", script], detach=True, network_mode="none")
    wait_for(it.logs)
    beside = docker.spawn("exec", it.id, "sh", "-c", "echo up; exec sleep 600", stdout=subprocess.PIPE)
    assert beside.stdout.readline() == b"up\n"
    it.stop(timeout=1)
    assert it.wait()["StatusCode"] == 137 and it.logs() == b"up\nasked\n"
    assert beside.communicate(timeout=60)[0] == b"" and beside.returncode == 137


@LONG_THERE
def test_a_paused_container_stands_still_and_its_files_can_be_read(docker):
    script = "while :; do echo >>/tmp/ticks; sleep 0.02; done"
    it = docker.py.containers.run("python", ["sh", "-c", f"echo >/tmp/ticks; echo up; {script}"], detach=True)

    def ticks():
        pieces, status = it.get_archive("/tmp/ticks")
        return b"".join(pieces) and status["size"]

    wait_for(it.logs)
    it.pause()
    before = ticks()
    time.sleep(0.2)
    assert ticks() == before
    assert "is paused" in docker.fails("exec", it.id, "true")
    it.unpause()
    wait_for(lambda: ticks() > before)


def test_archives_go_in_and_out_without_the_images_tar(docker, idle, tmp_path):
    assert idle.exec_run("sh -c 'rm -f /bin/tar /usr/bin/tar'").exit_code == 0
    given = tar(folder("d", mode=0o750), entry("d/data", DATA, mtime=1234), symlink("d/link", "data"))
    assert idle.put_archive("/tmp", given)
    assert idle.exec_run("sha256sum /tmp/d/link").output[:64].decode() == hashlib.sha256(DATA).hexdigest()
    pieces, status = idle.get_archive("/tmp/d")
    with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as got:
        assert got.getnames() == ["d", "d/data", "d/link"] and got.getmember("d/data").mtime == 1234
    assert (status["name"], status["mode"]) == ("d", 1 << 31 | 0o750)
    docker("cp", f"{idle.id}:/tmp/d/.", tmp_path / "out")
    docker("cp", "-L", f"{idle.id}:/tmp/d/link", tmp_path / "followed")
    assert (tmp_path / "out/data").read_bytes() == (tmp_path / "followed").read_bytes() == DATA
    docker("cp", tmp_path / "followed", f"{idle.id}:/tmp/renamed")
    assert idle.exec_run("cmp /tmp/renamed /tmp/d/data").exit_code == 0
    with pytest.raises(NotFound, match="Could not find the file /nowhere"):
        idle.put_archive("/nowhere", given)
    with pytest.raises(APIError, match="not a tar archive"):
        idle.put_archive("/tmp", b"text" * 500)


@LONG_THERE
def test_a_published_port_carries_traffic_until_the_container_stops(docker, daemon):
    server = ["python3", "-m", "http.server", "--directory", "/tmp", "8000"]
    it = docker.py.containers.create("python", server, ports={8000: None}, network_mode="none")
    it.put_archive("/tmp", tar(entry("data", DATA)))
    it.start()
    address = docker("port", it.id, "8000")
    assert address.startswith("127.0.0.1:")
    # On the daemon's machine, whose loopback it is.
    fetch = f"""python3 -c '
import hashlib, urllib.request as r
try: print(hashlib.sha256(r.build_opener(r.ProxyHandler({{}})).open("http://{address}/data").read()).hexdigest())
except OSError as error: print(error)'"""
    wait_for(lambda: daemon.run(fetch).strip() == hashlib.sha256(DATA).hexdigest(), step=0.2)
    assert "already allocated" in docker.fails("run", "--rm", "-p", f"{address}:80", "python", "true")
    it.kill()
    assert "refused" in daemon.run(fetch)


@LONG_THERE
def test_commands_and_copies_have_the_containers_user(docker, daemon):
    if isinstance(daemon, LocalDaemon) and os.geteuid():
        pytest.skip("only a root daemon's sandboxes have other users")
    it = docker.py.containers.run("python", ["sh", "-c", "id -u; exec sleep 600"], detach=True, user="7:8")
    assert wait_for(it.logs) == b"7\n"
    assert [it.exec_run("id -u", user=user).output for user in ("", "root")] == [b"7\n", b"0\n"]
    it.put_archive("/tmp", tar(entry("kept", uid=5, gid=6)))
    docker("cp", "--archive", "-", f"{it.id}:/tmp", stdin=tar(entry("given", uid=5, gid=6)))
    assert docker("exec", it.id, "stat", "-c", "%u:%g", "/tmp/kept", "/tmp/given") == "5:6\n7:8"


@LONG_THERE
def test_limits_are_the_sandboxs_size(docker, client):
    hog = ["python3", "-c", "bytearray(b'x') * (400 << 20); import time; time.sleep(600)"]
    it = docker.py.containers.run("python", hog, detach=True, mem_limit="160m", nano_cpus=15 * 10**8)
    (box,) = client.list({"docker.name": it.name})
    assert (box.info.memory, box.info.vcpus) == (160 << 20, 2)
    assert it.wait()["StatusCode"] == 137 and docker("inspect", "-f", "{{.State.OOMKilled}}", it.id) == "true"
