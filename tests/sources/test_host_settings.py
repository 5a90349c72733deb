"""registries.conf, certs.d, proxies and policy.json. A made-up registry is reached only by our own proxy."""

import asyncio
import json
import ssl
import subprocess
from contextlib import suppress

import pytest
from yarl import URL

from sandboxd import HostOverloaded, Recipe, TemplateError
from sandboxd.errors import HostError
from sandboxd.model.reference import parse_reference
from sandboxd.templates.sources import policy
from sandboxd.templates.sources.locations import locations, proxy
from tests.support.certificates import certificate
from tests.support.images import digest, oci_archive, tiny
from tests.support.local import free_port
from tests.support.registry import Registry

ACCEPT, REJECT = [{"type": "insecureAcceptAnything"}], [{"type": "reject"}]
CONF = """
[[registry]]
prefix = "r.example/team"
location = "inside.example:5000/copy"
mirror = [
    {location = "tags.example/a", pull-from-mirror = "tag-only"},
    {location = "digests.example/a", pull-from-mirror = "digest-only", insecure = true},
]
[[registry]]
location = "r.example/team/closed"
blocked = true
[[registry]]
prefix = "*.lab.example"
insecure = true
mirror-by-digest-only = true
mirror = [{location = "m.example"}]
"""


def places(name):
    return [f"{'!' * it.insecure}{it.registry}/{it.repository}" for it in locations(parse_reference(name))]


async def test_registries_conf_says_where_an_image_is(host):
    host.write("etc/registries.conf", CONF)
    pin = digest(b"")
    assert places("r.example/team/x") == ["tags.example/a/x", "inside.example:5000/copy/x"]
    assert places(f"r.example/team/x@{pin}") == ["!digests.example/a/x", "inside.example:5000/copy/x"]
    assert places("r.example/teams/x") == ["r.example/teams/x"]
    assert places("a.b.lab.example/x") == ["!a.b.lab.example/x"]
    assert places(f"a.lab.example/x@{pin}") == ["m.example/x", "!a.lab.example/x"]
    assert places("a.lab.example.org/x") == ["a.lab.example.org/x"]
    with pytest.raises(TemplateError, match=r"registries\.conf blocks r\.example/team/closed"):
        places("r.example/team/closed:1")
    host.write("etc/registries.conf.d/a.conf", '[[registry]]\nlocation = "r.example/team/closed"')
    assert places("r.example/team/closed:1") == ["r.example/team/closed"]
    own = host.write(
        ".config/containers/registries.conf", "[registries.insecure]\nregistries = ['r.example']"
    )
    assert places("r.example/team/closed") == ["!r.example/team/closed"]
    own.write_text("[[registry")
    with pytest.raises(HostError, match=f"cannot read {own}"):
        places("r.example/x")


async def test_mirrors_go_first_and_the_registry_has_what_they_lack(host, registry):
    with Registry() as mirror:
        mirrors = [f"{{location = '{it}'}}" for it in (f"127.0.0.1:{free_port()}", f"{mirror.address}/copy")]
        host.write(
            "etc/registries.conf",
            f"[[registry]]\nlocation='{registry.address}'\nmirror=[{','.join(mirrors)}]",
        )
        name = registry.push("a:1", image := tiny())
        mirror.push("copy/a:1", image)
        del mirror.blobs[image.names[1]]
        assert await host.read(name) == image.names
        assert list(registry.fetches) == [image.names[1]]
        with pytest.raises(TemplateError, match=r"manifest unknown \(the mirror .*connection refused"):
            await host.read(f"{name}0")


@pytest.fixture
async def tunnel(monkeypatch):
    """Sets a proxy that leads every name to one of our registries."""
    target = []

    async def copy(reader, writer):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)
        writer.close()

    async def join(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        theirs = await asyncio.open_connection("127.0.0.1", target[-1].server_port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, theirs[1]), copy(theirs[0], writer))

    async with await asyncio.start_server(join, "127.0.0.1", 0) as server:
        for name in ("HTTPS_PROXY", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
        yield target.append


async def test_a_registry_behind_a_proxy_is_trusted_by_certs_d(host, tunnel):
    ca = certificate(host.folder, "ca")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate(host.folder, "server", "DNS:r.example", ca))
    context.load_verify_locations(ca[0])
    with Registry(tls=context) as registry:
        tunnel(registry)
        registry.push("a:1", image := tiny())
        assert await host.read(f"{registry.address}/a:1") == image.names
        with pytest.raises(TemplateError, match=r"certificate of r\.example is not trusted.*certs\.d"):
            await host.read("r.example/a:1")
        host.write("etc/certs.d/r.example/ca.crt", ca[0].read_text())
        assert await host.read("r.example/a:1") == image.names

        context.verify_mode = ssl.CERT_REQUIRED
        with pytest.raises((TemplateError, HostOverloaded)):
            await host.read("r.example/a:1")
        for suffix, file in zip(("cert", "key"), certificate(host.folder, "we", "DNS:we", ca), strict=True):
            host.write(f"etc/certs.d/r.example/we.{suffix}", file.read_text())
        assert await host.read("r.example/a:1") == image.names

        host.write(".docker/config.json", '{"auths": {"r.example": {"username": "u", "password": "p"}}}')
        registry.realm = f"http://{registry.address}/token"
        with pytest.raises(TemplateError, match="without TLS"):
            await host.read("r.example/a:1")


