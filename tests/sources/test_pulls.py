"""Manifests and layers from a registry that misbehaves."""

import asyncio
import json
import threading
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd import HostOverloaded, Recipe, TemplateError
from sandboxd.model.layout import BadImage, Descriptor, Platform, choose_platform, read_manifest
from sandboxd.model.reference import parse_reference
from sandboxd.templates.sources.contents import read_config
from tests.support.images import Image, digest, tiny
from tests.support.registry import Registry


def cut(after):
    """Ignores a range, too."""
    return lambda handler, data: handler.reply(200, data[:after], {"Content-Length": len(data)})


def limited(seconds):
    return lambda handler, _: handler.refuse(429, "TOOMANYREQUESTS", "slow down", {"Retry-After": seconds})


def edited(registry, image, **changes):
    """Pushes it with another manifest."""
    name = registry.push("edited:1", image)
    data = json.dumps(json.loads(image.blobs[image.digest]) | changes).encode()
    registry.faults["1"] = [lambda handler, _: handler.reply(200, data)]
    return name


async def test_an_image_is_opened_with_one_request_for_each_file_and_no_layer(host, registry):
    settings = {"Env": ["A=b=c", "broken"], "Cmd": ["x"], "Volumes": {"/v": {}}, "User": "u", "Labels": None}
    image = tiny(settings=settings)
    name = registry.push("a:1", tiny(architecture="arm64"), image)
    assert await host.sources.resolve(parse_reference(name)) == registry.tags["a:1"]
    contents = await host.sources.open(Recipe(image=name, digest=registry.tags["a:1"]))
    assert [path.split("/")[-1] for _, path, _ in registry.requests] == [
        "1",
        image.digest,
        digest(image.config),
    ]
    assert [(it.name, it.size) for it in contents.blobs] == [
        (it["digest"], it["size"]) for it in image.packed
    ]
    assert [it.diff_id for it in contents.blobs] == list(map(digest, image.layers))
    found = contents.defaults
    assert (found.env, found.user, found.volumes) == ({"A": "b=c"}, "u", ["/v"])
    assert (found.config, found.id) == (settings, digest(image.config))


async def test_an_image_may_have_no_layers(host, registry):
    assert await host.read(registry.push("a:1", Image([]))) == []


async def test_a_cut_layer_goes_on_where_it_broke(host, registry):
    name, last = registry.push("a:1", image := tiny()), image.names[-1]
    registry.faults[last] = [cut(10), cut(5), cut(20), cut(30), cut(40)]
    assert await host.read(name) == image.names
    ranges = [headers["Range"] for _, path, headers in registry.requests if path.endswith(last)]
    assert ranges == [None, *(f"bytes={start}-" for start in (10, 10, 20, 30, 40))]


async def test_a_rate_limit_is_waited_out(host, registry):
    name = registry.push("a:1", image := tiny())
    registry.faults["1"], began = [limited(1)], time.monotonic()
    assert await host.read(name) == image.names
    assert time.monotonic() - began >= 1


@pytest.mark.parametrize(
    ("fault", "error", "said"),
    [
        (cut(10), HostOverloaded, "connection to the registry was cut"),
        (limited(0), HostOverloaded, "429 Too Many Requests: slow down"),
        (limited(600), HostOverloaded, "slow down; try again in 10"),
        (limited("Fri, 31 Dec 2100 00:00:00 GMT"), HostOverloaded, "slow down; try again in"),
        (lambda it, data: it.reply(200, data[::-1]), BadImage, "do not match its digest"),
        (lambda it, data: it.reply(200, data[:9]), BadImage, "it has 9 of its"),
        (lambda it, data: it.reply(200, data * 2), BadImage, "more than its"),
        (lambda it, _: it.refuse(404, "", "blob\nunknown"), TemplateError, "404 Not Found: blob unknown"),
        (lambda it, _: it.reply(307, b"", {"Location": it.path}), TemplateError, "redirects without end"),
        (lambda it, _: it.reply(307, b"", {"Location": "file:///a"}), TemplateError, "no address on the web"),
    ],
)
async def test_a_failure_says_which_layer_and_why(host, registry, fault, error, said):
    name, last = registry.push("a:1", image := tiny()), image.names[-1]
    registry.faults[last] = [fault] * 20
    with pytest.raises(error, match=rf"layer 2 \({last[7:19]}\) of {name}.*{said}"):
        await host.read(name)


