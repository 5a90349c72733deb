import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from sandboxd.host.files import remove_tree
from tests.support.local import LocalDaemon
from tests.support.memory.host import memory_host
from tests.support.testhost import Host

# Set by `tools/testhost watch`: what has passed is not run again after a lock-up of the emulator.
PROGRESS = os.environ.get("TESTHOST_PROGRESS")
_passed = {}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if PROGRESS:
        passed = set(Path(PROGRESS).read_text().splitlines())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]
    for item in items:
        if item.path.parent.name == "host":
            item.add_marker(pytest.mark.host)
        if item.get_closest_marker("host"):
            # The emulator can lose a guest. The summary counts these reruns.
            lost = ["SandboxLost", "SandboxNotRunningException"]  # ours, and the E2B SDK's
            item.add_marker(pytest.mark.flaky(reruns=1, only_rerun=lost))


def pytest_runtest_logreport(report):
    _passed[report.nodeid] = report.passed and (report.when == "setup" or _passed[report.nodeid])
    if PROGRESS and report.when == "teardown" and _passed[report.nodeid]:
        with open(PROGRESS, "a") as file:
            file.write(f"{report.nodeid}\n")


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


@pytest.fixture
async def memory():
    """An engine on the in-memory backend, in virtual time. The test ends in a leak audit."""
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
