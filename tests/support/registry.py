"""A read-only registry on loopback that counts what is fetched. The host tests use a real one."""

import base64
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.images import INDEX, digest


class Registry(ThreadingHTTPServer):
    def __init__(self, password=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.credentials = password and base64.b64encode(f"user:{password}".encode()).decode()
        self.blobs, self.tags, self.fetches = {}, {}, Counter()
        #: Requests for a repository that is named here wait for its event.
        self.gates = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients try TLS first, and hang up."""

    def push(self, name, *images):
        """Several images become one for several platforms."""
        for image in images:
            self.blobs |= image.blobs
        self.tags[name] = images[0].digest
        if len(images) > 1:
            listed = [
                it.descriptor | {"platform": {"os": "linux", "architecture": it.architecture}}
                for it in images
            ]
            index = json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": listed}).encode()
            self.blobs[digest(index)], self.tags[name] = index, digest(index)
        return f"{self.address}/{name}"

    def pulls(self, image):
        return self.fetches[image.packed[-1]["digest"]]


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        if self.rfile.peek(1).startswith(b"G"):
            super().handle()

    def do_GET(self):
        registry = self.server
        if registry.credentials and self.headers["Authorization"] != f"Basic {registry.credentials}":
            return self._refuse(401, "UNAUTHORIZED", "authentication required")
        if not (match := re.fullmatch(r"/v2/(.+)/(manifests|blobs)/(.+)", self.path)):
            return self._send(200, b"{}")
        repository, kind, name = match.groups()
        if gate := registry.gates.get(repository):
            gate.wait(60)
        if (data := registry.blobs.get(registry.tags.get(f"{repository}:{name}", name))) is None:
            return self._refuse(404, "MANIFEST_UNKNOWN", "manifest unknown")
        registry.fetches[name] += 1
        return self._send(200, data, json.loads(data)["mediaType"] if kind == "manifests" else "text/plain")

    def _refuse(self, status, code, message):
        self._send(status, json.dumps({"errors": [{"code": code, "message": message}]}).encode())

    def _send(self, status, data, media_type="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("WWW-Authenticate", 'Basic realm="tests"')
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
