"""The same calls to a Docker engine and to our front. What their clients read must agree."""

import io
import tarfile
from contextlib import contextmanager

import pytest
from docker.errors import APIError, BuildError

from tests.oracle import engine
from tests.support.docker import Docker
from tests.support.images import Image, docker_archive, entry, folder, hard_link, shell_layer, symlink, tar
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.host, pytest.mark.long, pytest.mark.timeout(1800)]

IMAGE = "app:api"
SETTINGS = {
    "Entrypoint": ["/bin/sh", "-c"],
    "Cmd": ["echo default"],
    "Env": ["PATH=/bin", "FROM=image"],
    "WorkingDir": "/srv",
    "Labels": {"from": "image"},
}
# Docker's first process ignores a signal that it has no handler for.
IDLE = ["trap 'exit 9' TERM; echo up; sleep 600 & wait"]
STATE = ("Status", "Running", "Paused", "OOMKilled", "Dead", "ExitCode")
CONFIG = ("Image", "Entrypoint", "Cmd", "Env", "User", "WorkingDir", "Labels", "Tty", "OpenStdin")


def outcome(call, *arguments, **options):
    """Its value, or the kind and status of its error."""
    try:
        return call(*arguments, **options)
    except APIError as error:
        return type(error).__name__, error.status_code


def inspected(it):
    it.reload()
    return (
        [it.attrs[key] for key in ("Name", "Path", "Args", "Image")],
        {key: it.attrs["State"][key] for key in STATE},
        {key: it.attrs["Config"][key] for key in CONFIG},
        [it.attrs["HostConfig"][key] for key in ("Memory", "NanoCpus", "AutoRemove", "NetworkMode")],
    )


def cli(docker, *arguments, **options):
    done = docker.run(*arguments, **options)
    return done.returncode, done.stdout, done.stderr


@contextmanager
def container(docker, name, command=IDLE, **options):
    it = docker.py.containers.create(IMAGE, command, name=name, network_mode="none", **options)
    try:
        yield it
    finally:
        outcome(it.remove, force=True)


def life(docker):
    options = {"environment": ["A=b"], "labels": {"own": "1"}, "mem_limit": "256m", "nano_cpus": 10**9}
    with container(docker, "life", working_dir="/made/here", **options) as it:
        yield "created", inspected(it)
        yield "too early", [outcome(call) for call in (it.kill, it.pause, lambda: it.exec_run("id"))]
        yield "name in use", outcome(docker.py.containers.create, IMAGE, name="life")
        it.start()
        yield "logs", wait_for(it.logs)
        yield "running", (inspected(it), outcome(it.start), outcome(it.remove), it.exec_run("pwd"))
        (row,) = docker.py.api.containers(filters={"label": "own=1", "name": "^/life$"})
        yield "listed", [row[key] for key in ("Names", "Image", "ImageID", "Command", "Labels", "State")]
        it.pause()
        yield "paused", (inspected(it), outcome(it.pause), outcome(it.exec_run, "id"))
        it.unpause()
        it.stop(timeout=60)
        yield "stopped", (inspected(it), it.wait()["StatusCode"], outcome(it.stop), outcome(it.kill))
        yield "lists", [len(docker.py.api.containers(all=each)) for each in (False, True)]
        it.start()
        wait_for(lambda: it.logs().count(b"up") == 2)
        it.kill()
        yield "killed", (it.wait()["StatusCode"], it.logs(), it.logs(tail=1))
    yield "removed", [outcome(call) for call in (it.reload, it.start, it.remove, it.logs, it.wait)]
    yield "no image", outcome(docker.py.containers.create, "app:absent")


def execs(docker):
    api = docker.py.api
    with container(docker, "execs", environment=["A=b"], user="root") as it:
        it.start()
        yield (
            "streams",
            it.exec_run(["sh", "-c", "echo $A $FROM $B; pwd >&2; exit 3"], environment=["B=c"], demux=True),
        )
        yield "terminal", it.exec_run(["sh", "-c", "echo $TERM; echo error >&2"], tty=True, workdir="/bin")
        yield "signal", it.exec_run(["sh", "-c", "kill -TERM $$"])
        yield "unknown user", it.exec_run("id", user="absent").exit_code
        yield "stdin", cli(docker, "exec", "-i", "execs", "cat", stdin=bytes(range(256)) * 999)
        made = api.exec_create(it.id, ["sh", "-c", "echo up; exec sleep 600"])
        fields = ("Running", "ExitCode", "OpenStdin", "OpenStdout")
        yield "unstarted", [api.exec_inspect(made)[key] for key in fields]
        stream = api.exec_start(made, stream=True)
        yield "first piece", next(stream)
        yield (
            "under way",
            ([api.exec_inspect(made)[key] for key in fields], api.exec_inspect(made)["Pid"] > 0),
        )
        it.kill()
        yield "container killed", (list(stream), api.exec_inspect(made)["ExitCode"])
        yield "unknown exec", outcome(api.exec_inspect, "f" * 64)


