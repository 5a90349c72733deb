"""Images and root files that users have put in the store.

An image is a manifest whose config and layers are uploads too, so that images share them. From the first
release's clients it is one whole archive.
"""

import asyncio
import bz2
import gzip
import lzma
import os
import tempfile
import weakref
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import BinaryIO

from sandboxd.errors import TemplateError
from sandboxd.model.layout import BadImage, Descriptor, ImageManifest, short
from sandboxd.model.template import LoadedImage
from sandboxd.model.units import MIB
from sandboxd.saved_images import Archive, Part, file_chunks, reading
from sandboxd.templates.blobs import Blob
from sandboxd.templates.images import Defaults
from sandboxd.templates.sources import policy
from sandboxd.templates.sources.contents import (
    Chunks,
    Contents,
    check_config_size,
    layer_name,
    read_config,
    verified,
)
from sandboxd.templates.store import Store

_Step = Callable[[], Awaitable[None]]

_NAME = "the uploaded image"
_DECOMPRESSORS = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ\0": lzma}


async def open_root(store: Store, rootfs: str) -> Contents:
    digest = await store.root_digest(rootfs)
    size = store.root(rootfs).stat().st_size
    return Contents([Blob(digest, partial(_stored, store, rootfs, digest), size=size)], Defaults())


async def open_image(store: Store, upload: str, wanted: str) -> Contents:
    await asyncio.to_thread(policy.check_upload, store.path)
    await store.check_upload(upload)
    if manifest := await asyncio.to_thread(store.manifest, upload):
        return await _from_manifest(store, manifest)
    # A build watches the disk by itself.
    archive = await _open_archive(store, store.root(upload).open("rb"), partial(asyncio.sleep, 0))
    image = await asyncio.to_thread(archive.image, wanted)
    check_config_size(_NAME, image.config.size)
    config = b"".join([chunk async for chunk in _member(f"the config of {_NAME}", image.config)])
    defaults, diff_ids = read_config(_NAME, config, len(image.layers))
    blobs = []
    for index, layer in enumerate(image.layers):
        read = partial(_member, layer_name(index + 1, layer.digest, _NAME), layer)
        blobs.append(Blob(layer.digest, read, diff_ids[index], layer.size, partial(_read_through, read)))
    return Contents(blobs, defaults)


async def split_archive(store: Store, archive: AsyncIterable[bytes], make_room: _Step) -> list[LoadedImage]:
    """Store each of an archive's images as a manifest and the parts that the store lacks."""
    loaded = []
    with await _spool(store, archive, make_room) as file:
        for names, image in await asyncio.to_thread((await _open_archive(store, file, make_room)).all):
            for part in image.parts:
                if store.lacks(part.digest):
                    chunks = _member(f"the blob {short(part.digest)} of {_NAME}", part)
                    await store.add_root(making_room(chunks, make_room))
            loaded.append(LoadedImage(names, await store.add_root(_from_thread(iter([image.manifest])))))
    return loaded


async def making_room(chunks: AsyncIterable[bytes], make_room: _Step) -> Chunks:
    async for chunk in chunks:
        await make_room()
        yield chunk


async def _from_manifest(store: Store, manifest: ImageManifest) -> Contents:
    def reader(part: Descriptor) -> Callable[[], Chunks]:
        return partial(_stored, store, part.digest, part.digest)

    for part in (manifest.config, *manifest.layers):
        if not store.root(part.digest).exists():
            raise TemplateError(
                f"{_NAME} lacks its blob {short(part.digest)}", "upload it again", origin="host"
            )
    check_config_size(_NAME, store.root(manifest.config.digest).stat().st_size)
    config = b"".join([chunk async for chunk in reader(manifest.config)()])
    defaults, diff_ids = read_config(_NAME, config, len(manifest.layers))
    pairs = zip(manifest.layers, diff_ids, strict=True)
    return Contents([Blob(it.digest, reader(it), diff_id, it.size) for it, diff_id in pairs], defaults)


def _stored(store: Store, root: str, digest: str) -> Chunks:
    path = store.root(root)
    chunks = _from_thread(file_chunks(path))
    return verified(chunks, digest, path.stat().st_size, lambda _: store.found_damaged(root))


def _member(what: str, part: Part) -> Chunks:
    def error(why: str) -> BadImage:
        return BadImage(f"{what} is damaged or cut short: {why}", "save it again")

    return verified(_from_thread(part.chunks()), part.digest, part.size, error)


async def _read_through(read: Callable[[], Chunks]) -> None:
    async for _ in read():
        pass


async def _from_thread(chunks: Iterator[bytes]) -> Chunks:
    while chunk := await asyncio.to_thread(next, chunks, b""):
        yield chunk


async def _open_archive(store: Store, file: BinaryIO, make_room: _Step) -> Archive:
    """Closes `file` once no part of the archive is held."""
    try:
        head = os.pread(file.fileno(), 6, 0)
        # Layers are read side by side, which a compressed archive does not allow.
        if module := next((it for magic, it in _DECOMPRESSORS.items() if head.startswith(magic)), None):
            with file, module.open(file) as packed, reading():
                file = await _spool(store, _from_thread(iter(lambda: packed.read(MIB), b"")), make_room)
        archive = await asyncio.to_thread(Archive, file)
    except BaseException:
        file.close()
        raise
    weakref.finalize(archive, file.close)
    return archive


async def _spool(store: Store, chunks: AsyncIterable[bytes], make_room: _Step) -> BinaryIO:
    """A file without a name, so that no crash leaves it behind."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile(dir=store.path))
        async for chunk in making_room(chunks, make_room):
            await asyncio.to_thread(file.write, chunk)
        file.seek(0)
        on_failure.pop_all()
    return file
