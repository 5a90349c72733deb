"""What must hold of any URL of `web_server` in a sandbox."""

import asyncio
import random
from pathlib import Path

import aiohttp
import pytest
import requests


def start_web_server(box, port=8000):
    source = Path(__file__).with_name("web_server.py").read_text()
    assert next(box.start(["python3", "-S", "-c", source, str(port)]).output()).stdout


def check_http(url, headers=None):
    with requests.Session() as session:
        session.headers.update(headers or {})
        reply = session.get(f"{url}/v1/a%2Fb//c?x=%20&y")
        assert (reply.json()["method"], reply.json()["path"]) == ("GET", "/v1/a%2Fb//c?x=%20&y")
        assert reply.raw.headers.getlist("Set-Cookie") == ["a=1", "b=2"]
        assert "Authorization" not in reply.json()["headers"]
        assert int(session.head(url + "/").headers["Content-Length"]) > 0
        assert len(session.get(f"{url}/long").headers["Long"]) == 20_000
        for status in (401, 421, 404):
            assert session.get(f"{url}/{status}").status_code == status
        data = random.Random(0).randbytes(1_200_000)
        assert session.put(f"{url}/echo", data=data).content == data
        lines = session.get(f"{url}/events", stream=True).iter_lines(1)
        assert next(lines) == b"first"
        session.get(f"{url}/go-on")
        assert list(lines) == [b"second"]
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            session.get(f"{url}/half")
        reply = session.get(f"{url}/babble")
        assert (reply.status_code, "does not speak HTTP" in reply.text) == (502, True)


def check_websocket(url, headers=None, **options):
    async def talk():
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(url, headers=headers, **options) as ws,
        ):
            assert await ws.receive_str() == "hello"
            for data in (b"a", random.Random(1).randbytes(300_000)):
                await ws.send_bytes(data)
                assert await ws.receive_bytes() == data
        assert ws.close_code == 1000

    asyncio.run(talk())