def archives(docker):
    def fetched(path):
        pieces, status = it.get_archive(path)
        with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as got:
            members = [(m.name, m.type, m.mode & 0o7777, m.size, m.linkname, m.mtime) for m in got]
        return members, [status[key] for key in ("name", "mode", "linkTarget")]

    given = tar(
        folder("d", mtime=5, mode=0o1750),
        entry("d/file", b"text", mtime=6, mode=0o640),
        hard_link("d/twin", "d/file"),
        symlink("d/link", "file"),
        symlink("way", "d"),
    )
    with container(docker, "archives") as it:
        yield "put", it.put_archive("/etc", given)
        for path in ("/etc/d", "etc/d/", "/etc/d/.", "/etc/d/file", "/etc/d/link", "/etc/way/", "/absent"):
            yield f"get {path}", outcome(fetched, path)
        yield "put nowhere", outcome(it.put_archive, "/absent", given)


def runs(docker):
    run = ("run", "--rm", "--network", "none")
    yield "default", cli(docker, *run, IMAGE)
    yield "stdin", cli(docker, *run, "-i", IMAGE, "cat; echo error >&2; exit 5", stdin=b"in\0put")
    yield "entrypoint", cli(docker, *run, "-t", "--entrypoint", "pwd", IMAGE)
    yield "no program", cli(docker, *run, "--entrypoint", "absent", IMAGE)[0]
    yield "docker-py", docker.py.containers.run(IMAGE, ["echo 1; echo 2"], remove=True, network_mode="none")
    yield "nothing left", cli(docker, "ps", "--all", "--quiet")


def images(docker):
    api, image = docker.py.api, docker.py.images.get(IMAGE)
    yield "inspected", [image.attrs[key] for key in ("Id", "RepoTags", "RepoDigests", "Os", "RootFS")]
    yield "config", {key: image.attrs["Config"][key] for key in SETTINGS}
    yield "tagged", (image.tag("team/other", "v1"), docker.py.images.get(image.short_id).tags)
    yield "listed", [row["RepoTags"] for row in api.images(filters={"reference": "team/*"})]
    yield "in two repositories", outcome(api.remove_image, image.id)
    yield "untagged", api.remove_image("team/other:v1")
    yield "absent", [outcome(call, "app:absent") for call in (api.inspect_image, api.remove_image)]
    with container(docker, "commit", ["echo new >/new; rm /bin/nc"], environment=["A=b"]) as it:
        it.start()
        it.wait()
        yield "in use", outcome(api.remove_image, IMAGE)
        made = it.commit("app", "made", message="why", changes='CMD ["cat /new; ls /bin/nc 2>&1"]')
    yield (
        "committed",
        (made.tags, made.attrs["Comment"], {key: made.attrs["Config"][key] for key in SETTINGS}),
    )
    yield "its files", cli(docker, "run", "--rm", "--network", "none", "app:made")
    yield "removed", api.remove_image("app:made")[:2] == [{"Untagged": "app:made"}, {"Deleted": made.id}]


def builds(docker):
    def build(text):
        context = tar(
            entry("Dockerfile", text.encode()),
            entry("tree/deep/file", b"text", uid=5, mode=0o640),
            symlink("tree/link", "deep/file"),
            entry("pack.tar", tar(folder("in", uid=7), entry("in/file", uid=7, gid=8, mode=0o600))),
        )
        options = {"network_mode": "none", "buildargs": {"WORD": "given"}, "forcerm": True}
        return docker.py.images.build(fileobj=io.BytesIO(context), custom_context=True, **options)[0]

    built = build(
        f"""FROM {IMAGE} AS first
        ARG WORD=default
        RUN echo $WORD >made
        FROM {IMAGE}
        ENV A="two words" PATH=/opt:${{PATH:-}} B=$A
        WORKDIR app
        COPY --from=first /srv/m* ./
        COPY --chown=1000:50 tree/deep /out/tree
        COPY tree/link renamed
        ADD pack.tar /out
        LABEL own=1
        EXPOSE 80 53/udp
        ENTRYPOINT ["sh", "-c"]
        """
    )
    yield "config", {key: built.attrs["Config"][key] for key in (*SETTINGS, "ExposedPorts")}
    script = "cat made renamed; stat -c '%n %F %u:%g %a' * /out/*/* /out/in /out/tree"
    yield "files", cli(docker, "run", "--rm", "--network", "none", built.id, script)
    built.remove()
    with pytest.raises(BuildError) as failure:
        build(f"FROM {IMAGE}\nRUN exit 3")
    yield "failed step", failure.value.msg.removeprefix("Dockerfile line 2: ")
    docker.py.images.prune()


SCENES = (life, execs, archives, runs, images, builds)


def replies(address):
    with Docker(address) as docker:
        docker("load", stdin=docker_archive(api=Image([shell_layer()], SETTINGS)))
        try:
            return {f"{scene.__name__}: {name}": reply for scene in SCENES for name, reply in scene(docker)}
        finally:
            docker.run("rmi", IMAGE)


@pytest.fixture(scope="module")
def dockers_replies(testhost):
    with engine.running_engine(), engine.address() as address:
        return replies(address)


@pytest.mark.parametrize("backend", ["testhost", "local_daemon"])
def test_the_replies_agree(request, dockers_replies, backend):
    ours = replies(request.getfixturevalue(backend).docker_host)
    differing = [
        f"{name}\n  Docker: {theirs!r:.900}\n  ours:   {ours[name]!r:.900}"
        for name, theirs in dockers_replies.items()
        if ours[name] != theirs
    ]
    assert not differing, "\n".join(differing)
