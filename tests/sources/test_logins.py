"""Credentials: where they come from, and who gets to see them."""

import asyncio
import base64
import json
from dataclasses import replace

import pytest

from sandboxd import HostOverloaded, TemplateError
from sandboxd.errors import HostError
from sandboxd.templates.sources.credentials import find_credentials
from sandboxd.templates.sources.locations import Location
from tests.support.images import tiny
from tests.support.local import free_port
from tests.support.registry import Registry

both_kinds = pytest.mark.parametrize("bearer", [False, True], ids=["basic", "bearer"])


def login(password):
    return {"auth": base64.b64encode(f"user:{password}".encode()).decode()}


def docker_config(host, **settings):
    host.write(".docker/config.json", json.dumps(settings))


def helper(host, script):
    text = f'#!/bin/sh\n[ "$1" = get ] && cat >>~/asked && echo >>~/asked\n{script}\n'
    host.write("bin/docker-credential-ours", text).chmod(0o755)


def answering(secret, user="user"):
    return f"echo '{json.dumps({'Username': user, 'Secret': secret})}'"


def asked(host):
    return (host.folder / "asked").read_text().split()


@both_kinds
async def test_a_login_counts_at_once_and_a_wrong_one_is_not_shown(host, bearer):
    with Registry("pass:wörd", bearer=bearer) as registry:
        name = registry.push("a:1", image := tiny())
        for auths in ({}, {registry.address: login("mistaken")}):
            docker_config(host, auths=auths)
            with pytest.raises(TemplateError, match=r"401.*`docker login`") as caught:
                await host.read(name)
            assert "mistaken" not in str(caught.value)
        docker_config(host, auths={f"https://{registry.address}/v2/": login("pass:wörd")})
        assert await host.read(name) == image.names


async def test_a_public_repository_costs_one_token(host):
    with Registry(bearer=True) as registry:
        await host.read(registry.push("a:1", tiny()))
        registry.requests.clear()
        await host.open(registry.push("b:1", tiny()))
        assert (len(registry.tokens), len(registry.requests)) == (2, 3)


@both_kinds
async def test_the_helper_is_asked_again_when_its_secret_expires_in_mid_pull(host, bearer):
    with Registry("first", bearer=bearer) as registry:
        docker_config(host, credHelpers={registry.address: "ours"}, auths={registry.address: login("old")})
        helper(host, answering("first"))
        contents = await host.open(registry.push("a:1", image := tiny()))
        registry.password, registry.tokens = "second", {}
        helper(host, answering("second"))

        async def read(blob):
            return b"".join([chunk async for chunk in blob.read()])

        assert await asyncio.gather(*map(read, contents.blobs)) == [image.blobs[it] for it in image.names]
        assert asked(host) == [registry.address] * 2


async def test_a_registry_may_change_how_it_is_logged_in_to(host):
    with Registry(bearer=True) as registry:
        await host.read(registry.push("a:1", image := tiny()))
        registry.realm, registry.password = None, "secret"
        docker_config(host, auths={registry.address: login("secret")})
        assert await host.read(f"{registry.address}/a:1") == image.names
        registry.realm, registry.password = f"http://127.0.0.1:{free_port()}/token", None
        with pytest.raises(HostOverloaded, match="connection refused"):
            await host.read(f"{registry.address}/a:1")
        registry.realm = None
        assert await host.read(registry.push("b:1", image)) == image.names


async def test_an_expiry_may_be_told_by_a_403(host):
    with Registry(bearer=True) as registry:
        name = registry.push("a:1", image := tiny())
        registry.faults[image.names[0]] = [lambda it, _: it.refuse(403, "DENIED", "it has expired")]
        assert await host.read(name) == image.names
        assert len(registry.tokens) == 2


@pytest.mark.parametrize("from_helper", [False, True])
async def test_an_identity_token_is_traded_for_access(host, from_helper):
    with Registry("identity", bearer=True) as registry:
        helper(host, answering("identity", "<token>"))
        entry = {} if from_helper else login("") | {"identitytoken": "identity"}
        docker_config(host, auths={registry.address: entry}, credsStore="ours" if from_helper else "")
        assert await host.read(registry.push("a:1", image := tiny())) == image.names


async def test_a_broken_helper_is_named_and_a_broken_store_stops_no_public_pull(host):
    with Registry(bearer=True) as registry:
        name = registry.push("a:1", image := tiny())
        docker_config(host, credHelpers={registry.address: "ours"})
        with pytest.raises(HostError, match="docker-credential-ours was not found"):
            await host.read(name)
        helper(host, "echo the keyring is locked; exit 1")
        with pytest.raises(HostError, match=r"docker-credential-ours gave no .* the keyring is locked"):
            await host.read(name)
        docker_config(host, credsStore="ours")
        assert await host.read(name) == image.names


async def test_a_redirect_gets_no_credentials_even_if_it_asks(host):
    with Registry("secret") as registry, Registry() as storage:
        docker_config(host, auths={registry.address: login("secret")})
        name = registry.push("a:1", image := tiny())
        storage.push("a:1", image)
        signed = f"/v2/a/blobs/{image.names[1]}?sign=a%2Fb%3D%7E"
        moved = {"Location": f"http://{storage.address}{signed}"}
        registry.faults[image.names[1]] = [lambda it, _: it.reply(307, b"", moved)] * 9
        assert await host.read(name) == image.names
        storage.realm = f"http://{storage.address}/token"
        with pytest.raises(TemplateError, match="401") as caught:
            await host.read(name)
        assert "sign=" not in str(caught.value)
        assert {(path, headers["Authorization"]) for _, path, headers in storage.requests} == {(signed, None)}


async def test_the_files_are_read_in_order_and_the_longest_name_wins(host):
    def password(repository="team/a", registry="r.example", helpers=()):
        location = Location(registry, repository, False, helpers)
        found = find_credentials(location, host.site.config.images.auth_file)
        return found and found.password

    assert password() is None
    host.write(".dockercfg", json.dumps({"r.example": login("oldest")}))
    assert password() == "oldest"
    for name in (".docker/config.json", ".config/containers/auth.json", "run/containers/auth.json"):
        host.write(name, "\ufeff" + json.dumps({"auths": {"r.example": login(name)}}) + "\r\n")
        assert password() == name
    auths = {"r.example/team": login("team"), "r.example/team/a": {"username": "u", "password": "a"}}
    own = host.write("own", json.dumps({"auths": auths | {"https://index.docker.io/v1/": login("hub")}}))
    host.site.config = replace(host.site.config, images=replace(host.site.config.images, auth_file=own))
    assert [password(it) for it in ("team/a", "team/ab", "teams/a")] == [
        "a",
        "team",
        ".config/containers/auth.json",
    ]
    assert (password(registry="docker.io"), password(registry="r.example:1")) == ("hub", None)
    helper(host, answering("for all"))
    assert password(helpers=("ours", "containers-auth.json")) == "for all"
    helper(host, "echo credentials not found in native keychain; exit 1")
    assert password(helpers=("ours", "containers-auth.json")) == "a"
    own.write_text('{"auths": {"r.example": {"auth": "secret!"}}}')
    with pytest.raises(HostError, match=f"cannot read {own}") as caught:
        password()
    assert "secret" not in str(caught.value)
