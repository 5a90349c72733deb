import pytest


@pytest.fixture(params=["bubblewrap", pytest.param("firecracker", marks=pytest.mark.host)])
def daemon(request):
    if request.param == "bubblewrap":
        yield request.getfixturevalue("start_daemon")()
        return
    testhost = request.getfixturevalue("testhost")
    yield testhost
    testhost.configure("")
    testhost.audit()
