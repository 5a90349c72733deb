"""Docker's front: its addresses, refusals and faults. tests/contract/test_docker.py has the usual life."""

import os
import random
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPResponse

import pytest
from docker import APIClient
from docker.errors import APIError, DockerException, NotFound

from sandboxd.api.docker.create import merged
from sandboxd.api.docker.options import Config, HostConfig
from sandboxd.model.image import ImageConfig
from tests.support.docker import DOCKER_TOKEN, Docker, over_tcp
from tests.support.images import Image, docker_archive, shell_layer
from tests.support.local import ADMIN_TOKEN, free_port
from tests.support.waiting import wait_for
from tests.support.workers import worker_processes


def test_both_clients_agree_on_a_version(docker):
    assert docker("version", "--format", "{{.Server.APIVersion}} {{.Client.APIVersion}}") == "1.44 1.44"
    assert docker("info", "--format", "{{.OSType}} {{.DefaultRuntime}}") == "linux bubblewrap"
    assert docker.py.ping() and docker.py.api.api_version == "1.44"
    with APIClient(docker.address, version="1.99") as newer, pytest.raises(APIError, match="not between"):
        newer.info()


def test_an_unknown_call_is_refused_in_dockers_form(docker):
    assert "sandboxd does not support the Docker call GET /volumes" in docker.fails("volume", "ls")
    assert "no such object: some/name:1" in docker.fails("inspect", "some/name:1").lower()


def test_tcp_takes_only_its_own_token(local_daemon):
    with Docker(over_tcp(local_daemon)) as clients:
        assert "api.tokens.docker" in clients.fails("ps")
        local_daemon.configure(f'api.tokens.docker = "{DOCKER_TOKEN}"')
        try:
            assert clients("info", "--format", "{{.OSType}}") == clients.py.info()["OSType"] == "linux"
            for token in (ADMIN_TOKEN, "-", DOCKER_TOKEN[:-1]):
                with pytest.raises(DockerException, match="the token is wrong"):
                    APIClient(over_tcp(local_daemon, token))
        finally:
            local_daemon.configure("")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("-v /etc:/host", "bind mounts and named volumes (Binds); a sandbox shares no files"),
        ("--mount type=bind,src=/etc,dst=/host", "`docker cp`"),
        ("--device /dev/kvm", "the host's devices"),
        ("--pid host", "shared namespaces (PidMode)"),
        ("--ipc host", "shared namespaces (IpcMode)"),
        ("--network host", "the host's network"),
        ("--tmpfs /run", "tmpfs mounts"),
        ("--read-only", "this option (ReadonlyRootfs)"),
        ("--restart always", "restart policies"),
        ("--security-opt no-new-privileges", "SecurityOpt"),
        ("--health-cmd true", "Healthcheck"),
        ("--platform linux/arm64", "sandboxes are linux/amd64"),
        ("-p 192.0.2.1:8080:80", "publish on 127.0.0.1"),
        ("-p 22:22", "which is root's"),
        ("-p 5353:53/udp", "one TCP port"),
        ("--cpus 33", "vcpus"),
    ],
)
def test_what_would_not_be_honoured_is_refused(docker, options, said):
    assert said in docker.fails("create", *options.split(), "python", "true")


def test_an_unknown_field_passes_only_if_it_asks_for_nothing(docker):
    def create(**more):
        return docker.py.api.create_container_from_config({"Image": "python", "Cmd": "true", **more})

    for more in ({"Novel": 1}, {"HostConfig": {"Novel": {"On": True}}}):
        with pytest.raises(APIError, match=r"does not support this option \(Novel\)"):
            create(**more)
    made = create(Novel=None, HostConfig={"Novel": {"On": False}, "CapAdd": ["SYS_ADMIN"], "CpuShares": 2})
    assert made["Warnings"] == ["CpuShares has no effect: all sandboxes have the same weight"]
    docker("rm", made["Id"])


