"""Images in registries: their manifests, and their layers through mirrors, cuts and rate limits."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from sandboxd.backends.base import Site
from sandboxd.errors import HostOverloaded
from sandboxd.model.layout import (
    LARGEST_JSON,
    MANIFEST_TYPE,
    BadImage,
    Descriptor,
    ImageManifest,
    choose_platform,
    digest_of,
    read_artifact,
    read_manifest,
)
from sandboxd.model.reference import Reference
from sandboxd.model.units import format_duration
from sandboxd.recent import Recent
from sandboxd.templates.blobs import Blob
from sandboxd.templates.images import Defaults
from sandboxd.templates.sources import policy
from sandboxd.templates.sources.attempts import Attempts
from sandboxd.templates.sources.contents import (
    Chunks,
    Contents,
    check_config_size,
    layer_name,
    read_config,
    verified,
)
from sandboxd.templates.sources.failures import Failure, read_body
from sandboxd.templates.sources.locations import Location, locations
from sandboxd.templates.sources.registries import Registries
from sandboxd.templates.work import WorkFolder

_MANIFEST_TYPES = (
    MANIFEST_TYPE,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_DEEPEST_INDEX = 4
_CONFIRMS_AT_ONCE = 16


@dataclass(frozen=True)
class _Image:
    digest: str
    manifest: ImageManifest
    defaults: Defaults
    diff_ids: list[str]


@dataclass(frozen=True)
class Artifact:
    """Something other than an image. `read` takes what to call a layer in errors, and the layer."""

    digest: str
    config: bytes
    layers: list[Descriptor]
    read: Callable[[str, Descriptor], Chunks]


class Pulls:
    def __init__(self, site: Site, work: WorkFolder) -> None:
        self._site, self._work = site, work
        self._registries = Registries(site)
        #: By REPOSITORY@DIGEST, as is the next. An `open` mostly follows its `resolve` at once.
        self._images: Recent[str, _Image] = Recent(256)
        self._confirmed: Recent[str, bool] = Recent(16384)
        self._confirming = asyncio.Semaphore(_CONFIRMS_AT_ONCE)

    async def close(self) -> None:
        await self._registries.close()

    async def resolve(self, reference: Reference) -> str:
        await asyncio.to_thread(policy.required_signatures, reference, reference.digest)
        places = await asyncio.to_thread(locations, reference)
        return (await self._image(str(reference), reference, places)).digest

    async def open(self, reference: Reference, digest: str | None) -> Contents:
        name, digest = str(reference), digest or await self.resolve(reference)
        required = await asyncio.to_thread(policy.required_signatures, reference, digest)
        places = await asyncio.to_thread(locations, pinned := replace(reference, digest=digest))
        image = self._images.get(str(pinned)) or await self._image(name, pinned, places)
        await self._check_signatures(reference, digest, image.manifest, required)
        blobs = []
        for number, layer, diff_id in zip(itertools.count(1), image.manifest.layers, image.diff_ids):
            about = layer_name(number, layer.digest, name), reference, layer, places
            read, confirm = partial(self._read, *about), partial(self._confirm, *about)
            blobs.append(Blob(layer.digest, read, diff_id, layer.size, confirm))
        return Contents(blobs, image.defaults)

    async def open_artifact(self, reference: Reference, config_type: str, kind: str) -> Artifact:
        """`kind` says what such an artifact is, for errors."""
        name = str(reference)
        await asyncio.to_thread(policy.required_signatures, reference, reference.digest)
        places = await asyncio.to_thread(locations, reference)
        async with self._in_time(name):
            data = await self._manifest(name, reference.digest or reference.tag or "", places)
        manifest, digest = read_artifact(name, data, config_type, kind), digest_of(data)
        required = await asyncio.to_thread(policy.required_signatures, reference, digest)
        await self._check_signatures(reference, digest, manifest, required)
        config = await self._config(name, reference, manifest, places)
        return Artifact(
            digest, config, manifest.layers, lambda what, blob: self._read(what, reference, blob, places)
        )

    async def _check_signatures(
        self, reference: Reference, digest: str, manifest: ImageManifest, required: policy.Requirements
    ) -> None:
        if required:
            async with self._in_time(str(reference)), self._work.workspace() as work:
                await policy.check_signatures(self._site, reference, digest, manifest, required, work)

    async def _config(
        self, name: str, reference: Reference, manifest: ImageManifest, places: list[Location]
    ) -> bytes:
        check_config_size(name, manifest.config.size)
        chunks = self._read(f"the config of {name}", reference, manifest.config, places)
        return b"".join([chunk async for chunk in chunks])

    async def _image(self, name: str, reference: Reference, places: list[Location]) -> _Image:
        async with self._in_time(name):
            data = await self._manifest(name, reference.digest or reference.tag or "", places)
            if image := self._images.get(reference.at(digest := digest_of(data))):
                return image
            for _ in range(_DEEPEST_INDEX):
                if isinstance(manifest := read_manifest(name, data), ImageManifest):
                    break
                data = await self._manifest(name, choose_platform(name, manifest).digest, places)
            else:
                raise BadImage(f"the indexes of {name} lead only to other indexes")
            config = await self._config(name, reference, manifest, places)
        image = _Image(digest, manifest, *read_config(name, config, len(manifest.layers)))
        return self._images.put(reference.at(digest), image)

    async def _manifest(self, name: str, version: str, places: list[Location]) -> bytes:
        """`version` is a tag or a digest."""
        attempts, accept = Attempts(name, places), {"Accept": ", ".join(_MANIFEST_TYPES)}
        while True:
            try:
                request = self._registries.request("GET", attempts.location, f"manifests/{version}", accept)
                async with request as response:
                    data = await read_body(response, LARGEST_JSON)
                if ":" in version and digest_of(data) != version:
                    raise Failure("its manifest is damaged, and does not match its digest", "push it again")
                return data
            except Failure as failure:
                await attempts.failed(failure)

    async def _read(
        self, what: str, reference: Reference, blob: Descriptor, places: list[Location]
    ) -> Chunks:
        def damaged(why: str) -> BadImage:
            return BadImage(f"{what} is damaged or cut short: {why}", "push it again")

        began = asyncio.get_running_loop().time()
        download = self._download(Attempts(what, places), blob)
        async with aclosing(verified(download, blob.digest, blob.size, damaged)) as chunks:
            while True:
                async with self._in_time(what, began):  # not around the yield, which runs the reader's code
                    chunk = await anext(chunks, None)
                if chunk is None:
                    break
                yield chunk
        self._confirmed.put(reference.at(blob.digest), True)

    async def _download(self, attempts: Attempts, blob: Descriptor) -> Chunks:
        """Only ever from the registry: a foreign layer's own URLs could lead anywhere."""
        have = 0
        while True:
            wanted = {"Range": f"bytes={have}-"} if have else {}
            try:
                request = self._registries.request("GET", attempts.location, f"blobs/{blob.digest}", wanted)
                async with request as response:
                    position = have if response.status == 206 else 0  # a registry may ignore the range
                    async for chunk in response.content.iter_any():
                        if (position := position + len(chunk)) > have:
                            attempts.made_progress()
                            yield chunk[have - position :]
                            have = position
                return
            except Failure as failure:
                if have == blob.size > 0:
                    return
                await attempts.failed(failure)

    async def _confirm(
        self, what: str, reference: Reference, blob: Descriptor, places: list[Location]
    ) -> None:
        async with self._confirming, self._in_time(what):
            if not self._confirmed.get(reference.at(blob.digest)):
                await self._look_for(Attempts(what, places), f"blobs/{blob.digest}")
                self._confirmed.put(reference.at(blob.digest), True)

    async def _look_for(self, attempts: Attempts, path: str) -> None:
        with suppress(Failure):
            async with self._registries.request("HEAD", attempts.location, path, {}):
                return
        while True:  # not every registry answers a HEAD, and a refused one does not say why
            try:
                async with self._registries.request("GET", attempts.location, path, {"Range": "bytes=0-0"}):
                    return
            except Failure as failure:
                await attempts.failed(failure)

    @asynccontextmanager
    async def _in_time(self, what: str, began: float | None = None) -> AsyncIterator[None]:
        patience = self._site.config.timeouts.pull
        try:
            async with asyncio.timeout_at((began or asyncio.get_running_loop().time()) + patience):
                yield
        except TimeoutError:
            raise HostOverloaded(
                f"fetching {what} took over {format_duration(patience)}", "try again, or raise timeouts.pull"
            ) from None
