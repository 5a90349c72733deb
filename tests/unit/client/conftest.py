from http.server import ThreadingHTTPServer

import pytest

import sandboxd
from tests.support.scripted import INFO, Handler, done, reply, serving


@pytest.fixture
def server():
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server


@pytest.fixture(params=["Client", "AsyncClient"])
async def connect(request):
    clients = []

    def connect(*arguments, **options):
        clients.append(getattr(sandboxd, request.param)(*arguments, **options))
        return clients[-1]

    yield connect
    for client in clients:
        await done(client.close())


@pytest.fixture
async def box(server, connect):
    server.script.append(reply(INFO))
    box = await done(connect(server.url).get("box"))
    server.requests.clear()
    return box
