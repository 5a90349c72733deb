"""The templates that this daemon knows, and the image that each one serves."""

import asyncio
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from sandboxd.backends.base import Backend, Image, Site
from sandboxd.engine.background import Background, as_error
from sandboxd.engine.builds import Builds
from sandboxd.engine.clones import Clones
from sandboxd.engine.pool import Pool
from sandboxd.errors import Conflict, HostOverloaded, InvalidRequest, TemplateError, TemplateNotFound
from sandboxd.host import journal
from sandboxd.host.files import remove_tree
from sandboxd.model.template import Recipe, check_template
from sandboxd.model.text import suggest
from sandboxd.model.units import format_duration
from sandboxd.templates.store import DIGEST_PREFIX, Store

_FIRST_BACK_OFF = 10.0
_LONGEST_BACK_OFF = 600.0
_UPLOAD_GRACE = 3600.0


@dataclass(eq=False)
class Template:
    """`image` is what serves. It stays the older recipe's while a newer one builds, or if that fails."""

    name: str
    source: Literal["config", "api"]
    recipe: Recipe
    image: Image | None = None
    build: asyncio.Task[None] | None = None
    detail: str | None = None
    error: str | None = None
    back_off: float = 0.0
    retry_at: float = 0.0

    @property
    def state(self) -> Literal["building", "ready", "failed"]:
        return "building" if self.build else "failed" if self.error else "ready"


class Catalog:
    def __init__(
        self, site: Site, backend: Backend, store: Store, builds: Builds, clones: Clones, pool: Pool
    ) -> None:
        self.templates: dict[str, Template] = {}
        #: Set while overrides are on, since the images that they displace will be wanted again.
        self.keep_images = False
        self.on_change: Callable[[], None] = lambda: None
        self._site = site
        self._backend = backend
        self._store = store
        self._builds = builds
        self._clones = clones
        self._pool = pool
        self._stored, self._all_readable = store.recipes()
        self._writing = asyncio.Lock()
        self._work = Background()
        self._closed = False
        clones.on_image_unused = self._tidy

    def follow_config(self, *, recheck: bool = False) -> None:
        """The config file's templates win over the API's. `recheck` also notices new root files."""
        configured = self._site.config.templates
        for name in self.templates.keys() - configured.keys() - self._stored.keys():
            self._drop(name)
        for name, recipe in {**self._stored, **configured}.items():
            self._set(name, "config" if name in configured else "api", recipe, recheck)
        self._tidy()

    def find(self, name: str) -> Template:
        if template := self.templates.get(name):
            return template
        fix = suggest(name, self.templates) if self.templates else "make one with `sandboxctl template build`"
        raise TemplateNotFound(f"there is no template {name!r}", fix)

    async def image(self, name: str, timeout: float) -> Image:
        """What the template serves, waiting for its first build if need be."""
        template = self.find(name)
        if template.error and not template.build and time.monotonic() >= template.retry_at:
            self._start_build(template)
        if template.image is None:
            template = await self.settled(name, timeout)
        if template.image:
            return template.image
        if template.build:
            raise HostOverloaded(
                f"template {name!r} is still building after {format_duration(timeout)} ({template.detail})",
                "try again, or allow a longer timeout",
            )
        raise TemplateError(f"template {name!r} failed to build: {template.error}")

    async def settled(self, name: str, timeout: float) -> Template:
        """The template, once it is not building or the time is up."""
        deadline = time.monotonic() + timeout
        while (template := self.find(name)).build and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait([template.build], timeout=left)
        return template

    def put(self, name: str, recipe: Recipe) -> Template:
        """The recipe is stored once it has built, so a bad one never displaces a good one for good."""
        check_template(name, recipe)
        self._refuse_configured(name)
        self._check_root(recipe.rootfs)
        self._builds.check_fits(name, recipe)
        self._set(name, "api", recipe, recheck=True)
        return self.templates[name]

    async def remove(self, name: str) -> None:
        """Its leased sandboxes run on."""
        async with self._writing:
            self.find(name)
            self._refuse_configured(name)
            self._store.remove_recipe(name)
            self._stored.pop(name, None)
            self._drop(name)
        self._tidy()

    async def close(self) -> None:
        self._closed = True
        await self._work.cancel()

    def _refuse_configured(self, name: str) -> None:
        if name in self._site.config.templates:
            raise Conflict(f"template {name!r} comes from the config file", "change it there, and reload")

    def _check_root(self, rootfs: str) -> None:
        # Any other path would let a caller read the host's archives.
        uploaded = re.fullmatch(DIGEST_PREFIX + "[0-9a-f]{64}", rootfs) and self._store.root(rootfs).exists()
        if not uploaded and all(other.recipe.rootfs != rootfs for other in self.templates.values()):
            raise InvalidRequest(
                f"the daemon has no root files {rootfs!r}",
                "upload a tar archive and give its digest, or give another template's rootfs",
            )

    def _set(self, name: str, source: Literal["config", "api"], recipe: Recipe, recheck: bool) -> None:
        template = self.templates.get(name)
        if template is None:
            template = self.templates[name] = Template(name, source, recipe)
        elif (template.source, template.recipe) == (source, recipe) and (template.build or not recheck):
            return
        template.source, template.recipe, template.back_off = source, recipe, 0.0
        self._start_build(template)

    def _drop(self, name: str) -> None:
        if build := self.templates.pop(name).build:
            build.cancel()
        self._pool.drop(name)
        self.on_change()

    def _start_build(self, template: Template) -> None:
        if template.build:
            template.build.cancel()
        template.detail = "starting"
        template.build = self._work.start(self._build(template, template.recipe))

    async def _build(self, template: Template, recipe: Recipe) -> None:
        name, began = template.name, time.monotonic()

        def progress(step: str) -> None:
            template.detail = step

        try:
            image = await self._builds.image(name, recipe, progress)
            if template.source == "api" and self._stored.get(name) != recipe:
                await asyncio.shield(self._work.start(self._save(template, recipe)))
        except Exception as error:
            if template.build is not asyncio.current_task():
                return
            template.error = str(as_error(error))
            template.back_off = min(2 * template.back_off or _FIRST_BACK_OFF, _LONGEST_BACK_OFF)
            template.retry_at = time.monotonic() + template.back_off
            journal.log("error", "build_failed", f"template {name} failed: {template.error}", template=name)
        else:
            template.image, template.error = image, None
            self._pool.stock(image)
            took = format_duration(time.monotonic() - began)
            journal.log("info", "template_ready", f"template {name} is ready after {took}", template=name)
        template.build = template.detail = None
        self.on_change()
        self._tidy()

    async def _save(self, template: Template, recipe: Recipe) -> None:
        async with self._writing:
            if self.templates.get(template.name) is template:
                await self._store.save_recipe(template.name, recipe)
                self._stored[template.name] = recipe

    def _tidy(self) -> None:
        """Delete the images and uploads that nothing needs."""
        templates = self.templates.values()
        # What an unfinished template will need is not known yet.
        if self._closed or self.keep_images or not templates or any(t.build for t in templates):
            return
        wanted = {t.image.key for t in templates if t.image} | self._clones.image_users.keys()
        for key in self._store.image_keys() - wanted:
            self._backend.forget(self._store.image(key))
            self._work.start(asyncio.to_thread(remove_tree, self._store.retire_image(key)))
        if self._all_readable:
            recipes = [*self._stored.values(), *(t.recipe for t in templates)]
            self._store.remove_roots({recipe.rootfs for recipe in recipes}, time.time() - _UPLOAD_GRACE)