def test_odd_values_in_any_field_are_no_internal_error(docker):
    api, chance = docker.py.api, random.Random(3)
    odd = [
        -5,
        10**400,
        1.5,
        "",
        "\0",
        "x/" * 3000,
        [],
        [""],
        [None],
        {"": None},
        {"1": [{"HostPort": "x"}]},
        True,
    ]
    for _ in range(150):
        kind = chance.choice([Config, HostConfig])
        change = {chance.choice(kind.__struct_encode_fields__): chance.choice(odd)}
        body = {"Image": "python", "Cmd": "true"} | (change if kind is Config else {"HostConfig": change})
        try:
            made = api.create_container_from_config(body)
        except APIError as error:
            assert error.is_client_error(), change
        else:
            assert api.inspect_container(made) and api.containers(all=True)
            api.remove_container(made)
    with pytest.raises(APIError, match="over 8 MiB"):
        api.create_container("python", "true", labels={"large": "x" * (9 << 20)})


@pytest.mark.parametrize(
    ("entrypoint", "cmd", "runs"),
    [
        (None, None, ["entry", "default"]),
        (None, ["own"], ["entry", "own"]),
        (["other"], None, ["other"]),
        ("other", "own", ["other", "own"]),
        ([""], ["own"], ["own"]),
        ([], None, ["default"]),
    ],
)
def test_entrypoint_and_command_merge_with_the_images(entrypoint, cmd, runs):
    config = merged(
        Config(entrypoint=entrypoint, cmd=cmd), ImageConfig(entrypoint=["entry"], cmd=["default"])
    )
    assert (config.entrypoint or []) + (config.cmd or []) == runs


def test_a_container_has_the_size_that_is_configured_today(docker, local_daemon):
    docker("load", stdin=docker_archive(sized=Image([shell_layer()], {"Cmd": ["/bin/id"]})))
    local_daemon.configure('images.memory = "300MiB"')
    try:
        docker("create", "--name", "sized", "app:sized")
    finally:
        local_daemon.configure("")
    with local_daemon.client() as client:
        assert [box.info.memory for box in client.list({"docker.name": "sized"})] == [300 << 20]
    docker("rm", "sized")
    docker("rmi", "app:sized")


def test_names_labels_and_filters(docker, local_daemon):
    def listed(*options):
        return docker("ps", "--format", "{{.Names}}", *options).split()

    docker("run", "-d", "--name", "task-1", "-l", "run=a", "-l", "kind=x", "python", "sleep", "600")
    docker("create", "--name", "task-10", "-l", "run=a", "python", "true")
    assert docker.run("run", "--name", "other", "python", "false").returncode == 1
    assert 'name "/other" is already in use' in docker.fails("create", "--name", "other", "python", "true")
    assert (listed(), listed("-a")) == (["task-1"], ["other", "task-10", "task-1"])
    assert (
        listed("-a", "-f", "name=^/task-1$")
        == listed("-a", "-f", "label=run=a", "-f", "label=kind")
        == ["task-1"]
    )
    assert listed("-f", "status=created", "-f", "status=exited") == ["other", "task-10"]
    assert listed("-a", "-f", "exited=1") == ["other"]
    assert "intricate" in docker.fails("ps", "-f", "name=(a*)*b")
    with local_daemon.client() as client:
        assert len(client.list(labels={"run": "a"})) == 2
        assert "force remove" in docker.fails("rm", "task-1")
        docker("container", "prune", "--force")
        docker("rm", "--force", "task-1")
        assert client.list(labels={"made-by": "docker"}) == []


