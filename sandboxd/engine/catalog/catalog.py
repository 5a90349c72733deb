"""The templates that this daemon knows, and the image that each one serves."""

import asyncio
import functools
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress

from sandboxd.backends.base import Backend, Image, Site
from sandboxd.background import Background, Listeners, as_error
from sandboxd.engine.catalog.boots import Boots
from sandboxd.engine.catalog.builds import Builds
from sandboxd.engine.catalog.cache import Cache
from sandboxd.engine.catalog.layers import Layers
from sandboxd.engine.catalog.pooled import PooledTemplates
from sandboxd.engine.catalog.register import Register
from sandboxd.engine.catalog.setup import Order, SetUp
from sandboxd.engine.catalog.starts import Starts
from sandboxd.engine.catalog.template import LONGEST_BACK_OFF, Template
from sandboxd.engine.networks import Networks
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.demand import DemandPools
from sandboxd.engine.pool.image_watch import ImageWatch
from sandboxd.engine.pool.pool import Pool
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.errors import HostOverloaded, SandboxdError, TemplateError
from sandboxd.host import journal
from sandboxd.model.layout import BadImage
from sandboxd.model.sandbox import Size
from sandboxd.model.template import Imported, Recipe
from sandboxd.model.units import format_duration
from sandboxd.templates.blobs import Blob
from sandboxd.templates.layers import Form
from sandboxd.templates.sources import Sources
from sandboxd.templates.store import Store
from sandboxd.trace.stopwatch import Stopwatch
from sandboxd.trace.totals import Distribution


