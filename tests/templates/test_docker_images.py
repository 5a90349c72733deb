"""Images through Docker's two clients: pull, load, list, inspect, tag and remove."""

import json

import pytest
from docker.errors import ImageNotFound, NotFound

from tests.support.images import marked


def test_a_pulled_image_is_known_by_name_and_id_until_its_last_name_goes(docker, client, registry):
    name = registry.push("open/app:v1", image := marked("one"))
    said = docker("pull", name)
    assert f"Digest: {image.digest}" in said and f"Downloaded newer image for {name}" in said
    assert "up to date" in docker("pull", name)
    (found,) = json.loads(docker("image", "inspect", name))
    assert found["RepoTags"] == [name] and found["RepoDigests"] == [f"{name[:-3]}@{image.digest}"]
    assert client.run("cat /mark", template=f"docker.{found['Id'][7:]}").stdout == b"one"

    docker("tag", found["Id"][7:19], "mine")
    assert docker.py.images.get("docker.io/library/mine:latest").tags == [name, "mine:latest"]
    assert docker("images", "--format", "{{.Repository}} {{.Tag}}", "mi*") == "mine latest"
    assert "several repositories" in docker.fails("rmi", found["Id"])
    assert docker("rmi", name) == f"Untagged: {name}"
    assert docker("rmi", "mine").splitlines() == ["Untagged: mine:latest", f"Deleted: {found['Id']}"]
    assert client.templates() == [] and docker.py.images.list() == []
    with pytest.raises(ImageNotFound):
        docker.py.images.get("mine")


def test_a_pull_that_cannot_be_made_says_why(docker, client, registry):
    closed = registry.push("closed/app:v1", image := marked("closed"))
    assert "images.registries" in docker.fails("pull", closed) and not registry.pulls(image)
    with pytest.raises(NotFound, match="manifest unknown"):
        docker.py.images.pull(f"{registry.address}/open/absent:v1")
    assert "linux/amd64" in docker.fails("pull", "--platform", "linux/arm64", closed)
    assert client.templates() == []
