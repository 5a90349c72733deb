"""The host's side, against agents that are dead, slow or lying."""

import asyncio
import socket
import struct
from contextlib import asynccontextmanager, suppress

import pytest

from sandboxd.errors import SandboxLost
from sandboxd.guestlink import GuestLink, Launch, dial_unix, dial_vsock, wire
from sandboxd.guestlink.wire import Kind

GREETING = wire.frame(Kind.OK, 0, wire.MAGIC + struct.pack("<I", wire.VERSION))
LAUNCH = Launch(["true"], {}, "/", max_output=1000)


def progress(serial, *, complete=True, code=0, at=0, stdout=b"", size=None, stderr_at=0):
    size = len(stdout) if size is None else size
    return wire.frame(
        Kind.OK, serial, struct.pack("<IIIQQQQII", complete, code, 0, 0, 0, at, stderr_at, size, 0) + stdout
    )


@asynccontextmanager
async def fake_agent(answer, *, greetings=(), patience=60, on_nudge=bytes):
    """`answer(kind, serial)` gives the bytes to send. The first connections get `greetings`."""
    greetings, tasks = iter(greetings), []

    async def serve(sock):
        reader, writer = await asyncio.open_unix_connection(sock=sock)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size, kind, serial = wire.HEADER.unpack(await reader.readexactly(wire.HEADER.size))
                await reader.readexactly(size)
                if kind == Kind.HELLO:
                    reply = greeted = next(greetings, GREETING)
                elif serial:
                    reply = answer(kind, serial) if greeted == GREETING else b""
                else:
                    reply = on_nudge()
                if reply is None:
                    break
                writer.write(reply)
        writer.close()

    async def dial():
        ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        tasks.append(asyncio.create_task(serve(theirs)))
        return ours

    link = GuestLink(dial, patience=patience)
    try:
        yield link
    finally:
        link.close()
        await asyncio.gather(*tasks)


def agree(kind, serial):
    return wire.frame(Kind.OK, serial, b"")


@pytest.mark.parametrize(
    ("lie", "message"),
    [
        (lambda serial: b"\x1b[2Jforged\nFIELD=value", "a frame of kind"),
        (lambda serial: wire.HEADER.pack(1 << 31, Kind.OK, serial), "2147483648 bytes"),
        (lambda serial: progress(serial + 99), "an answer to no request"),
        (lambda serial: wire.frame(Kind.OK, serial, b"short"), "a short answer"),
        (lambda serial: wire.frame(Kind.REFUSED, serial, b"forged!!"), "without a known reason"),
        (lambda serial: progress(serial, stdout=b"forged", size=7), "wrong length"),
        (lambda serial: progress(serial, code=256), "impossible exit status"),
        (lambda serial: progress(serial, complete=False), "neither output nor an exit"),
        (lambda serial: progress(serial, stdout=bytes(1001)), "more output than"),
        (
            lambda serial: progress(serial, complete=False, at=2 * serial, stdout=b"x", stderr_at=1 << 62),
            "more output than",
        ),
    ],
)
async def test_garbage_ends_the_link_for_good(lie, message):
    async with fake_agent(lambda kind, serial: lie(serial) if kind != Kind.PING else b"") as link:
        with pytest.raises(SandboxLost, match=message) as caught:
            await link.run("c", LAUNCH)
        assert "forged" not in str(caught.value)
        with pytest.raises(SandboxLost, match=message):
            await link.ping()


async def test_another_version_is_named():
    newer = wire.frame(Kind.OK, 0, wire.MAGIC + struct.pack("<I", 99))
    async with fake_agent(agree, greetings=[newer]) as link:
        with pytest.raises(SandboxLost, match="protocol version 99"):
            await link.ping()


async def test_handshakes_that_close_or_hang_are_tried_again():
    async with fake_agent(agree, greetings=[None, b"", GREETING[:9], None], patience=10) as link:
        await link.ping()
        assert link.reconnects == 0


async def test_a_silent_handshake_is_nudged_into_showing_that_it_is_dead():
    nudges = []
    async with fake_agent(agree, greetings=[b""], on_nudge=lambda: nudges.append(1)) as link:
        await link.ping()
    assert nudges


async def test_a_connection_that_dies_in_silence_is_replaced():
    async with fake_agent(lambda *request: agree(*request) if link.reconnects else b"", patience=2) as link:
        await link.ping()
        assert link.reconnects >= 1


@pytest.mark.parametrize("reply", [b"", None])
async def test_an_agent_that_never_answers_is_lost_even_to_a_long_wait(reply):
    async with fake_agent(lambda *_: reply, patience=0.2) as link:
        with pytest.raises(SandboxLost, match=r"did not answer within 0\.2 s"):
            await link.wait("c")


async def test_a_wait_outlasts_patience_while_the_agent_answers_pings():
    pings, waits = [], []

    def answer(kind, serial):
        (pings if kind == Kind.PING else waits).append(serial)
        if kind != Kind.PING:
            return b""
        return agree(kind, serial) + (progress(waits[-1], code=5) if len(pings) == 6 else b"")

    async with fake_agent(answer, patience=1) as link:
        assert (await link.wait("c")).exit.exit_code == 5


async def test_closing_fails_pending_calls_with_the_given_error():
    async with fake_agent(lambda *_: link.close(SandboxLost("the VMM died"))) as link:
        with pytest.raises(SandboxLost, match="the VMM died"):
            await link.wait("c")


async def test_a_missing_socket_is_named(tmp_path):
    with pytest.raises(SandboxLost, match="No such file"):
        await GuestLink(dial_unix(str(tmp_path / "gone")), patience=0.5).ping()


@pytest.mark.parametrize(
    ("answer", "accepted"), [(b"OK 1073741824\n", True), (b"", False), (b"x" * 99, False)]
)
async def test_the_vsock_handshake(tmp_path, answer, accepted):
    async def serve(reader, writer):
        if await reader.readline() == b"CONNECT 1024\n":
            writer.write(answer)
        writer.close()

    async with await asyncio.start_unix_server(serve, tmp_path / "v"):
        dial = dial_vsock(str(tmp_path / "v"))
        if accepted:
            (await dial()).close()
        else:
            with pytest.raises(ConnectionRefusedError):
                await dial()
