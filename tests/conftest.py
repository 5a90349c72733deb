import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from sandboxd.host.files import remove_tree
from tests.support.host_runs import HostRuns
from tests.support.local import LocalDaemon
from tests.support.testhost import Host

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.register(HostRuns())


def pytest_make_parametrize_id(val, argname):
    """Archives hold the time of their making, and xdist's workers must agree on every test's name."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def testhost():
    """With a small pool: every leak audit waits for it to fill."""
    host, drop_in = Host(), "/etc/sandboxd/conf.d/80-tests.toml"
    host.run(f"echo 'pool.size = 1' >{drop_in}")
    host.configure("")
    yield host
    host.run(f"rm -f {drop_in}")
    host.configure("")


@pytest.fixture(scope="session")
def local_daemon():
    """A bubblewrap daemon that all tests share: leave it as you found it."""
    with LocalDaemon() as daemon:
        yield daemon


@pytest.fixture(scope="session")
def docker(local_daemon):
    """The `docker` CLI and docker-py, at the shared bubblewrap daemon."""
    from tests.support.docker import Docker

    with Docker(local_daemon.docker_host) as clients:
        yield clients


@pytest.fixture
async def memory():
    """An engine on the in-memory backend, in virtual time. The test ends in a leak audit."""
    from tests.support.memory.host import memory_host  # the engine takes a while to import

    async with memory_host() as host:
        yield host
        await host.audit()


@pytest.fixture(scope="session")
def _spare_stores():
    """Stores whose python image is built already, which takes seconds."""
    stores = []
    yield stores
    for store in stores:
        remove_tree(store)


@pytest.fixture
def start_daemon(_spare_stores):
    """Starts a bubblewrap daemon of the test's own, with a config drop-in."""

    def put_back(store):
        remove_tree(store / "recipes")
        remove_tree(store / "history")
        _spare_stores.append(store)

    with ExitStack() as stack:

        def start(drop_in=""):
            store = _spare_stores.pop() if _spare_stores else Path(tempfile.mkdtemp(prefix="sandboxd-store-"))
            stack.callback(put_back, store)
            return stack.enter_context(LocalDaemon(drop_in, store))

        yield start
