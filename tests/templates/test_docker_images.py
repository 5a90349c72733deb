"""Images through Docker's two clients: pull, load, list, inspect, tag and remove."""

import json

import pytest
from docker.errors import APIError, ImageNotFound, NotFound

from tests.support.images import digest, docker_archive, entry, marked, oci_archive, tar


def test_a_pulled_image_is_known_by_name_and_id_until_its_last_name_goes(docker, client, registry):
    name = registry.push("open/app:v1", image := marked("one"))
    said = docker("pull", name)
    assert f"Digest: {image.digest}" in said and f"Downloaded newer image for {name}" in said
    assert "up to date" in docker("pull", name)
    (found,) = json.loads(docker("image", "inspect", name))
    assert found["RepoTags"] == [name] and found["RepoDigests"] == [f"{name[:-3]}@{image.digest}"]
    assert client.run("cat /mark", template=f"docker.{found['Id'][7:]}").stdout == b"one"
    assert registry.pulls(image) == 1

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


def test_images_keep_their_config_and_names_over_a_restart(docker, client, daemon, registry):
    settings = {"Cmd": ["cat", "/mark"], "Env": ["A=1"], "Labels": {"kind": "task"}, "Entrypoint": None}
    one, two = marked("one", settings=settings), marked("two")
    said = docker("load", stdin=docker_archive(v1=one, v2=two))
    assert said.splitlines() == ["Loaded image: app:v1", "Loaded image: app:v2"]
    (nameless,) = docker.py.images.load(oci_archive(latest=marked("three")))
    docker("pull", pulled := registry.push("open/app:v2", marked("pulled")))
    daemon.restart()

    registry.requests.clear()
    assert docker("run", "--rm", pulled, "cat", "/mark") == "pulled" and not registry.requests
    docker("rmi", "--force", pulled)
    found = docker.py.images.get("app:v1")
    assert found.id == digest(one.config) and found.attrs["Config"].items() >= settings.items()
    assert found.attrs["RootFS"]["Layers"] == [digest(layer) for layer in one.layers]
    assert docker("run", "--rm", "app:v1") == "one"
    assert docker.py.images.list(filters={"label": "kind=task"}) == [found]
    assert docker.py.images.list(filters={"dangling": True}) == [nameless]

    docker("tag", "app:v1", "app:v2")  # which leaves the second without a name
    assert docker("run", "--rm", "app:v2") == "one"
    assert {it["Deleted"] for it in docker.py.images.prune()["ImagesDeleted"]} == {
        digest(two.config),
        nameless.id,
    }
    assert docker.py.images.list() == [found]
    with pytest.raises(APIError, match="docker save"):
        docker.py.images.load(tar(entry("etc/passwd")))


def test_a_commit_has_the_containers_files_and_settings(docker, client):
    docker("load", stdin=docker_archive(v1=marked("one", settings={"Env": ["A=1"]})))
    box = docker("run", "-d", "-e", "B=2", "app:v1", "sleep", "100")
    docker("exec", box, "sh", "-c", "rm /mark; echo new >/new")
    assert "is using image" in docker.fails("rmi", "app:v1")
    docker("tag", "app:v1", "spare")
    docker("image", "prune", "--all", "--force")
    assert docker("rmi", "spare") == "Untagged: spare:latest"
    image = docker("commit", "-m", "why", "-c", "CMD cat /new; ls /mark || echo $A$B", box, "app:v2")
    assert docker("exec", box, "cat", "/new") == "new"
    docker("rm", "-f", box)
    docker("rmi", "app:v1")
    assert docker("inspect", "-f", "{{.Id}} {{.Comment}}", "app:v2") == f"{image} why"
    assert docker("run", "--rm", "app:v2").split() == ["new", "12"]
