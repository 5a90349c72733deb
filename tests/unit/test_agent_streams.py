"""Streams to a sandbox's ports, on the real agent."""

import asyncio
import random
from contextlib import closing

import pytest

from sandboxd.errors import PortClosed
from tests.unit import agent_rig
from tests.unit.agent_rig import launch

rig, link = agent_rig.rig, agent_rig.link

SERVER = """
import socket, struct, sys, threading

def serve(connection):
    with connection:
        if (first := connection.recv(1)) == b"!":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return
        if first == b"z":
            threading.Event().wait()
        while data := connection.recv(1 << 16):
            connection.sendall(data)
        connection.sendall(b"bye")

host = sys.argv[1]
with socket.create_server((host, 8000), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
    print(flush=True)
    while True:
        threading.Thread(target=serve, args=(server.accept()[0],)).start()
"""


async def serve(link, host="127.0.0.1"):
    await link.start("server", launch(["python3", "-S", "-c", SERVER, host]))
    assert (await link.read("server", 0, 0)).stdout == b"\n"


async def echo(link, data, on_piece=lambda: None):
    async def send():
        await stream.write(b"e" + data)
        await stream.write_eof()

    with closing(await link.connect(8000)) as stream:
        sending, pieces = asyncio.create_task(send()), []
        while piece := await stream.read():
            pieces.append(piece)
            on_piece()
        await sending
    return b"".join(pieces)


async def test_streams_carry_every_byte_once_while_the_connection_keeps_dropping(link):
    await serve(link)
    rng = random.Random(1)
    payloads = [rng.randbytes(size) for size in (0, 1, 6_000_000, 6_000_000, *[200_000] * 20)]
    drop_at_times = lambda: rng.random() < 0.05 and link.drop_connection()  # noqa: E731
    answers = await asyncio.gather(*(echo(link, data, drop_at_times) for data in payloads))
    assert [answer == data + b"bye" for answer, data in zip(answers, payloads, strict=True)] == [True] * 24
    assert link.reconnects > 1


async def test_a_closed_port_a_server_on_ipv6_and_a_reset(link):
    with pytest.raises(PortClosed, match="nothing listens on port 8000"):
        await link.connect(8000)
    await serve(link, "::1")
    assert await echo(link, b"six") == b"sixbye"
    with closing(await link.connect(8000)) as stream:
        await stream.write(b"!")
        with pytest.raises(ConnectionError, match="reset"):
            await stream.read()


async def test_a_server_that_does_not_read_holds_up_its_own_stream_alone(link):
    await serve(link)
    stream = await link.connect(8000)
    writing = asyncio.create_task(stream.write(b"z" * (64 << 20)))
    reading = asyncio.create_task(stream.read())
    assert await echo(link, bytes(8 << 20)) == bytes(8 << 20) + b"bye"
    assert not writing.done()
    stream.close()
    for call in (writing, reading):
        with pytest.raises(ConnectionError):
            await call
