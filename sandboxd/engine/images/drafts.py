"""Templates that last only while an image is being made, and the recipes of finished images."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.catalog.template import Template
from sandboxd.errors import TemplateError
from sandboxd.model.image import ImageConfig, ImageRecord
from sandboxd.model.template import Recipe, Step
from sandboxd.service import Progress
from sandboxd.templates.store import Store

_LOOK_EVERY = 0.2
_FOREVER = 1e9


def digest_of(*parts: object) -> str:
    return "sha256:" + hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()


def record_of(recipe: Recipe) -> ImageRecord:
    assert recipe.container
    return recipe.container


def with_record(recipe: Recipe, **fields: object) -> Recipe:
    return replace(recipe, container=replace(record_of(recipe), **fields))


async def silently(_: str) -> None:
    pass


class Drafts:
    def __init__(self, catalog: Catalog, store: Store) -> None:
        self.store, self.keep_disk_free = store, catalog.cache.keep_disk_free
        self._catalog = catalog
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    @asynccontextmanager
    async def template(self, recipe: Recipe, progress: Progress = silently) -> AsyncIterator[Template]:
        """Built, on this host alone. No stored template can have its name."""
        catalog, name, shown = self._catalog, f"draft+{secrets.token_hex(4)}", None
        template = catalog.templates[name] = Template(name, "image", recipe)
        built = asyncio.create_task(catalog.image(name, _FOREVER))  # the build has time-outs of its own
        try:
            with catalog.holding(name):
                while not built.done():
                    if template.detail not in (shown, None):
                        await progress(shown := template.detail or "")
                    await asyncio.wait([built], timeout=_LOOK_EVERY)
                if error := built.exception():
                    raise template.cause or error
                yield template
        finally:
            built.cancel()
            await asyncio.shield(catalog.remove(name))

    async def examine(self, recipe: Recipe, progress: Progress) -> Recipe:
        """Pinned, and with the record of what it holds. Its layers are then on this host."""
        async with self.template(recipe, progress) as template:
            assert template.image
            recipe, planned = template.recipe, template.image.recipe
            note = self._catalog.cache.notes[template.image.key]
        try:
            config = msgspec.convert(note.defaults.config, ImageConfig)
        except msgspec.ValidationError as error:
            raise TemplateError(f"the image's config is not valid: {error}", "build it again") from None
        record = ImageRecord(id=note.defaults.id, config=config, created=time.time(), size=note.size)
        if not record.id or recipe.setup or recipe.env or recipe.user or recipe.workdir:  # a plain template
            env = [f"{name}={value}" for name, value in planned.env.items()]
            config = replace(config, env=env, user=planned.user, working_dir=planned.workdir)
            record = replace(
                record, id=digest_of(template.image.key if template.image else ""), config=config
            )
            return replace(recipe, container=record)
        return replace(recipe, container=record, workdir="" if config.working_dir else "/")

    def derive(self, base: Recipe, layers: Sequence[str], config: ImageConfig) -> Recipe:
        """The image that has these uploads on top of `base`, and this config."""
        before, env = record_of(base), config.variables
        settings = Step(
            env={name: value.replace("$", "$$") for name, value in env.items()},
            user=config.user or "root",
            workdir=config.working_dir or "/",
        )
        record = ImageRecord(
            id=digest_of(before.id, layers, config),
            config=config,
            created=time.time(),
            size=before.size + sum(self.store.root(layer).stat().st_size for layer in layers),
            layers=[*before.layers, *layers],
        )
        return replace(base, setup=[*base.setup, *map(Step.of_layer, layers), settings], container=record)
