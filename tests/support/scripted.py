"""An HTTP server that answers from a script, and ways to drive both clients alike."""

import asyncio
import inspect
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

INFO = {
    "id": "box", "template": "python", "backend": "bubblewrap", "labels": {}, "created_at": 0,
    "expires_at": 0, "ttl": 300, "vcpus": 1, "memory": 1, "node": 0, "slot": 0, "pid": 1, "uid": 1,
    "cgroup": None, "pool_hit": True, "stages": {},
}  # fmt: skip
HANG_UP = b""
SILENCE = object()


def reply(body, status=200):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%b" % (status, len(data), data)


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Transfer-Encoding"):
            while (line := self.rfile.readline()) and (size := int(line, 16)):
                body += self.rfile.read(size + 2)[:-2]
            if not self.rfile.readline():
                return None
        if self.path == "/healthz":
            self.server.probes += 1
            return self.answer(self.server.health)
        self.server.requests.append((self.command, self.path, body))
        self.server.token = self.headers.get("Authorization")
        return self.answer(self.server.script.pop(0) if self.server.script else self.server.otherwise)

    def answer(self, answer):
        if answer is SILENCE:
            self.server.ended.wait()
        else:
            with suppress(OSError):
                self.wfile.write(answer() if callable(answer) else answer)

    do_GET = do_POST = do_PUT = do_DELETE = serve


@contextmanager
def serving(server):
    server.requests, server.script, server.otherwise = [], [], HANG_UP
    server.health, server.probes, server.ended = reply(b"ok"), 0, threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.002,)).start()
    with server:
        try:
            yield server
        finally:
            server.ended.set()
            server.shutdown()


async def done(value):
    """The outcome of a call of either client."""
    if inspect.isasyncgen(value):
        return [item async for item in value]
    if inspect.isgenerator(value):
        return list(value)
    return await value if inspect.isawaitable(value) else value


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)