def test_a_slow_docker_py_gets_all_of_a_quick_execs_output(docker, local_daemon, monkeypatch):
    """It drops whatever its buffer takes in with the head of the reply."""
    it, begin = docker.py.containers.run("python", "sleep 600", detach=True), HTTPResponse.begin
    local_daemon.configure(f'api.tokens.docker = "{DOCKER_TOKEN}"')
    for address in (docker.address, over_tcp(local_daemon)):
        with Docker(address) as clients, monkeypatch.context() as patch:
            made = clients.py.api.exec_create(it.id, "echo hi")
            patch.setattr(HTTPResponse, "begin", lambda reply: time.sleep(0.3) or begin(reply))
            assert clients.py.api.exec_start(made) == b"hi\n"
    local_daemon.configure("")
    it.remove(force=True)


def test_an_exec_has_what_its_children_write_just_after_it(docker):
    it = docker.py.containers.run("python", "sleep 600", detach=True)
    assert it.exec_run(["bash", "-c", "exec > >(sleep 0.1; tee log); echo passed; exit 3"]) == (
        3,
        b"passed\n",
    )
    assert docker("exec", it.id, "sh", "-c", "sleep 600 & echo serving") == "serving"
    it.remove(force=True)


def test_an_exec_that_is_refused_is_an_error_and_no_output(docker, local_daemon):
    it = docker.py.containers.run("python", "sleep 600", detach=True)
    code, said = it.exec_run("true", workdir="/absent")
    assert code == 126 and b"/absent" in said
    local_daemon.configure("limits.commands = 1")
    try:
        for tty in (False, True):
            with pytest.raises(APIError, match=r"limits\.commands"):
                docker.py.api.exec_start(docker.py.api.exec_create(it.id, "true", tty=tty), tty=tty)
        assert "limits.commands" in docker.fails("exec", it.id, "true")
    finally:
        local_daemon.configure("")
    it.remove(force=True)


def test_a_template_is_found_by_the_id_that_its_containers_show(docker):
    it = docker.py.containers.create("python", "true")
    assert it.image.id == it.attrs["Image"] == docker.py.images.get("python").id
    assert docker("run", "--rm", it.image.short_id, "echo", "hi") == "hi"
    assert "python is a template" in docker.fails("rmi", it.image.id)
    it.remove()


def test_leaving_a_terminal_does_not_end_its_shell(docker):
    it = docker.py.containers.create("python", "sh", tty=True, stdin_open=True)
    assert it.attrs["Config"]["StdinOnce"]
    it.start()
    for line in (b"touch first\n", b"exit 5\n"):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(docker.address.removeprefix("unix://"))
            connection.sendall(f"POST /containers/{it.id}/attach?stream=1&stdin=1 HTTP/1.1\r\n".encode())
            connection.sendall(b"Host: docker\r\n\r\n")
            connection.recv(16384)
            connection.sendall(line)
        wait_for(lambda line=line: line.strip() in it.logs())
    assert it.wait()["StatusCode"] == 5
    it.remove()


def test_dockers_socket_takes_no_call_that_is_for_the_fleet(docker):
    """A record names the addresses to listen on, and nothing checks it again."""
    reply = docker.py.api.post(f"{docker.py.api.base_url}/containers/adopt", json={})
    assert "does not support the Docker call" in reply.json()["message"]


