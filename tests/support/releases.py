"""Archives laid out as Firecracker's releases are, and a mirror that serves them."""

import hashlib
import io
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


def write_release(folder, version, programs=None):
    """Returns the archive and its SHA-256. Without `programs`, it holds scripts that only give a version."""
    script = f"#!/bin/sh\necho Firecracker v{version}\n".encode()
    folder.mkdir(parents=True, exist_ok=True)
    archive = folder / f"firecracker-v{version}-x86_64.tgz"
    with tarfile.open(archive, "w:gz", compresslevel=1) as tar:
        for name, content in (programs or {"firecracker": script, "jailer": script}).items():
            member = tarfile.TarInfo(f"release-v{version}-x86_64/{name}-v{version}-x86_64")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    sha256 = hashlib.sha256(archive.read_bytes()).hexdigest()
    (folder / f"{archive.name}.sha256.txt").write_text(f"{sha256}  {archive.name}\n")
    return archive, sha256


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def copyfile(self, source, target):
        target.write(source.read(10 if "/cut/" in self.path else -1))


@contextmanager
def mirror(folder):
    """Yields its port. What lies in a folder named `cut` breaks off."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
