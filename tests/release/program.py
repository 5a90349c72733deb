"""A program written against the release. It takes the daemon from the environment, and leaves it as it was.

It calls each method that the bubblewrap backend serves, so that the client decodes each kind of reply.
"""

import asyncio
import io
import signal
import socket
import tarfile
from contextlib import contextmanager

import sandboxd
from sandboxd import AsyncClient, Client, Recipe

LABELS = {"written-for": "the release"}
SHOUT = """
import socket
server = socket.create_server(("127.0.0.1", 8000))
print("listening", flush=True)
peer = server.accept()[0]
peer.sendall(peer.recv(9).upper())
"""


@contextmanager
def fails_with(kind):
    try:
        yield
    except sandboxd.SandboxdError as error:
        assert type(error) is kind, repr(error)
        assert error.message in str(error) and (error.hint or "") in str(error)
    else:
        raise AssertionError(f"no {kind.__name__}")


def commands(box):
    result = box.exec("cat; echo $A $B $PWD >&2; exit 3", stdin="in", env={"B": "b"}, cwd="/tmp", timeout=600)
    assert (result.stdout, result.stderr, result.exit_code, result.ok) == (b"in", b"a b /tmp\n", 3, False)
    assert result.duration > 0 and result.timing
    assert box.exec(["sleep", "600"], timeout=0.05, wall_clock=True).timed_out
    assert box.exec(["seq", "9999"], max_output=100).truncated

    cat = box.start(["cat"], keep_stdin=True, lossless=True)
    cat.write_stdin("piece", close=True)
    assert cat.sandbox_id == box.id
    assert b"".join(piece.stdout for piece in box.command(cat.id).output()) == b"piece"
    sized = box.start("read line; stty size", terminal=(24, 80))
    sized.resize(30, 100)
    sized.write_stdin("\n")
    assert b"30 100" in sized.wait().stdout
    signalled, killed = box.start(["sleep", "600"]), box.start(["sleep", "600"])
    signalled.signal(signal.SIGTERM)
    killed.kill()
    assert (signalled.wait().signal, killed.wait().signal) == (signal.SIGTERM, signal.SIGKILL)
    with fails_with(sandboxd.CommandNotFound):
        box.command("none").wait()


def files_and_ports(box):
    box.write("folder/whole", b"\xff", mode=0o600)
    box.write("streamed", iter([b"a", b"b"]))
    assert (box.read("folder/whole"), b"".join(box.read_chunks("streamed"))) == (b"\xff", b"ab")
    with fails_with(sandboxd.FileNotFound):
        box.read("none")
    next(piece for piece in box.start(["python3", "-c", SHOUT]).output() if piece.stdout)
    with box.forward(8000) as forward, socket.create_connection((forward.host, forward.port)) as connection:
        connection.sendall(b"hi")
        assert connection.recv(9) == b"HI"


def leases(client):
    with client.create("python", labels=LABELS, env={"A": "a"}, ttl=600, timeout=600) as box:
        assert (box.template, box.labels, box.info.state) == ("python", LABELS, "running")
        commands(box)
        files_and_ports(box)
        box.renew(900)
        assert box.refresh().ttl == client.get(box.id).info.ttl == 900
        assert client.memory(box.id).pss > 0
        assert box.id in [it.id for it in client.activity(0.05).sandboxes]
        assert {it.kind for it in client.operations(sandbox=box.id).operations} == {"create", "command"}
        assert client.why(sandbox=box.id).count
        for needs_firecracker in (box.fork, box.pause, lambda: box.checkpoint("none")):
            with fails_with(sandboxd.InvalidRequest):
                needs_firecracker()
    with fails_with(sandboxd.SandboxNotFound):
        box.refresh()
    with client.create_group("python", 2, labels=LABELS) as group:
        ids = sorted(box.id for box in group)
        assert sorted(box.id for box in client.list(LABELS)) == sorted(client.destroy_all(LABELS)) == ids
    assert client.run(["python3", "-c", "print(6 * 7)"], template="python").stdout == b"42\n"


def templates(client):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("empty"))
    recipe = Recipe(rootfs=client.upload_root([archive.getvalue()]), pool=0, env={"A": "a"})
    assert client.build_template("released", recipe).state == "ready"
    assert client.import_templates({"released": recipe}).unchanged == 1
    assert [it.recipe for it in client.prefetch(["released"], wait=True)] == [recipe]
    assert {"python", "released"} <= {it.name for it in client.templates()}
    client.remove_template("released")
    with fails_with(sandboxd.TemplateNotFound):
        client.template("released")
    assert client.checkpoints() == []


def administration(client):
    assert client.status().backend == "bubblewrap"
    assert client.topology().nodes
    assert client.override("program", {"density": 7}, force=True).density == 7
    assert client.clear_overrides("program").overridden_by is None
    assert client.drain().draining and not client.drain(False).draining
    assert client.reload().config_error is None
    client.record("program", LABELS)
    with client.create(labels=LABELS) as box:
        box.exec("true")
    assert [it.turns[0].command for it in client.record("program", LABELS).episodes] == ["true"]
    client.stop_recording("program")
    with fails_with(sandboxd.Unauthorized), Client(token="wrong") as stranger:
        stranger.status()


async def asynchronously():
    async with AsyncClient() as client:
        async with client.create("python") as box:
            await box.write("file", "text")
            command = await box.start(["cat", "file"])
            assert b"".join([piece.stdout async for piece in command.output()]) == await box.read("file")
            assert [chunk async for chunk in box.read_chunks("file")] == [b"text"]
            assert (await asyncio.create_task(box.exec("true"))).ok
        async with client.create_group("python", 2) as group:
            assert all(result.ok for result in await asyncio.gather(*(box.exec("true") for box in group)))
        awaited = await asyncio.create_task(client.create("python"))
        await awaited.destroy()
        assert (await client.run("echo hi")).stdout == b"hi\n"


if __name__ == "__main__":
    with Client() as client:
        leases(client)
        templates(client)
        administration(client)
    asyncio.run(asynchronously())
    print(sandboxd.__file__)
