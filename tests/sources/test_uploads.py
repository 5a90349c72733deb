"""Uploaded archives and manifests, as a build and the sweep read them."""

import asyncio
import bz2
import gzip
import io
import json
import lzma
import os
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd import InvalidRequest, Recipe, TemplateError
from sandboxd.engine.catalog.register import Register
from sandboxd.model.layout import BadImage
from sandboxd.saved_images import Archive
from sandboxd.templates.sources.uploads import split_archive
from tests.support.images import Image, digest, docker_archive, entry, oci_archive, symlink, tar, tiny


async def load(host, archive):
    loaded = await split_archive(host.store, host.stream(archive), partial(asyncio.sleep, 0))
    return {name: it.image for it in loaded for name in it.names}


def stored(host):
    return host.store.roots(float("inf"))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, partial(lzma.compress, preset=0)])
async def test_a_whole_archive_is_read_in_any_compression(host, compress):
    one, two = tiny("one"), tiny("two")
    assert await host.read(await host.upload(compress(oci_archive(a=one, b=two))) + "#b") == two.names
    saved = await host.upload(compress(docker_archive(a=one, b=two)))
    assert await host.read(f"{saved}#docker.io/library/app:b") == list(map(digest, two.layers))
    with pytest.raises(BadImage, match="cut short"):
        await host.read(await host.upload(compress(oci_archive(a=one))[:600]))


async def test_a_link_in_an_archive_leads_to_its_twin_and_never_to_the_host(host):
    layer = tar(entry("a"))
    listing = json.dumps([{"Config": "c.json", "Layers": ["1/layer.tar", "2/layer.tar"]}]).encode()
    files = (
        entry("./manifest.json", listing),
        entry("c.json", Image([layer] * 2).config),
        entry("1/layer.tar", layer),
    )
    twins = await host.upload(tar(*files, symlink("2/layer.tar", "../1/layer.tar")))
    assert await host.read(twins) == [digest(layer)] * 2
    with pytest.raises(BadImage, match="no such file"):
        await host.read(await host.upload(tar(*files, symlink("2/layer.tar", str(host.write("own", "x"))))))


async def test_an_archive_cannot_borrow_a_layer_by_its_name(host):
    image = tiny().damage(lambda _: b"something else")
    blob = (await host.open(await host.upload(oci_archive(a=image)))).blobs[1]
    with pytest.raises(BadImage, match=r"layer 2 .* do not match its digest"):
        await blob.confirm()


@pytest.mark.parametrize(("archive", "name"), [(oci_archive, "b"), (docker_archive, "app:b")])
async def test_loaded_images_share_their_blobs(host, archive, name):
    one, two = tiny("one"), tiny("two")
    images = await load(host, gzip.compress(archive(a=one, b=two)))
    assert await host.read(images[name]) == (two.names if name == "b" else list(map(digest, two.layers)))
    assert len(stored(host)) == 1 + 2 * 3  # the base, and of each a layer, a config and a manifest
    assert await load(host, archive(b=two)) == {name: images[name]}
    assert len(stored(host)) == 7


@pytest.mark.parametrize(
    ("data", "said"), [(b'{"manifests": []}', "is an index"), (b"{", "not a container image")]
)
async def test_json_that_is_no_manifest_is_refused(host, data, said):
    with pytest.raises(BadImage, match=said):
        await host.open(await host.upload(data))


@given(st.sampled_from([oci_archive(a=tiny()), docker_archive(a=tiny())]), st.data())
def test_an_archive_with_any_damage_is_read_or_refused(archive, data):
    place = data.draw(st.sampled_from([index for index, byte in enumerate(archive) if byte]))
    rest = data.draw(st.sampled_from([archive[place + 1 :], b""]))
    changed = archive[:place] + data.draw(st.binary(max_size=2)) + rest
    with suppress(TemplateError):
        for part in Archive(io.BytesIO(changed)).image("").parts:
            assert len(b"".join(part.chunks())) == part.size


async def test_a_damaged_blob_is_the_hosts_fault_and_is_wanted_again(host):
    archive = oci_archive(a=(image := tiny()))
    name = (await load(host, archive))["a"]
    for upload in (image.names[0], digest(image.config), name):
        host.store.root(upload).write_bytes(b"{damaged")
        with pytest.raises(TemplateError, match="is damaged; upload it again") as caught:
            await host.read(name)
        assert caught.value.origin == "host"
        await load(host, archive)
        assert await host.read(name) == image.names


async def test_the_sweep_spares_the_blobs_of_an_image_that_a_recipe_names(host):
    kept = tiny("kept")
    images = await load(host, oci_archive(kept=kept, unused=tiny("unused")))
    await host.store.recipes.save("t", recipe := Recipe(image=images["kept"]))
    for upload in stored(host):
        os.utime(host.store.root(upload), (1, 1))
    await (register := Register(host.site, host.store)).sweep_uploads({})
    assert stored(host) == set(kept.blobs)
    host.store.root(kept.names[0]).unlink()
    with pytest.raises(InvalidRequest, match=f"has no files '{kept.names[0]}'"):
        register.check("t", recipe, bool)
