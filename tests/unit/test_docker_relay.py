"""An exec's output on its way from another host, which is a stand-in that answers as each test needs."""

import asyncio
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp.test_utils import RawTestServer

from sandboxd.api.docker import hijack

OUTPUT = hijack.frame(hijack.STDOUT, b"passed\n", tty=False)
BEGUN = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(OUTPUT), OUTPUT)


async def relayed(reply):
    """What a caller reads after the head, if the other host sends `reply` in one piece and hangs up."""

    async def answer(reader, writer):
        await reader.readuntil(b"{}\n")
        writer.write(reply)
        writer.write_eof()
        await reader.read()
        writer.close()

    async def handle(request):
        host = SimpleNamespace(exchange=lambda _m, _t, _h, body, patient: session.post(url, data=body))
        return await hijack.relay(request, host, "/", b"{}", tty=False)

    async with (
        await asyncio.start_server(answer, "127.0.0.1") as other,
        aiohttp.ClientSession() as session,
        RawTestServer(handle) as front,
    ):
        url = f"http://127.0.0.1:{other.sockets[0].getsockname()[1]}"
        reader, writer = await asyncio.open_connection(front.host, front.port)
        writer.write(b"POST / HTTP/1.1\r\nHost: docker\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        rest = await reader.read()
        writer.close()
        return rest


async def test_output_that_comes_whole_with_the_head_is_passed_on():
    assert await relayed(BEGUN + b"0\r\n\r\n") == OUTPUT


@pytest.mark.parametrize("part", [0, 3, 10])
async def test_output_that_breaks_off_ends_in_a_failure_of_its_own_frame(part, caplog):
    rest = (await relayed(BEGUN + b"ff\r\n" + OUTPUT[:part])).removeprefix(OUTPUT)
    assert (rest[0], int.from_bytes(rest[4:8])) == (3, len(rest) - 8) and b"output was cut off" in rest
    assert "Traceback" not in caplog.text
