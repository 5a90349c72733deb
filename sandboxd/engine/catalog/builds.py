"""From a recipe to an image that is known to work."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from sandboxd.backends.base import Backend, Build, Image, Site
from sandboxd.engine.catalog.cache import Cache
from sandboxd.engine.catalog.setup import run_setup
from sandboxd.engine.launches import run_step
from sandboxd.engine.networks import Networks
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.pace import Pace
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.errors import HostError, SandboxLost, TemplateError
from sandboxd.guestlink import GuestLink
from sandboxd.host import journal
from sandboxd.model.ids import new_sandbox_id
from sandboxd.model.reference import parse_reference
from sandboxd.model.template import Recipe
from sandboxd.model.units import format_duration, format_size
from sandboxd.templates import oci
from sandboxd.templates.images import Defaults, disk_usage, image_key, plan, unpack_root
from sandboxd.templates.store import Note, Store

Progress = Callable[[str], None]

_LOOK_UPS_AT_ONCE = 8
_ATTEMPTS = 3
_DISK_CHECK_EVERY = 0.1


@dataclass(frozen=True)
class Order:
    """A `resident` template's image never waits for room in the cache."""

    name: str
    recipe: Recipe
    resident: bool
    progress: Progress


@dataclass(eq=False)
class Builds:
    _site: Site
    _backend: Backend
    _store: Store
    _cache: Cache
    _clones: Clones
    _reaper: Reaper
    _networks: Networks
    #: Each NUMA node's.
    _memory: dict[int, int]

    def __post_init__(self) -> None:
        self._turns = asyncio.Semaphore(self._site.config.images.build_concurrency)
        self._look_ups = asyncio.Semaphore(_LOOK_UPS_AT_ONCE)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def check_fits(self, name: str, recipe: Recipe) -> None:
        if recipe.memory > (most := max(self._memory.values())):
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
            return replace(recipe, digest=reference.digest or await oci.resolve(self._site, reference))

    async def cached(self, name: str, recipe: Recipe, fingerprint: str) -> Image | None:
        try:
            key = await self._key(recipe, fingerprint)
        except TemplateError:
            return None
        # A lock means that it has yet to pass its trial.
        sound = key in self._cache.notes and key not in self._locks and self._store.image(key).exists()
        return self._image(name, recipe, key) if sound else None

    async def image(self, order: Order) -> Image:
        """The image of a pinned recipe, built unless the cache has it."""
        self.check_fits(order.name, order.recipe)
        order.progress("reading the root files")
        key = await self._key(order.recipe, await self._backend.fingerprint())
        with self._cache.holding(key):
            order.progress("waiting for other builds")
            async with self._locks.setdefault(key, asyncio.Lock()):
                if not await self._cache.has(key):
                    async with self._turns:
                        await self._build(order, key)
            return self._image(order.name, order.recipe, key)

    async def _key(self, recipe: Recipe, fingerprint: str) -> str:
        root = (
            await self._store.root_digest(recipe.rootfs) if recipe.rootfs else recipe.digest or recipe.image
        )
        return image_key(recipe, root, fingerprint)

    def _image(self, name: str, recipe: Recipe, key: str) -> Image:
        return Image(name, key, self._store.image(key), plan(recipe, self._cache.notes[key].defaults)[1])

    async def _build(self, order: Order, key: str) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                if key not in self._cache.notes:
                    await self._watching_disk(self._assemble(order, key))
                await self._require(key)
                order.progress("trying a first sandbox")
                image = self._image(order.name, order.recipe, key)
                clone = await self._clones.make(image, self._node(), pace := Pace(awaited=True))
                await self._clones.prefault(clone, pace)
                self._clones.discard(clone)
                await self._require(key)
                return
            except BaseException as error:
                if isinstance(error, SandboxLost | HostError | OSError) and attempt < _ATTEMPTS:
                    journal.log("warning", "build_retried", f"{order.name}: {error}", template=order.name)
                    continue
                if key in self._cache.notes:
                    self._cache.delete(key)
                raise

    async def _require(self, key: str) -> None:
        if not await self._cache.has(key):
            raise HostError(f"{self._store.image(key)} was damaged or deleted as soon as it was built")

    async def _watching_disk(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        try:
            while not task.done():
                await self._cache.keep_disk_free()
                await asyncio.wait([task], timeout=_DISK_CHECK_EVERY)
            task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _node(self) -> int:
        return max(self._clones.plans, key=self._memory.__getitem__)

    async def _assemble(self, order: Order, key: str) -> None:
        async with self._store.work.workspace() as work:
            # Apart, so that the layers' room is free again before the disks take theirs.
            async with self._store.work.workspace() as unpacking:
                defaults = await self._unpack(order, unpacking / "root")
                (unpacking / "root").rename(work / "root")
            folder = work / "image"
            folder.mkdir()
            growth = await self._make(order, key, defaults, folder, work / "root")
            size = await asyncio.to_thread(disk_usage, folder) + growth * len(self._memory)
            order.progress("placing it in the cache")
            note = Note(template=order.name, size=size, defaults=defaults)
            await self._cache.add(folder, key, note, always=order.resident)

    async def _unpack(self, order: Order, root: Path) -> Defaults:
        recipe = order.recipe
        for upload in recipe.uploads:
            await self._store.check_upload(upload)
        if recipe.image:
            archive = self._store.root(recipe.image_upload) if recipe.image_upload else None
            return await oci.unpack_image(self._site, recipe, archive, root, order.progress)
        order.progress("unpacking the root files")
        await unpack_root(self._site.launcher, self._store.root(recipe.rootfs), root)
        return Defaults()

    async def _make(self, order: Order, key: str, defaults: Defaults, folder: Path, root: Path) -> int:
        steps, recipe = plan(order.recipe, defaults)
        timeouts, sandbox_id, node = self._site.config.timeouts, new_sandbox_id(), self._node()

        async def set_up(link: GuestLink) -> None:
            async with _within(timeouts.setup, "the set-up", "shorten it, or raise timeouts.setup"):
                if online := recipe.setup_network != "none":
                    await self._networks.connect(slot, link, recipe.setup_network, lambda: over)
                await run_setup(link, steps, self._store, order.progress)
                if online:
                    await self._networks.connect(slot, link, "none", lambda: over)

        async def warm_up(link: GuestLink) -> None:
            fix = "shorten `warmup`, or raise timeouts.boot"
            async with _within(timeouts.boot, "the boot and warm-up", fix):
                await link.prepare("template", recipe.workdir)
                if recipe.warmup:
                    order.progress("warming up")
                    await run_step(link, recipe, "warmup", recipe.warmup)

        limits = self._clones.limits(recipe, node)
        # Writing the snapshot puts a second copy of the guest's memory in the page cache.
        limits = dataclasses.replace(limits, memory=2 * limits.memory)
        slot = await self._reaper.hold(sandbox_id, key, node, limits)
        over = False
        try:
            draft = Image(order.name, key, folder, recipe)
            return await self._backend.build(
                Build(draft, root, slot, sandbox_id, warm_up, order.progress, set_up if steps else None)
            )
        finally:
            over = True
            await asyncio.wait([self._reaper.reap(sandbox_id)])


@asynccontextmanager
async def _within(seconds: float, what: str, fix: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise TemplateError(f"{what} took over {format_duration(seconds)}", fix) from None