async def test_a_pull_has_a_time_limit(host, registry):
    blob = (await host.open(registry.push("a:1", tiny()))).blobs[0]
    host.site.config = replace(host.site.config, timeouts=replace(host.site.config.timeouts, pull=0.05))
    registry.gates["a"] = threading.Event()
    for call in (anext(blob.read()), blob.confirm(), host.open(f"{registry.address}/a:1")):
        with pytest.raises(HostOverloaded, match=r"raise timeouts\.pull"):
            await call
    registry.gates["a"].set()


async def test_a_manifest_cannot_borrow_a_layer_of_another_repository(host, registry):
    private, own = tiny("private"), tiny("own")
    await host.read(registry.push("private:1", private))
    contents = await host.open(edited(registry, own, layers=private.packed))
    with pytest.raises(TemplateError, match=r"layer 2 .*blob unknown"):
        await contents.blobs[1].confirm()
    registry.requests.clear()
    for _ in range(2):
        await contents.blobs[0].confirm()
    assert [method for method, *_ in registry.requests] == ["HEAD"]


async def test_a_foreign_layers_address_is_never_followed(host, registry):
    with Registry() as elsewhere:
        elsewhere.push("a:1", foreign := tiny("foreign"))
        urls = [f"http://{elsewhere.address}/v2/a/blobs/{foreign.names[1]}"]
        with pytest.raises(TemplateError, match="blob unknown"):
            await host.read(edited(registry, tiny(), layers=[it | {"urls": urls} for it in foreign.packed]))
        assert not elsewhere.requests


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"schemaVersion": 1}, "schema 1"),
        ({"layers": []}, "has 0 layers, and its config lists 2"),
        ({"layers": [{"digest": "sha256:../../a", "size": 1}]}, "not a container image"),
        ({"config": {"digest": digest(b""), "size": 1, "mediaType": "chart"}}, "its config is chart"),
        ({"config": {"digest": digest(b""), "size": 1 << 30}}, "config of .* is over 4 MiB"),
        ({"annotations": {"a": "a" * (4 << 20)}}, "over 4 MiB"),
        ({"config": None, "manifests": []}, "no variant for the architecture linux/amd64"),
    ],
)
async def test_a_bad_manifest_is_refused(host, registry, changes, said):
    with pytest.raises(TemplateError, match=said):
        await host.open(edited(registry, tiny(), **changes))


async def test_a_pinned_manifest_must_match_its_digest(host, registry):
    name = registry.push("a:1", image := tiny())
    registry.blobs[image.digest] += b" "
    with pytest.raises(TemplateError, match="does not match its digest"):
        await host.sources.open(Recipe(image=name, digest=image.digest))


async def test_another_platform_is_refused_at_the_look_up(host, registry):
    with pytest.raises(BadImage, match="architecture linux/arm64"):
        await host.sources.resolve(parse_reference(registry.push("a:1", tiny(architecture="arm64"))))


async def test_a_read_that_is_given_up_leaves_the_next_alone(host, registry):
    name = registry.push("a:1", image := tiny())
    chunks = (await host.open(name)).blobs[0].read()
    await anext(chunks)
    await chunks.aclose()
    assert await asyncio.gather(host.read(name), host.read(name)) == [image.names] * 2


@given(st.permutations([None, ("unknown", "unknown"), ("linux", "amd64", "v3"), ("linux", "amd64")]))
def test_the_plainest_amd64_is_chosen_from_an_index(platforms):
    entries = [Descriptor(digest(b""), 0, platform=it and Platform(*it)) for it in platforms]
    assert choose_platform("a", entries).platform == Platform("linux", "amd64")


KEYS = "config layers manifests digest size rootfs diff_ids Env Volumes User os schemaVersion".split()  # noqa: SIM905
JSON = st.recursive(
    st.sampled_from([None, 0, 2, -1, "", "a=\ud800", digest(b"")]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
)


@given(JSON.map(lambda it: json.dumps(it).encode()) | st.binary(max_size=9))
def test_any_manifest_or_config_is_read_or_refused(data):
    for read in (lambda: read_manifest("the name", data), lambda: read_config("the name", data, 0)):
        try:
            assert read() is not None
        except BadImage as error:
            assert "the name" in error.message
