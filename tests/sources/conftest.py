"""`Sources` in this process, on a host whose container settings are all the test's own."""

import asyncio
import os
import re
import subprocess
from types import SimpleNamespace

import pytest

from sandboxd.config import Config
from sandboxd.host.launcher.client import Ending
from sandboxd.model.layout import digest_of
from sandboxd.model.reference import parse_reference
from sandboxd.model.template import Recipe
from sandboxd.templates.sources import Sources, attempts, host_files, locations
from sandboxd.templates.store import Store
from tests.support.registry import Registry


async def _run(argv, env):
    done = await asyncio.to_thread(subprocess.run, argv, env=env, capture_output=True, text=True)
    return Ending(done.returncode, done.stderr)


class Host:
    def __init__(self, folder):
        self.folder = folder
        self.site = SimpleNamespace(config=Config(), launcher=SimpleNamespace(run=_run))
        self.store = Store(folder / "store")
        self.sources = Sources(self.site, self.store)

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    async def upload(self, data):
        return await self.store.add_root(self.stream(data))

    async def stream(self, data):
        yield data

    async def open(self, image):
        pin = "" if image.startswith("sha256:") else await self.sources.resolve(parse_reference(image))
        return await self.sources.open(Recipe(image=image, digest=pin))

    async def read(self, image):
        """The digest of each layer as it was read."""
        blobs = (await self.open(image)).blobs
        return [digest_of(b"".join([chunk async for chunk in blob.read()])) for blob in blobs]


@pytest.fixture
async def host(tmp_path, monkeypatch):
    for name in os.environ:
        if re.fullmatch(r"(?i)\w+_proxy|XDG_\w+|DOCKER_CONFIG|REGISTRY_AUTH_FILE|CONTAINERS_\w+", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(host_files, "SYSTEM", tmp_path / "etc")
    monkeypatch.setattr(locations, "_DOCKER_CERTS", tmp_path / "docker-certs")
    monkeypatch.setattr(attempts, "_PAUSES", (0, 0))
    yield (host := Host(tmp_path))
    await host.sources.close()


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry
