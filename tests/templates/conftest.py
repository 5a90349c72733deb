import pytest

from tests.support.docker import Docker
from tests.support.local import LocalDaemon
from tests.support.registry import Registry


class BareDaemon(LocalDaemon):
    """With a store of its own and no python template. It takes any image of the tests' registry."""

    def __init__(self, registry):
        self._base = f'templates.python.enabled = false\nimages.registries = ["{registry.address}/open"]\n'
        super().__init__()

    def write_drop_in(self, text):
        super().write_drop_in(self._base + text)

    def start(self, wait_for_template=False):
        return super().start(wait_for_template)

    def files(self):
        """What the store holds, down to each image's folder."""
        kept = ("recipes/*", "recipes/pins/*", "roots/*", "images/*", "work/*")
        return {str(path.relative_to(self.store)) for pattern in kept for path in self.store.glob(pattern)}


@pytest.fixture(scope="session")
def registry():
    with Registry() as registry:
        yield registry


@pytest.fixture(scope="module")
def daemon(registry):
    with BareDaemon(registry) as daemon:
        yield daemon


@pytest.fixture
def client(daemon):
    with daemon.client() as client:
        yield client
        for box in client.list():
            box.destroy()
        for info in client.templates():
            if info.source != "config":
                client.remove_template(info.name)
    daemon.configure("")


@pytest.fixture(scope="module")
def docker(daemon):
    with Docker(daemon.docker_host) as clients:
        yield clients
