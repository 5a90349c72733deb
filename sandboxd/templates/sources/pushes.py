"""Put blobs and a manifest in a registry, under the host's settings for pulls."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sandboxd.backends.base import Site
from sandboxd.errors import Conflict, HostOverloaded
from sandboxd.model.layout import MANIFEST_TYPE, Descriptor
from sandboxd.model.reference import Reference
from sandboxd.model.units import format_duration
from sandboxd.templates.sources import policy
from sandboxd.templates.sources.attempts import Attempts
from sandboxd.templates.sources.failures import Failure
from sandboxd.templates.sources.locations import Location, locations
from sandboxd.templates.sources.registries import Body, Registries, upload_url


class Pushes:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._registries = Registries(site)

    async def close(self) -> None:
        await self._registries.close()

    async def destination(self, reference: Reference, *, only_copy: bool) -> Location:
        """Never a mirror. Raises if this host could not pull from there, or not its `only_copy` as pushed."""
        if await asyncio.to_thread(policy.required_signatures, reference, None, "push") and only_copy:
            raise Conflict(
                f"this host's policy.json wants {reference} signed, so it could not be imported as it is",
                "export it without removing it, and sign it",
            )
        return replace((await asyncio.to_thread(locations, reference, "push"))[-1], to_push=True)

    async def push(
        self, reference: Reference, place: Location, blobs: Sequence[tuple[Descriptor, Body]], manifest: bytes
    ) -> None:
        """The manifest goes last, so the tag never names half an artifact."""
        for blob, body in blobs:
            await self._persist(reference, place, partial(self._put_blob, place, blob, body))
        await self._persist(reference, place, partial(self._put_manifest, place, reference, manifest))

    async def _persist(
        self, reference: Reference, place: Location, step: Callable[[], Awaitable[None]]
    ) -> None:
        attempts, patience = Attempts(str(reference), [place], "push"), self._site.config.timeouts.pull
        while True:
            try:
                async with asyncio.timeout(patience):
                    return await step()
            except Failure as failure:
                await attempts.failed(failure)
            except TimeoutError:
                raise HostOverloaded(
                    f"pushing a blob of {reference} took over {format_duration(patience)}",
                    "try again, or raise timeouts.pull",
                ) from None

    async def _put_blob(self, place: Location, blob: Descriptor, body: Body) -> None:
        with suppress(Failure):
            async with self._registries.request("HEAD", place, f"blobs/{blob.digest}", {}):
                return
        async with self._registries.request("POST", place, "blobs/uploads/", {}) as response:
            url = upload_url(response, blob.digest, place)
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(blob.size)}
        async with self._registries.request("PUT", place, url, headers, body):
            pass

    async def _put_manifest(self, place: Location, reference: Reference, manifest: bytes) -> None:
        path, headers = f"manifests/{reference.tag}", {"Content-Type": MANIFEST_TYPE}
        async with self._registries.request("PUT", place, path, headers, lambda: manifest):
            pass