async def test_a_registry_elsewhere_gets_no_request_without_tls(host, registry, tunnel):
    tunnel(registry)
    registry.push("a:1", tiny())
    with pytest.raises((TemplateError, HostOverloaded), match=r"r\.example"):
        await host.read("r.example/a:1")
    assert not registry.requests


async def test_no_proxy_is_read_as_container_tools_read_it(host, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.example")
    monkeypatch.setenv("NO_PROXY", "a.example, *.b.example,c.example:5000,10.0.0.0/8")
    direct = ("a.example", "x.a.example", "x.b.example", "c.example:5000", "10.1.2.3", "localhost", "[::1]")
    assert {proxy(URL(f"https://{it}")) for it in direct} == {None}
    assert {proxy(URL(f"https://{it}")) for it in ("xa.example", "c.example", "11.0.0.1")} == {
        "http://proxy.example"
    }


def set_policy(host, default, **transports):
    host.write("etc/policy.json", json.dumps({"default": default, "transports": transports}))


async def test_what_the_policy_rejects_is_never_asked_for(host, registry):
    image = tiny()
    good, bad = registry.push("team/good:1", image), registry.push("team/bad:1", image)
    upload = await host.upload(oci_archive(v1=image))
    set_policy(host, REJECT, docker={f"{registry.address}/team": ACCEPT, bad.removesuffix(":1"): REJECT})
    for name in (bad, f"{registry.address}/teams/a:1", upload):
        for call in (host.open(name), host.sources.open(Recipe(image=name, digest=image.digest))):
            with pytest.raises(TemplateError, match=r"policy\.json rejects"):
                await call
    assert not registry.requests
    assert await host.read(good) == image.names
    set_policy(host, REJECT, **{"docker-archive": {"": ACCEPT}})
    assert await host.read(upload) == image.names
    set_policy(host, ACCEPT, docker={"*.example": REJECT})
    with pytest.raises(TemplateError, match="rejects"):
        policy.required_signatures(parse_reference("a.b.example:1/x"), None)
    host.write("etc/policy.json", "")
    with pytest.raises(HostError, match=r"cannot read .*policy\.json"):
        await host.read(good)


async def test_a_signature_that_the_policy_demands_is_checked(host, registry, monkeypatch):
    def gpg(*arguments, **options):
        argv = ["gpg", "--batch", "--homedir", host.folder, *arguments]
        return subprocess.run(argv, capture_output=True, check=True, **options).stdout

    name = registry.push("a:1", image := tiny())
    claim = {"identity": {"docker-reference": name}, "image": {"docker-manifest-digest": image.digest}}
    signed = {"critical": claim | {"type": "atomic container signature"}, "optional": {}}
    try:
        gpg("--passphrase", "", "--quick-generate-key", "signer", "rsa2048")
        signature = gpg("--sign", input=json.dumps(signed).encode())
        (host.folder / "key").write_bytes(gpg("--export"))
    finally:
        subprocess.run(["gpgconf", "--homedir", host.folder, "--kill", "gpg-agent"], check=True)
    set_policy(host, [{"type": "signedBy", "keyType": "GPGKeys", "keyPath": f"{host.folder}/key"}])
    host.write(
        ".config/containers/registries.d/a.yaml", f"default-docker: {{sigstore: 'file://{host.folder}'}}"
    )
    with pytest.raises(TemplateError, match=r"demands a signature: .*no signature exists") as caught:
        await host.open(name)
    assert caught.value.origin == "request"
    host.write(f"a@{image.digest.replace(':', '=')}/signature-1", "").write_bytes(signature)
    assert await host.read(name) == image.names
    assert registry.pulls(image) == 1

    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(HostError, match="only skopeo can check one"):
        await host.open(name)
