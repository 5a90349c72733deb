"""Every test here runs against both backends."""

import pytest

from sandboxd import SandboxdError


@pytest.fixture(scope="session", params=["bubblewrap", pytest.param("firecracker", marks=pytest.mark.host)])
def daemon(request):
    daemon = request.getfixturevalue("local_daemon" if request.param == "bubblewrap" else "testhost")
    with daemon.client() as client:
        assert client.status().backend == request.param
    return daemon


@pytest.fixture(scope="module")
def client(daemon):
    with daemon.client() as client:
        yield client
    if hasattr(daemon, "audit"):
        daemon.audit()


@pytest.fixture(scope="module")
def _shared(client):
    boxes = []
    yield boxes
    for box in boxes:
        box.destroy()


@pytest.fixture
def box(client, _shared):
    """One sandbox for a whole module, since each takes the emulator seconds."""
    try:
        _shared[-1].refresh()
    except (IndexError, SandboxdError):
        _shared.append(client.create("python", ttl=3600, env={"LAYER": "sandbox", "KEPT": "yes"}))
    return _shared[-1]
