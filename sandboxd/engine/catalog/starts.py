"""How an image's sandboxes start at a given size: from a snapshot of its own, or as a blank's clones."""

import asyncio
import copy
import dataclasses
import hashlib
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from sandboxd.backends.base import Backend, Image, Site
from sandboxd.background import Background, as_error
from sandboxd.engine.catalog.boots import Boots, blank_recipe
from sandboxd.engine.catalog.cache import Cache
from sandboxd.engine.catalog.entries import Entry, make_entry
from sandboxd.engine.pool.demand import DemandPools
from sandboxd.errors import SandboxdError
from sandboxd.host import journal
from sandboxd.model.sandbox import Size
from sandboxd.model.template import Recipe
from sandboxd.templates.images import Defaults
from sandboxd.templates.store import Note, Store

Wait = Callable[[asyncio.Event], Awaitable[object]]

# An image is popular if it has `images.promote_after` sandboxes within this many seconds.
_POPULAR_WITHIN = 600.0


@dataclass
class _Boot:
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    error: SandboxdError | None = None


@dataclass(eq=False)
class Starts:
    _site: Site
    _backend: Backend
    _store: Store
    _cache: Cache
    _boots: Boots
    _pools: DemandPools

    def __post_init__(self) -> None:
        self._fingerprint = ""
        self._under_way: dict[str, _Boot] = {}
        #: For each snapshot that may be worth taking, when its count began and how far it has come.
        self._uses: OrderedDict[str, tuple[float, int]] = OrderedDict()
        self._work = Background()

    async def choose(self, image: Image, size: Size, count: int, wait: Wait = asyncio.Event.wait) -> Image:
        """What `count` sandboxes of a built image start from. `wait` waits for a boot's end."""
        recipe = replace(image.recipe, **size) if size else image.recipe
        if not image.needs_blank and recipe == image.recipe:
            return image
        own = self._own(image, recipe)
        if not self._backend.capabilities.snapshots:
            start = dataclasses.replace(own, key=image.key, path=image.path)
        elif recipe.warmup or await self._is_ready(own):
            start = await self._ready(own, wait)
        else:
            # No create waits for a promotion, so it must not take the turn of a boot that one waits for.
            if self._is_popular(own.key, count) and not self._under_way:
                del self._uses[own.key]
                self._begin(own)
            start = dataclasses.replace(
                image, recipe=recipe, needs_blank=True, blank=await self.blank(recipe, wait)
            )
        if count and (start.blank or image.needs_blank or recipe.pool != 0):
            self._pools.use(start.blank or start, count)
        return start

    async def for_build(self, image: Image, held: ExitStack) -> Image:
        """What a build's own sandbox starts from. `held` keeps that in the cache."""
        start = await self.choose(image, {}, 0)
        for key in start.keys:
            held.enter_context(self._cache.holding(key))
        return start

    async def blank(self, sized: Recipe, wait: Wait = asyncio.Event.wait) -> Image:
        """Booted if need be, and with a pool."""
        self._fingerprint = self._fingerprint or await self._backend.fingerprint()
        blank = await self._ready(self._blank(sized), wait)
        self._pools.use(blank, 0)
        return blank

    def expect(self, sized: Recipe) -> None:
        """Have this size's blank booted while an image is being pulled."""
        self._work.start(self.blank(sized))

    def pool_of(self, image: Image) -> str:
        """The pool that serves a built image at its own size."""
        if not image.needs_blank:
            return image.pool
        own = self._own(image, image.recipe).pool
        return own if self._pools.has(own) else self._blank(image.recipe).pool

    def follow_config(self) -> None:
        """Where creates may name any image, their size always has blanks."""
        self._fingerprint, self._pools.standing = "", None
        images = self._site.config.images
        sized = Recipe(vcpus=images.vcpus, memory=images.memory, disk=images.disk)
        if images.registries and self._backend.capabilities.snapshots:
            self._pools.standing = self._blank(sized).pool
            self.expect(sized)

    async def close(self) -> None:
        await self._work.cancel()

    def _own(self, image: Image, recipe: Recipe) -> Image:
        # Set-up steps that have run again may have given the same image other layers.
        key = f"{image.key}-{_digest(recipe.vcpus, recipe.memory, recipe.disk, image.root)}"
        pooled = replace(recipe, pool=recipe.pool or None)
        return Image(image.template, key, self._store.image(key), pooled, image.root, pooled_apart=True)

    def _blank(self, sized: Recipe) -> Image:
        key = f"blank-{_digest(sized.vcpus, sized.memory, sized.disk, self._fingerprint)}"
        # No template can have this name.
        name = f"blank ({sized.vcpus} vCPU, {sized.memory} and {sized.disk} bytes)"
        return Image(name, key, self._store.image(key), blank_recipe(sized))

    def _is_popular(self, key: str, count: int) -> bool:
        now = time.monotonic()
        while self._uses and next(iter(self._uses.values()))[0] < now - _POPULAR_WITHIN:
            self._uses.popitem(last=False)
        since, uses = self._uses.get(key, (now, 0))
        self._uses[key] = since, uses + count
        return 0 < self._site.config.images.promote_after <= uses + count

    async def _is_ready(self, image: Image) -> bool:
        # One that is under way may have yet to pass its trial.
        return image.key not in self._under_way and await self._cache.has(image.key, image.path)

    async def _ready(self, image: Image, wait: Wait) -> Image:
        with ExitStack() as held:
            while not await self._is_ready(image):
                held.enter_context(self._cache.holding(image.key))
                boot = self._under_way.get(image.key) or self._begin(image)
                await wait(boot.ended)
                if boot.error:
                    raise copy.copy(boot.error)
        self._cache.touch(image.key)
        return image

    def _begin(self, image: Image) -> _Boot:
        boot = self._under_way[image.key] = _Boot()
        self._work.start(self._boot(image, boot))
        return boot

    async def _boot(self, image: Image, boot: _Boot) -> None:
        layers = [layer.parent.name for layer in image.root.layers] if image.root else []
        name, began = image.template, time.monotonic()

        async def fill(folder: Path) -> Note:
            growth = await self._boots.snapshot(dataclasses.replace(image, path=folder), _unheard)
            return Note(template=name, size=growth, defaults=Defaults(), layers=layers)

        entry = Entry(
            image.key, name, fill, lambda: self._boots.try_out(image), _unheard, always=not image.root
        )
        try:
            with ExitStack() as held:
                for key in (image.key, *layers):
                    held.enter_context(self._cache.holding(key))
                await make_entry(self._store, self._cache, entry)
            if not image.root:
                self._cache.retire(name, image.key)
            text = f"{name} has a snapshot for {image.recipe.size} after {time.monotonic() - began:.1f} s"
            journal.log("info", "snapshot_ready", text, template=name)
        except Exception as error:
            boot.error = as_error(error)
            text = f"{name} has no snapshot for {image.recipe.size}: {boot.error}"
            journal.log("error", "snapshot_failed", text, template=name)
        finally:
            del self._under_way[image.key]
            boot.ended.set()


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _unheard(step: str) -> None:
    """A boot that many creates share has no template to show its steps."""
