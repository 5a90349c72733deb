"""Docker's front: its addresses, versions and refusals."""

import pytest
from docker import APIClient
from docker.errors import APIError, DockerException

from tests.support.docker import DOCKER_TOKEN, Docker, over_tcp
from tests.support.local import ADMIN_TOKEN


def test_both_clients_agree_on_a_version(docker):
    assert docker("version", "--format", "{{.Server.APIVersion}} {{.Client.APIVersion}}") == "1.44 1.44"
    assert docker("info", "--format", "{{.OSType}} {{.DefaultRuntime}}") == "linux bubblewrap"
    assert docker.py.ping() and docker.py.api.api_version == "1.44"
    with APIClient(docker.address, version="1.99") as newer, pytest.raises(APIError, match="not between"):
        newer.info()


def test_an_unknown_call_is_refused_in_dockers_form(docker):
    assert "sandboxd does not support the Docker call GET /volumes" in docker.fails("volume", "ls")


def test_tcp_takes_only_its_own_token(local_daemon):
    with Docker(over_tcp(local_daemon)) as clients:
        assert "api.tokens.docker" in clients.fails("ps")
        local_daemon.configure(f'api.tokens.docker = "{DOCKER_TOKEN}"')
        try:
            assert clients("info", "--format", "{{.OSType}}") == clients.py.info()["OSType"] == "linux"
            for token in (ADMIN_TOKEN, "-", DOCKER_TOKEN[:-1]):
                with pytest.raises(DockerException, match="the token is wrong"):
                    APIClient(over_tcp(local_daemon, token))
        finally:
            local_daemon.configure("")
