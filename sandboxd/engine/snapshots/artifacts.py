"""A saved sandbox as an OCI artifact: its description is the config, and each of its files a layer.

The VMM's binary stays behind, since a host must not run a program that a registry hands it.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from sandboxd.backends.base import Site
from sandboxd.background import to_its_end
from sandboxd.engine.pool.disk import Disk
from sandboxd.engine.snapshots import packing, saved
from sandboxd.engine.snapshots.files_only import CHANGES
from sandboxd.engine.snapshots.packing import Packed
from sandboxd.engine.snapshots.saved import Saved
from sandboxd.errors import Conflict, InvalidRequest
from sandboxd.host.jail import MEMORY, SCRATCH_DISK, VM_STATE, is_read_only_drive
from sandboxd.model.checkpoint import CheckpointName, Exported
from sandboxd.model.layout import BadImage, Descriptor, ImageManifest, digest_of
from sandboxd.model.reference import Reference, parse_reference
from sandboxd.model.units import TIB
from sandboxd.recent import Recent
from sandboxd.templates.sources.pulls import Artifact, Pulls
from sandboxd.templates.sources.pushes import Pushes
from sandboxd.templates.sources.registries import Body
from sandboxd.templates.work import WorkFolder

_VERSION = 1
_CONFIG_TYPE = "application/vnd.sandboxd.saved.config.v1+json"
_FILE_TYPE = "application/vnd.sandboxd.saved.file.v1+zstd"
_AGAIN = "export it again"

Kind = Literal["checkpoint", "paused"]
_Bytes = Annotated[int, Meta(ge=0, le=8 * TIB)]


class _File(Struct):
    name: str
    #: With its holes and without.
    length: _Bytes
    data: _Bytes


class _Versioned(Struct):
    version: int


class Description(_Versioned, kw_only=True):
    kind: Kind
    #: A checkpoint's name, or a paused sandbox's id.
    name: CheckpointName
    saved: Saved
    #: The version of the VMM that saved its memory.
    vmm: str | None
    #: In the order of the layers.
    files: list[_File] = []


@dataclass(frozen=True)
class Found:
    """An artifact whose files have yet to be fetched."""

    reference: Reference
    artifact: Artifact
    description: Description


def describe(kind: Kind, name: str, entry: Saved, vmm: str | None) -> Description:
    return Description(_VERSION, kind=kind, name=name, saved=replace(entry, files={}), vmm=vmm)


def parse_destination(text: str) -> Reference:
    reference = parse_reference(text)
    # A guest's memory has its secrets, so it never goes to a registry that was only implied.
    if reference.digest or not text.removeprefix("docker://").lower().startswith(f"{reference.registry}/"):
        raise InvalidRequest(f"cannot export to {text!r}", "write REGISTRY/NAME:TAG, with the registry")
    return reference


class Artifacts:
    def __init__(self, site: Site, scratch: WorkFolder, disk: Disk) -> None:
        self._pulls, self._pushes, self._disk = Pulls(site, scratch), Pushes(site), disk
        #: Of the layers, which many saved sandboxes have links to.
        self._measured: Recent[tuple[int, int, int], Packed] = Recent(4096)

    async def close(self) -> None:
        await self._pulls.close()
        await self._pushes.close()

    async def push(
        self, reference: Reference, description: Description, folder: Path, *, only_copy: bool
    ) -> Exported:
        place = await self._pushes.destination(reference, only_copy=only_copy)
        blobs: list[tuple[Descriptor, Body]] = []
        for name in sorted(filter(_travels, os.listdir(folder))):
            packed = await self._measure(folder / name)
            description.files.append(_File(name, packed.length, packed.data))
            blobs.append((Descriptor(packed.digest, packed.size, _FILE_TYPE), partial(_send, folder / name)))
        text = msgspec.json.encode(description)
        config = Descriptor(digest_of(text), len(text), _CONFIG_TYPE)
        manifest = msgspec.json.encode(ImageManifest(config, [blob for blob, _ in blobs]))
        await self._pushes.push(reference, place, [*blobs, (config, lambda: text)], manifest)
        return Exported(reference.at(digest_of(manifest)), sum(blob.size for blob, _ in blobs))

    async def find(self, reference: Reference) -> Found:
        artifact = await self._pulls.open_artifact(reference, _CONFIG_TYPE, "an exported sandbox")
        try:
            if (version := msgspec.json.decode(artifact.config, type=_Versioned).version) > _VERSION:
                raise _too_new(reference, version)
            description = msgspec.json.decode(artifact.config, type=Description)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise BadImage(f"{reference} is damaged: {error}", _AGAIN) from None
        if description.saved.version > saved.VERSION:
            raise _too_new(reference, description.saved.version)
        names = {file.name for file in description.files if _travels(file.name)}
        if not len(names) == len(description.files) == len(artifact.layers):
            raise BadImage(f"{reference} is damaged: its files are not those of a sandbox", _AGAIN)
        if (CHANGES if description.saved.info.without_memory else MEMORY) not in names:
            raise BadImage(f"{reference} is damaged: the sandbox's state is missing", _AGAIN)
        if description.kind == "paused" and not (
            description.name == description.saved.info.id and re.fullmatch("sb-[0-9a-z-]+", description.name)
        ):
            raise BadImage(f"{reference} is damaged: {description.name!r} is not its sandbox's id", _AGAIN)
        return Found(reference, artifact, description)

    async def fetch(
        self, found: Found, folder: Path, at_hand: Callable[[str], Path | None]
    ) -> dict[str, str]:
        """Fill `folder`, and give its layers' names by digest. `at_hand` may have a layer's file already."""
        layers = {}
        for file, layer in zip(found.description.files, found.artifact.layers, strict=True):
            path, blob = folder / file.name, folder / "blob"
            if is_read_only_drive(file.name):
                layers[layer.digest] = file.name
                # A blob does not say how many zeros end its file.
                if (same := at_hand(layer.digest)) and same.stat().st_size == file.length:
                    os.link(same, path)
                    continue
            with self._disk.room_for(layer.size + file.data):
                with blob.open("wb") as writer:
                    async with aclosing(
                        found.artifact.read(f"{file.name} of {found.reference}", layer)
                    ) as chunks:
                        async for chunk in chunks:
                            await to_its_end(writer.write, chunk)
                try:
                    await to_its_end(packing.unpack, blob, path, file.length, file.data)
                except ValueError as error:
                    raise BadImage(f"{file.name} of {found.reference} is damaged: {error}", _AGAIN) from None
            path.chmod(0o444)
            await to_its_end(blob.unlink)
        return layers

    async def _measure(self, path: Path) -> Packed:
        stat = path.stat()
        key = stat.st_ino, stat.st_size, stat.st_mtime_ns
        if not is_read_only_drive(path.name):
            return await asyncio.to_thread(packing.measure, path)
        return self._measured.get(key) or self._measured.put(
            key, await asyncio.to_thread(packing.measure, path)
        )


def _travels(name: str) -> bool:
    return name in (VM_STATE, MEMORY, SCRATCH_DISK, CHANGES) or is_read_only_drive(name)


def _too_new(reference: Reference, version: int) -> Conflict:
    return Conflict(f"{reference} has format {version}, from a later sandboxd", "upgrade this host")


async def _send(path: Path) -> AsyncIterator[bytes]:
    with closing(packing.pack(path)) as pieces:
        while step := await to_its_end(lambda: next(pieces, None)):
            if step[0]:
                yield step[0]
