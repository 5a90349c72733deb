"""A server to run in a sandbox, with only the standard library. It prints a line once it listens."""

import base64
import hashlib
import json
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

go_on = threading.Semaphore(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self):
        path = self.path.partition("?")[0]
        if self.headers["Upgrade"] == "websocket":
            self.echo_messages()
        elif path == "/events":
            self.send_events()
        elif path == "/babble":
            self.wfile.write(b"no HTTP here\r\n\r\n")
        elif path == "/half":
            self.reply(200, b"half", 2 << 20)
            self.close_connection = True
        elif path == "/echo":
            self.reply(200, self.rfile.read(int(self.headers["Content-Length"])))
        else:
            if path == "/go-on":
                go_on.release()
            seen = {"method": self.command, "path": self.path, "headers": dict(self.headers)}
            self.reply(int(path[1:]) if path[1:].isdigit() else 200, json.dumps(seen).encode())

    do_GET = do_POST = do_PUT = do_HEAD = answer

    def reply(self, status, body, length=None):
        self.send_response(status)
        self.send_header("Content-Length", length or len(body))
        self.send_header("Set-Cookie", "a=1")
        self.send_header("Set-Cookie", "b=2")
        self.send_header("WWW-Authenticate", "Bearer")
        self.send_header("Latin", "\xe9")
        if self.path == "/long":
            self.send_header("Long", "x" * 20_000)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_events(self):
        """The body has no stated length."""
        self.send_response(200)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(b"first\n")
        go_on.acquire()
        self.wfile.write(b"second\n")

    def echo_messages(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
        head = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: "
        self.wfile.write(head + accept + b"\r\n\r\n\x81\x05hello")
        self.close_connection = True
        while start := self.rfile.read(2):
            layout = {126: ">H", 127: ">Q"}.get(size := start[1] & 127)
            more = self.rfile.read(struct.calcsize(layout)) if layout else b""
            length = struct.unpack(layout, more)[0] if layout else size
            mask = (self.rfile.read(4) * (length // 4 + 1))[:length]
            data = (int.from_bytes(self.rfile.read(length)) ^ int.from_bytes(mask)).to_bytes(length)
            self.wfile.write(bytes([start[0], size]) + more + data)


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler) as server:
        print("ready", flush=True)
        server.serve_forever()