def test_a_lost_sandbox_is_an_error_and_no_exit_code(docker, local_daemon):
    script = ["sh", "-c", "echo up; exec sleep 600"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    run = docker.spawn("run", "--name", "doomed", "python", *script, **pipes)
    assert run.stdout.readline() == b"up\n"
    api = docker.py.api
    made = api.exec_create("doomed", script)
    with closing(api.exec_start(made, stream=True)) as stream, ThreadPoolExecutor() as threads:
        assert next(stream) == b"up\n"
        waiting = threads.submit(api.wait, "doomed")
        with local_daemon.client() as client:
            (box,) = client.list(labels={"docker.name": "doomed"})
            os.kill(box.info.pid, signal.SIGKILL)
        assert isinstance(waiting.exception(), APIError)
    said = run.communicate()[1].decode()
    assert run.returncode in (1, 125) and "sandboxd: " in said
    for call in (lambda: api.exec_inspect(made), lambda: api.inspect_container("doomed")):
        with pytest.raises(NotFound, match=r"\(.*killed"):
            call()


def test_an_exec_whose_worker_dies_has_no_result(start_daemon):
    daemon = start_daemon(f'workers = 2\napi.tokens.docker = "{DOCKER_TOKEN}"')
    with Docker(over_tcp(daemon)) as far, Docker(daemon.docker_host) as near:
        api, names = far.py.api, ["asked", "unasked"]
        for name in names:
            near("run", "-d", "--name", name, "python", "sleep", "600")
        execs = [api.exec_create(name, "sh -c 'echo begun; sleep 600'") for name in names]
        streams = [api.exec_start(it, stream=True) for it in execs]
        assert [next(it) for it in streams] == [b"begun\n"] * 2
        piped = far.spawn("exec", "-i", "asked", "cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        os.write(piped.stdin.fileno(), b"in\n")
        assert piped.stdout.readline() == b"in\n"
        workers = worker_processes(daemon)
        for process in workers:
            process.kill()
        assert [list(it) for it in streams] == [[], []]
        wait_for(lambda: not any(it.is_running() for it in workers))
        with pytest.raises(APIError, match="cut off when one of the daemon's workers ended"):
            near.py.api.exec_inspect(execs[0])
        assert "was cut off" in near.fails("exec", "unasked", "true")
        assert [far("exec", name, "echo", "on") for name in names] == ["on", "on"]
        assert not piped.communicate()[0]
        wait_for(lambda: near.run("exec", "asked", "pgrep", "cat").returncode == 1, "the end of its stdin")
        near("rm", "--force", *names)


def test_containers_outlive_the_daemon_but_not_their_longest_life(start_daemon):
    daemon, port = start_daemon(), free_port()
    count = "import itertools, time\nfor n in itertools.count(): print(n, flush=True); time.sleep(0.002)"
    with Docker(daemon.docker_host) as docker:
        docker("run", "-d", "--name", "counter", "python", "python3", "-c", count)
        docker(
            "run", "-d", "--name", "web", "-p", f"{port}:80", "python", "python3", "-m", "http.server", "80"
        )
        docker.run("run", "--name", "done", "python", "sh", "-c", "echo last words; exit 4")
        docker("run", "-d", "--name", "brief", "--rm", "python", "sleep", "600")
        cut = docker.spawn("exec", "web", "sh", "-c", "echo up; sleep 600", stdout=subprocess.PIPE)
        assert cut.stdout.readline() == b"up\n"
        stream = docker.py.containers.get("brief").exec_run("sh -c 'echo up; sleep 600'", stream=True).output
        assert next(stream) == b"up\n"
        before = len(wait_for(lambda: docker("logs", "counter").split()))
        daemon.write_drop_in("docker.max_life = 0.5")
        daemon.crash()
        assert not cut.communicate()[0] and cut.returncode, "a cut exec is no success"
        assert list(stream) == [] and "was cut off" in docker.fails("exec", "brief", "true")
        assert docker("exec", "brief", "echo", "on") == docker("exec", "web", "echo", "on") == "on"
        wait_for(lambda: len(docker("logs", "counter").split()) > before + 50)
        docker("kill", "counter", "brief")
        numbers = docker("logs", "counter").split()
        assert numbers == [str(n) for n in range(len(numbers))]
        assert (docker("logs", "done"), docker("wait", "done")) == ("last words", "4")
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.0 200"
        assert "docker.max_life" in docker.fails("run", "python", "sleep", "600")
        assert sorted(docker("ps", "-a", "--format", "{{.Names}}").split()) == ["counter", "done", "web"]
        docker("rm", "--force", "counter", "done", "web")
    assert not os.listdir(daemon.store / "container-logs") and not os.listdir(
        daemon.folder / "run/containers"
    )
