import pytest

from tests.support.world import world  # noqa: F401


@pytest.fixture(autouse=True)
def _leak_audit(testhost):
    yield
    testhost.audit()


@pytest.fixture
def client(testhost, _leak_audit):
    with testhost.client() as client:
        yield client
