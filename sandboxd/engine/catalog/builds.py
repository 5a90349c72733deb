"""From a recipe to an image that is known to work."""

import asyncio
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec.structs import replace

from sandboxd.backends.base import Backend, Image, Site
from sandboxd.engine.catalog.boots import Boots, Progress
from sandboxd.engine.catalog.cache import Cache
from sandboxd.engine.catalog.entries import Entry, make_entry
from sandboxd.engine.catalog.setup import Order, SetUp, root_of
from sandboxd.engine.catalog.starts import Starts
from sandboxd.engine.networks import Networks
from sandboxd.errors import HostError, SandboxLost, TemplateError
from sandboxd.model.reference import parse_reference
from sandboxd.model.template import Recipe
from sandboxd.model.units import format_size
from sandboxd.templates.blobs import Blob
from sandboxd.templates.images import image_key, plan
from sandboxd.templates.sources import Sources
from sandboxd.templates.store import Note, Store

_LOOK_UPS_AT_ONCE = 8


@dataclass(eq=False)
class Builds:
    _site: Site
    _backend: Backend
    _store: Store
    _cache: Cache
    _sources: Sources
    _set_up: SetUp
    _boots: Boots
    _starts: Starts
    _networks: Networks

    def __post_init__(self) -> None:
        self._turns = asyncio.Semaphore(self._site.config.images.build_concurrency)
        self._look_ups = asyncio.Semaphore(_LOOK_UPS_AT_ONCE)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def check_fits(self, name: str, recipe: Recipe) -> None:
        if recipe.memory > (most := self._boots.most_memory):
            raise TemplateError(
                f"template {name!r} asks for {format_size(recipe.memory)} of memory, and this host's largest"
                f" NUMA node has {format_size(most)}",
                "give it less",
            )
        self._networks.check(recipe.setup_network)

    async def pin(self, recipe: Recipe, progress: Progress) -> Recipe:
        """With the digest that its image has in the registry now, unless it has one already."""
        if recipe.digest or not recipe.image or recipe.image_upload:
            return recipe
        reference = parse_reference(recipe.image)
        progress(f"looking up {reference}")
        async with self._look_ups:
            # Also for a name with a digest, which could otherwise borrow another repository's cached image.
            return replace(recipe, digest=await self._sources.resolve(reference))

    async def blobs(self, recipe: Recipe) -> list[Blob]:
        """None for an image that was uploaded as one archive, which would have to be unpacked to tell."""
        if recipe.image_upload and not await asyncio.to_thread(self._store.manifest, recipe.image_upload):
            return []
        return (await self._sources.open(await self.pin(recipe, lambda _: None))).blobs

    async def cached(self, name: str, recipe: Recipe, fingerprint: str) -> Image | None:
        try:
            key = await self._key(recipe, fingerprint, resident=False)
        except TemplateError:
            return None
        # A lock means that it has yet to pass its trial.
        sound = key in self._cache.notes and key not in self._locks and self._store.image(key).exists()
        return self._image(name, recipe, key, resident=False) if sound else None

    async def image(self, order: Order) -> Image:
        """The image of a pinned recipe, built unless the cache has it."""
        self.check_fits(order.name, order.recipe)
        order.progress("reading the root files")
        key = await self._key(order.recipe, await self._backend.fingerprint(), resident=order.resident)
        with self._cache.holding(key):
            order.progress("waiting for other builds")
            async with self._locks.setdefault(key, asyncio.Lock()):
                if not await self._cache.has(key):
                    async with self._turns:
                        await self._build(order, key)
            return self._image(order.name, order.recipe, key, resident=order.resident)

    def _needs_blank(self, recipe: Recipe, *, resident: bool) -> bool:
        """Otherwise it is built with a snapshot, for its warm-up or for the pool that it asks for."""
        asks = resident or recipe.warmup or (recipe.prefault and recipe.pool != 0)
        return self._backend.capabilities.snapshots and not asks

    async def _key(self, recipe: Recipe, fingerprint: str, *, resident: bool) -> str:
        root = (
            await self._store.root_digest(recipe.rootfs) if recipe.rootfs else recipe.digest or recipe.image
        )
        return image_key(recipe, root, f"{fingerprint} {self._needs_blank(recipe, resident=resident)}")

    def _image(self, name: str, recipe: Recipe, key: str, *, resident: bool) -> Image:
        note = self._cache.notes[key]
        root, needs_blank = (
            root_of(self._store, note.layers, note.defaults),
            self._needs_blank(recipe, resident=resident),
        )
        return Image(name, key, self._store.image(key), plan(recipe, note.defaults)[1], root, needs_blank)

    async def _build(self, order: Order, key: str) -> None:
        name, recipe, progress = order.name, order.recipe, order.progress
        needs_blank = self._needs_blank(recipe, resident=order.resident)

        async def fill(folder: Path) -> Note:
            contents = await self._sources.open(recipe)
            layers = await self._set_up.layers(order, contents, held)
            note = Note(template=name, size=0, defaults=contents.defaults, layers=layers)
            if self._backend.capabilities.snapshots and not needs_blank:
                root = root_of(self._store, layers, note.defaults)
                draft = Image(name, key, folder, plan(recipe, note.defaults)[1], root)
                note.size = await self._boots.snapshot(draft, progress)
            return note

        async def try_out() -> None:
            image = self._image(name, recipe, key, resident=order.resident)
            if needs_blank:
                progress("booting a blank guest of its size")
                try:
                    image = await self._starts.for_build(image, held)
                except (SandboxLost, HostError) as error:  # the boot has had all its attempts
                    cause = f"a blank guest of its size does not start: {error.message}"
                    raise TemplateError(cause, error.hint, origin="host") from None
            # A template that is built at its first use is tried by that use, which is waiting.
            if not needs_blank or recipe.pool != 0:
                progress("trying a first sandbox")
                await self._boots.try_out(image)

        if needs_blank:
            self._starts.expect(recipe)
        with ExitStack() as held:
            await make_entry(
                self._store, self._cache, Entry(key, name, fill, try_out, progress, order.resident)
            )
