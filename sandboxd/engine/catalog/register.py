"""Where each template's recipe comes from, and what is stored of it. Nothing here builds."""

import asyncio
import itertools
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from sandboxd.backends.base import Site
from sandboxd.engine.catalog.template import Template
from sandboxd.errors import Conflict, InvalidRequest, TemplateError, TemplateNotFound
from sandboxd.model.reference import DIGEST, parse_reference
from sandboxd.model.template import Recipe, check_template
from sandboxd.model.text import suggest
from sandboxd.templates.store import Store

_UPLOAD_GRACE = 3600.0
# A sweep looks at every upload, and may read every recipe.
_SWEEP_REST = 60.0
_NAMES_TO_SUGGEST_FROM = 200


class Register:
    def __init__(self, site: Site, store: Store) -> None:
        #: Held for every change to the stored recipes.
        self.writing = asyncio.Lock()
        self._site = site
        self._store = store
        self._recipes = store.recipes
        self._next_sweep = 0.0

    def load(self, name: str) -> Template:
        """The config file's templates win over the API's. An image's full name is a template's too."""
        if recipe := self._site.config.templates.get(name):
            return Template(name, "config", self._pinned(name, recipe))
        if "/" in name:
            recipe = self._site.config.images.recipe_for(parse_reference(name))
            return Template(name, "image", self._pinned(name, recipe))
        if recipe := self._recipes.read(name):
            return Template(name, "api", recipe)
        names = {
            *self._site.config.templates,
            *itertools.islice(self._recipes.names(), _NAMES_TO_SUGGEST_FROM),
        }
        fix = suggest(name, names) if names else "make one with `sandboxctl template build`"
        raise TemplateNotFound(f"there is no template {name!r}", fix)

    async def stored(self) -> list[Template]:
        """All of the API's. One whose file cannot be read has that as its error."""
        return await asyncio.to_thread(self._read_all)

    def check(self, name: str, recipe: Recipe, in_use: Callable[[str], bool]) -> None:
        """Refuse what the API may not register. `in_use` tells whether a loaded template has a `rootfs`."""
        check_template(name, recipe)
        self.refuse_configured(name)
        if not (recipe.rootfs or recipe.image):
            raise InvalidRequest(f"template {name!r} has no files", "give it an image or a rootfs")
        # Any other path would let a caller read the host's archives.
        path = recipe.rootfs and not re.fullmatch(DIGEST, recipe.rootfs)
        missing = [recipe.rootfs] if path and not in_use(recipe.rootfs) else []
        missing += [upload for upload in self._store.uploads_of(recipe) if not self._store.claim_root(upload)]
        if missing:
            raise InvalidRequest(
                f"the daemon has no files {missing[0]!r}",
                "upload a tar archive and give its digest, or give another template's rootfs",
            )

    def refuse_configured(self, name: str) -> None:
        if name in self._site.config.templates:
            raise Conflict(f"template {name!r} comes from the config file", "change it there, and reload")

    async def save(self, template: Template, recipe: Recipe) -> None:
        with suppress(TemplateError, TemplateNotFound):
            if self.load(template.name).recipe == recipe:
                return
        if template.source == "api":
            await self._recipes.save(template.name, recipe)
        elif recipe.digest:
            await self._recipes.save_pin(template.name, recipe)

    async def save_many(self, recipes: Mapping[str, Recipe]) -> tuple[list[str], list[str]]:
        """The names of the new and of the changed. An image that is named as before keeps its pin."""
        before = await asyncio.to_thread(self._recipes.read_many, recipes)
        news = {}
        for name, recipe in recipes.items():
            old = before.get(name)
            if isinstance(old, Recipe) and old.image == recipe.image and not recipe.digest:
                recipe = replace(recipe, digest=old.digest)
            if recipe != old:
                news[name] = recipe
        if news:
            async with self._store.work.workspace() as work:
                await asyncio.to_thread(self._recipes.save_many, news, work)
        return [name for name in news if name not in before], [name for name in news if name in before]

    async def sweep_uploads(self, loaded: Mapping[str, Template]) -> None:
        """Delete those that no recipe names: old ones, since a fresh one's recipe is still to come."""
        if time.monotonic() < self._next_sweep:
            return
        self._next_sweep = time.monotonic() + _SWEEP_REST
        if not (old := await asyncio.to_thread(self._store.roots, time.time() - _UPLOAD_GRACE)):
            return
        async with self.writing:
            if (named := await self._named_uploads(loaded, None)) is not None:
                for upload in old - named:
                    self._store.remove_root(upload, time.time() - _UPLOAD_GRACE)
                    await asyncio.sleep(0)

    async def discard_image(self, loaded: Mapping[str, Template], template: Template) -> bool:
        """Delete the upload that holds a template's image, unless another recipe or a stored one names it.

        A manifest's blobs are left to the sweep, since an upload under way may count on them.
        """
        if upload := template.recipe.image_upload:
            async with self.writing:
                named = await self._named_uploads(loaded, template)
                if named is not None and upload not in named and not _names(loaded, upload, template):
                    self._store.root(upload).unlink(missing_ok=True)
                    return True
        return False

    async def _named_uploads(self, loaded: Mapping[str, Template], but: Template | None) -> set[str] | None:
        """None where a recipe cannot be read."""
        others = list(loaded.values())

        def gather() -> set[str] | None:
            stored = self._read_all()
            if any(template.error for template in stored):
                return None
            recipes = [template.recipe for template in (*stored, *others) if template is not but]
            spared = (recipe.container.stage_layers for recipe in recipes if recipe.container)
            return set[str]().union(*map(self._store.uploads_of, recipes), *spared)

        return await asyncio.to_thread(gather)

    def _read_all(self) -> list[Template]:
        return [
            Template(name, "api", it)
            if isinstance(it, Recipe)
            else Template(name, "api", Recipe(), error=str(it))
            for name, it in self._recipes.read_many(self._recipes.names()).items()
        ]

    def _pinned(self, name: str, recipe: Recipe) -> Recipe:
        return replace(recipe, digest=self._recipes.pin(name, recipe.image)) if recipe.image else recipe


def _names(loaded: Mapping[str, Template], upload: str, but: Template) -> bool:
    """A build may have been started while the stored recipes were read."""
    return any(t.build and t is not but and upload in t.recipe.uploads for t in loaded.values())