class Catalog:
    def __init__(
        self,
        site: Site,
        backend: Backend,
        store: Store,
        clones: Clones,
        reaper: Reaper,
        watch: ImageWatch,
        pool: Pool,
        networks: Networks,
        memory: dict[int, int],
    ) -> None:
        """`memory` is each NUMA node's."""
        #: Those that have been asked for. The rest are only in the store.
        self.templates: dict[str, Template] = {}
        #: Set while overrides are on, since the images that they displace will be wanted again.
        self.keep_images = False
        self.build_times = {"ready": Distribution(), "failed": Distribution()}
        #: Told the key of each image that has left the cache.
        self.gone: Listeners[[str]] = Listeners()
        self.demand = DemandPools(site, pool)
        self.pooled = PooledTemplates(site, reaper, pool, self.demand, store.recipes)
        self.cache = Cache(
            site,
            backend,
            store,
            reaper,
            watch,
            needed=self._needed,
            on_gone=self._lose_image,
            on_pressure=self.pooled.drop_an_idle_one,
        )
        self._site = site
        self._backend = backend
        self._recipes = store.recipes
        self._sources = Sources(site, store)
        boots = Boots(site, backend, clones, reaper, memory)
        self._starts = starts = Starts(site, backend, store, self.cache, boots, self.demand)
        self._layers = layers = Layers(
            site, store, self.cache, Form(backend.capabilities.layers, backend.capabilities.first_id)
        )
        set_up = SetUp(site, backend, store, layers, boots, starts, pool, clones, networks)
        self._builds = Builds(
            site, backend, store, self.cache, self._sources, set_up, boots, starts, networks
        )
        self.has_layer = layers.has
        self.blank = starts.blank
        self.check_fits = self._builds.check_fits
        self._register = Register(site, store)
        self._followed = site.config
        #: Those whose build has begun, or that are resident and have failed.
        self._unsettled: dict[str, Template] = {}
        #: Which templates each image serves, by its key.
        self._served: dict[str, set[Template]] = {}
        self._holders: Counter[str] = Counter()
        self._handed_out: dict[str, set[str]] = {}
        # Fewer than there are turns, so that a create never waits behind a long list of them.
        self._prefetches = asyncio.Semaphore(max(1, site.config.images.build_concurrency - 1))
        self._work = Background()

    async def open(self) -> None:
        """Once the leases of an earlier daemon are counted: fill its pools, and go on with its builds."""
        await self.cache.check_adopted()
        self._load_all([*self._site.config.templates, *self._recipes.pooled()], recheck=False)
        for name, recipe in self._recipes.unfinished_builds().items():
            if name in self._site.config.templates:
                self._recipes.end_build(name)
            elif isinstance(recipe, Recipe):
                self._set(Template(name, "api", recipe), recheck=False)
            else:  # whoever waits for that build must not take the older recipe for it
                self._drop(name, retire=False)
                self.templates[name] = Template(name, "api", Recipe())
                self.templates[name].fail(recipe, for_good=True)
        self._starts.follow_config()
        self.cache.open()

    def follow_config(self, *, recheck: bool = False) -> None:
        """`recheck` also notices new root files."""
        config, before, self._followed = self._site.config, self._followed, self._site.config
        names = list(before.templates)
        if config.images != before.images:
            names += [name for name, it in self.templates.items() if it.source == "image" and not it.is_draft]
        for name in names:
            if (template := self.templates.get(name)) and name not in config.templates:
                with suppress(SandboxdError):
                    now = self._register.load(name)
                    if (now.source, now.recipe) == (template.source, template.recipe):
                        continue
                self._drop(name, retire=template.source == "config")
        self._load_all(config.templates, recheck=recheck)
        self._starts.follow_config()
        self.cache.tidy()

    def active(self, leased: Iterable[str]) -> list[Template]:
        """All but the idle ones, of which there may be thousands. `leased` names those that have leases."""
        names = {*self._site.config.templates, *self.pooled.templates, *self._unsettled, *leased}
        return [template for name in sorted(names) if (template := self.templates.get(name))]

    def builds(self) -> int:
        return sum(bool(template.build) for template in self._unsettled.values())

    def find(self, name: str) -> Template:
        return self.templates.get(name) or self.templates.setdefault(name, self._register.load(name))

    def is_stored(self, name: str) -> bool:
        """Whether the template exists, apart from one whose first build is under way or has failed."""
        return name in self._site.config.templates or self._recipes.has(name)

    def recipe(self, name: str) -> Recipe:
        """Unlike `find`, this keeps nothing in memory: a fleet's host is asked about every other's images."""
        return (self.templates.get(name) or self._register.load(name)).recipe

    async def is_built(self, name: str) -> bool:
        if (template := self.templates.get(name)) and template.state != "cold":
            return bool(template.image or (template.build and not template.queued))
        return bool(await self._builds.cached(name, self.recipe(name), await self._backend.fingerprint()))

    async def layers(self, name: str) -> list[Blob]:
        """Of its image, which may take a request to the registry. No layer is read."""
        return await self._builds.blobs(self.recipe(name))

    async def listing(self) -> list[Template]:
        known = {template.name: template for template in await self._register.stored()} | self.templates
        fingerprint = await self._backend.fingerprint()
        for template in known.values():
            await self._look_in_cache(template, fingerprint)
            await asyncio.sleep(0)
        return [known[name] for name in sorted(known)]

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        """Until the block ends, nothing that `image` gives for this template is evicted."""
        self._holders[name] += 1
        try:
            yield
        finally:
            self._holders[name] -= 1
            if not self._holders[name]:
                del self._holders[name]
                self._handed_out.pop(name, None)
                asyncio.get_running_loop().call_soon(self.cache.tidy)

    def pool_of(self, template: Template) -> str:
        """The name of the pool that its creates take from."""
        return self._starts.pool_of(template.image) if template.image else template.name

    async def image(
        self,
        name: str,
        timeout: float,
        waits: Stopwatch | None = None,
        size: Size | None = None,
        count: int = 0,
    ) -> Image:
        """What `count` of the template's sandboxes start from, waiting for a build or a boot if need be."""
        deadline = time.monotonic() + timeout

        async def await_boot(ended: asyncio.Event) -> None:
            if waits:
                waits.switch("build/boot")
            try:
                await asyncio.wait_for(ended.wait(), deadline - time.monotonic())
            except TimeoutError:
                raise HostOverloaded(
                    f"the first guest of this size is still booting after {format_duration(timeout)}",
                    "try again, or allow a longer timeout",
                ) from None

        with self.holding(name):
            while True:  # an image that is damaged during a boot is built again
                image = await self._built(name, deadline, timeout, waits)
                if not (size or image.needs_blank):
                    return image
                note = self.cache.notes[image.key]
                try:
                    start = await self._starts.choose(image, size or {}, count, await_boot)
                except SandboxdError:
                    if self.cache.notes.get(image.key) is note:
                        raise
                else:
                    if self.cache.notes.get(image.key) is note:
                        self._handed_out.setdefault(name, set()).update(start.keys)
                        return start

    async def _built(self, name: str, deadline: float, timeout: float, waits: Stopwatch | None) -> Image:
        await self.settled(name, 0)
        while True:
            template = self._want(name, soon=True)  # each time, since it may have been registered anew
            if (image := template.image) is None:
                with waits.following(template.stopwatch) if waits else nullcontext():
                    await self._await_build(name, deadline, timeout)
            elif not await self.cache.has(image.key, image.path):
                self._lose_image(image.key)
            elif template.image is image:
                self._handed_out.setdefault(name, set()).add(image.key)
                self.cache.touch(image.key)
                self.pooled.use(template)
                return image

    async def _await_build(self, name: str, deadline: float, timeout: float) -> None:
        template = await self.settled(name, deadline - time.monotonic())
        if template.image is None and template.build:
            raise HostOverloaded(
                f"template {name!r} is still building after {format_duration(timeout)} ({template.detail})",
                "try again, or allow a longer timeout",
            )
        if template.image is None and template.error:
            raise template.failure()

    async def settled(self, name: str, timeout: float) -> Template:
        """The template, once it is not building or the time is up."""
        deadline = time.monotonic() + timeout
        while (template := self.find(name)).build and (left := deadline - time.monotonic()) > 0:
            await template.wait_for_build(left)
        if template.state == "cold":
            await self._look_in_cache(template, await self._backend.fingerprint())
        return template

    async def prefetch(self, names: list[str]) -> list[Template]:
        """Start their builds, in this order. An unknown name starts none."""
        for name in names:
            self.find(name)
            await asyncio.sleep(0)
        templates = []
        for name in names:
            templates.append(template := self._want(name, soon=False))
            if template.image:
                self.cache.touch(template.image.key)
            await asyncio.sleep(0)
        return templates

    def put(self, name: str, recipe: Recipe) -> Template:
        """The recipe is stored once it has built, so a bad one never displaces a good one for good."""
        self._check(name, recipe, self._rootfs_in_use)
        self._recipes.begin_build(name, recipe)
        self._set(Template(name, "api", recipe), recheck=True)
        self._work.start(self._register.sweep_uploads(self.templates))
        return self.templates[name]

    @contextmanager
    def draft(self, recipe: Recipe) -> Iterator[Template]:
        """A template that builds now, is stored nowhere and ends with the block. Its layers stay cached."""
        name = f"draft+{secrets.token_hex(4)}"  # which no stored template can have
        self._set(template := Template(name, "image", recipe, is_draft=True), recheck=False)
        try:
            with self.holding(name):
                yield template
        finally:
            self._drop(name, retire=False)
            self._work.start(self._register.sweep_uploads(self.templates))

    async def register(self, recipes: Mapping[str, Recipe]) -> Imported:
        """Store recipes without building them, all or none."""
        in_use = functools.cache(self._rootfs_in_use)
        for name, recipe in recipes.items():
            self._check(name, recipe, in_use)
            await asyncio.sleep(0)
        return await asyncio.shield(self._work.start(self._store_many(recipes)))

    async def remove(self, name: str) -> None:
        """Its leased sandboxes run on."""
        async with self._register.writing:
            with suppress(TemplateError):  # a file that cannot be read can still be removed
                self.find(name)
            self._register.refuse_configured(name)
            self._recipes.remove(name)
            self._drop(name, retire=True)
        self._work.start(self._register.sweep_uploads(self.templates))

    async def close(self) -> None:
        await self.cache.close()
        await self._work.cancel()
        await self._starts.close()
        await self._sources.close()
        await self._layers.close()
        self.demand.close()
        await self.pooled.close()

    def _load_all(self, names: Iterable[str], *, recheck: bool) -> None:
        for name in names:
            try:
                self._set(self._register.load(name), recheck)
            except SandboxdError as error:
                journal.log("error", "bad_recipe", str(error), template=name)
                self.pooled.drop(name)

    def _rootfs_in_use(self, path: str) -> bool:
        # The config file's come first, and nearly always have it.
        return any(template.recipe.rootfs == path for template in self.templates.values())

    def _check(self, name: str, recipe: Recipe, in_use: Callable[[str], bool]) -> None:
        self._register.check(name, recipe, in_use)
        self._builds.check_fits(name, recipe)

    async def _store_many(self, recipes: Mapping[str, Recipe]) -> Imported:
        async with self._register.writing:
            added, changed = await self._register.save_many(recipes)
            for name in (*added, *changed):
                if name in self.templates:
                    self._drop(name, retire=False)
                if Template(name, "api", recipes[name]).resident:
                    self._want(name, soon=False)
                await asyncio.sleep(0)
        return Imported(len(added), len(changed), len(recipes) - len(added) - len(changed))

    async def _look_in_cache(self, template: Template, fingerprint: str) -> None:
        if template.state == "cold" and not template.resident:
            image = await self._builds.cached(template.name, template.recipe, fingerprint)
            if template.state == "cold":
                self._serve(template, image)

    def _want(self, name: str, *, soon: bool) -> Template:
        template = self.find(name)
        if template.state == "failed" and template.source == "api":
            if template.image:
                return template
            with suppress(SandboxdError):  # a replacement failed, and the older recipe still holds
                if (stored := self._register.load(name)).recipe != template.recipe:
                    self._drop(name, retire=False)
                    template = self.templates[name] = stored
        due = template.state == "failed" and time.monotonic() >= template.retry_at
        if due or template.state == "cold" or (template.queued and soon):
            self._start_build(template, queued=not soon)
        return template

    def _set(self, wanted: Template, recheck: bool) -> None:
        template = self.templates.setdefault(wanted.name, wanted)
        same = template is not wanted and (template.source, template.recipe) == (wanted.source, wanted.recipe)
        if not same or (recheck and (template.queued or not template.build)):
            template.source, template.recipe, template.back_off = wanted.source, wanted.recipe, 0.0
            self._start_build(template, queued=False)

    def _drop(self, name: str, *, retire: bool) -> None:
        if template := self.templates.pop(name, None):
            if template.build:
                template.build.cancel()
            if template.build or template.error:
                self._recipes.end_build(name)
            self._serve(template, None)
        self._unsettled.pop(name, None)
        self.pooled.drop(name)
        self.demand.drop(lambda image: image.template == name)
        if retire:
            self.cache.retire(name)

    def _start_build(self, template: Template, *, queued: bool) -> None:
        if template.build:
            template.build.cancel()
        template.queued = queued
        template.begin_step("waiting its turn" if queued else "starting")
        template.build = self._work.start(self._build(template))
        if not queued:
            self._unsettled[template.name] = template

    async def _build(self, template: Template) -> None:
        name, began = template.name, time.monotonic()
        try:
            async with self._prefetches if template.queued else nullcontext():
                template.queued, self._unsettled[name] = False, template
                await self._serve_new_image(template)
            self.build_times["ready"].add(time.monotonic() - began)
            took = format_duration(time.monotonic() - began)
            journal.log("info", "template_ready", f"template {name} is ready after {took}", template=name)
        except Exception as error:
            gone = isinstance(error, BadImage) and await self._register.discard_image(
                self.templates, template
            )
            if template.build is not asyncio.current_task() or self.templates.get(name) is not template:
                return
            template.fail(as_error(error), for_good=gone)
            self.build_times["failed"].add(time.monotonic() - began)
            journal.log("error", "build_failed", f"template {name} failed: {template.error}", template=name)
            if template.source == "image":  # anybody can name any number of these
                asyncio.get_running_loop().call_later(2 * LONGEST_BACK_OFF, self._forget_failed, template)
        template.build = template.detail = None
        if not (template.error and template.resident):
            self._unsettled.pop(name, None)
        # What the host let down may be the daemon's own end, so the next daemon tries it again.
        if not (template.error and template.cause and template.cause.retryable):
            self._recipes.end_build(name)

    async def _serve_new_image(self, template: Template) -> None:
        recipe = await self._builds.pin(template.recipe, template.begin_step)
        resident = Template(template.name, template.source, recipe).resident
        image = await self._builds.image(Order(template.name, recipe, resident, template.begin_step))
        with self.cache.holding(image.key):
            await asyncio.shield(self._work.start(self._save(template, recipe, asyncio.current_task())))
            template.recipe, template.error = recipe, None
            self._serve(template, image)
            self.cache.touch(image.key)
            self.pooled.stock(template)
        if not self.keep_images:
            self.cache.retire(template.name, image.key)

    async def _save(self, template: Template, recipe: Recipe, build: object) -> None:
        async with self._register.writing:
            if (
                self.templates.get(template.name) is template
                and template.build is build
                and not template.is_draft
            ):
                await self._register.save(template, recipe)

    def _forget_failed(self, template: Template) -> None:
        if self.templates.get(template.name) is template and template.state == "failed":
            self._drop(template.name, retire=False)

    def _needed(self) -> set[str]:
        held = (self.templates.get(name) for name in self._holders)
        resident = (template for template in self.pooled.templates.values() if template.resident)
        serving = {template.image.key for template in (*held, *resident) if template and template.image}
        # At the daemon's start they have yet to find their images.
        starting = (t.name for t in self._unsettled.values() if t.build and not t.image and t.resident)
        return serving.union(*self._handed_out.values(), *map(self.cache.built_for, starting))

    def _serve(self, template: Template, image: Image | None) -> None:
        if template.image and (sharers := self._served.get(template.image.key)):
            sharers.discard(template)
            if not sharers:
                del self._served[template.image.key]
        if template.image and template.image != image:
            self.demand.drop(lambda pooled: pooled.template == template.name)
        template.image = image
        # A listing looks at templates that are not loaded.
        if image and self.templates.get(template.name) is template:
            self._served.setdefault(image.key, set()).add(template)

    def _lose_image(self, key: str) -> None:
        self.gone.notify(key)
        self.demand.drop(lambda image: image.key == key)
        for template in self._served.pop(key, ()):
            template.image = None
            self.pooled.drop(template.name)
            if template.resident and template.state == "cold":  # damaged, since it is never evicted
                self._start_build(template, queued=False)
