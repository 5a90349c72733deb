"""A registry on loopback that counts what is fetched. The host tests use a real one."""

import base64
import json
import re
import secrets
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from tests.support.images import INDEX, digest


class Registry(ThreadingHTTPServer):
    """With `bearer` it trades the password, if it has one, for tokens. `tls` is a server's context."""

    request_queue_size = 256

    def __init__(self, password=None, *, bearer=False, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.address = f"127.0.0.1:{self.server_port}"
        self.password, self.tls = password, tls
        self.realm = bearer and f"http://{self.address}/token"
        self.blobs, self.tags, self.fetches = {}, {}, Counter()
        #: Requests for a repository that is named here wait for its event.
        self.gates = {}
        #: The digests that each repository has, and the scope of each token that is still good.
        self.holdings, self.tokens = defaultdict(set), {}
        #: For a tag or a digest, what answers its next requests: functions of the handler and the right body.
        #: Those under "upload" answer the next PUTs.
        self.faults = defaultdict(list)
        #: The method, path and headers of each.
        self.requests = []

    @property
    def credentials(self):
        return self.password and base64.b64encode(f"user:{self.password}".encode()).decode()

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
        self.holdings[name.partition(":")[0]].update(*(it.blobs for it in images), [self.tags[name]])
        return f"{self.address}/{name}"

    def pulls(self, image):
        return self.fetches[image.packed[-1]["digest"]]


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        if self.rfile.peek(1)[:1].isalpha():
            super().handle()

    def do_GET(self):
        registry = self.server
        registry.requests.append((self.command, self.path, self.headers))
        if self.path.startswith("/token?"):
            allowed = (
                not registry.password or self.headers["Authorization"] == f"Basic {registry.credentials}"
            )
            return self._grant(dict(parse_qsl(self.path.partition("?")[2])), allowed)
        match = re.fullmatch(r"/v2/(.+)/(manifests|blobs)/([^?]+)(?:\?.*)?", self.path)
        if not self._may(match and match[1], "pull"):
            return self.refuse(401, "UNAUTHORIZED", "authentication required")
        if not match:
            return self.reply(200, b"{}")
        repository, kind, name = match.groups()
        if gate := registry.gates.get(repository):
            gate.wait(60)
        wanted = registry.tags.get(f"{repository}:{name}", name)
        if (data := registry.blobs.get(wanted)) is None or wanted not in registry.holdings[repository]:
            return self.refuse(404, f"{kind[:-1].upper()}_UNKNOWN", f"{kind[:-1]} unknown")
        if registry.faults[name]:
            return registry.faults[name].pop(0)(self, data)
        registry.fetches[name] += self.command == "GET"
        if kind == "manifests":
            return self.reply(200, data, {"Content-Type": json.loads(data)["mediaType"]})
        start = re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")
        return self.reply(206, data[int(start[1]) :]) if start else self.reply(200, data)

    do_HEAD = do_GET

    def do_PUT(self):
        registry, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        registry.requests.append((self.command, self.path, self.headers))
        repository, kind, name = re.fullmatch(r"/v2/(.+)/(manifests|blobs)/(.+)", self.path).groups()
        if not self._may(repository, "pull,push"):
            return self.refuse(401, "UNAUTHORIZED", "authentication required")
        if self.command == "POST":
            return self.reply(202, b"", {"Location": f"{self.path}{secrets.token_hex()}?state=a%3D"})
        if registry.faults["upload"]:
            return registry.faults["upload"].pop(0)(self, body)
        if kind == "manifests":
            registry.tags[f"{repository}:{name}"] = digest(body)
        elif not name.endswith(f"?state=a%3D&digest={digest(body)}"):
            return self.refuse(400, "DIGEST_INVALID", "wrong digest")
        registry.blobs[digest(body)] = body
        registry.holdings[repository].add(digest(body))
        return self.reply(201, b"")

    def do_POST(self):
        if self.path.startswith("/v2/"):
            return self.do_PUT()
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        return self._grant(
            form, (form["grant_type"], form["refresh_token"]) == ("refresh_token", self.server.password)
        )

    def _grant(self, asked, allowed):
        if not allowed or asked["service"] != "the, tests":
            return self.refuse(401, "UNAUTHORIZED", "wrong password")
        self.server.tokens[token := secrets.token_hex()] = asked["scope"]
        return self.reply(
            200, json.dumps({"token" if self.command == "GET" else "access_token": token}).encode()
        )

    def _may(self, repository, actions):
        registry, shown = self.server, self.headers["Authorization"] or ""
        if registry.realm:
            scope = registry.tokens.get(shown.removeprefix("Bearer "), "")
            return scope.startswith(f"repository:{repository}:{actions}")
        return not registry.password or shown == f"Basic {registry.credentials}"

    def refuse(self, status, code, message, headers=()):
        realm = self.server.realm
        challenge = f'Bearer realm="{realm}",service="the, tests"' if realm else 'Basic realm="tests"'
        body = json.dumps({"errors": [{"code": code, "message": message}]}).encode()
        self.reply(status, body, {"WWW-Authenticate": challenge, **dict(headers)})

    def reply(self, status, data, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass
