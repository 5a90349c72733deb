import pytest

from tests.support.local import CHECKOUT


@pytest.fixture
def built():
    def find(pattern):
        found = sorted((CHECKOUT / "dist").glob(pattern))
        assert found, "run `make test-packages`"
        return found

    return find
