"""Templates that last only while an image is being made, and the recipes of finished images."""

import asyncio
import copy
import hashlib
import posixpath
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import datetime
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.catalog.template import Template
from sandboxd.errors import TemplateError
from sandboxd.model.image import ImageConfig, ImageRecord
from sandboxd.model.template import Recipe, Step
from sandboxd.service import Progress
from sandboxd.templates.images import Defaults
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
        """Built, on this host alone."""
        with self._catalog.draft(recipe) as template:
            shown = template.detail
            while template.build:
                if template.detail != shown:
                    await progress((shown := template.detail) or "")
                else:
                    await template.wait_for_build(_LOOK_EVERY)
            if template.cause:
                raise copy.copy(template.cause)
            await self._catalog.image(template.name, _FOREVER)  # in case it has been evicted already
            yield template

    async def examine(self, recipe: Recipe, progress: Progress) -> Recipe:
        """Pinned, and with the record of what it holds. Its layers are then on this host."""
        async with self.template(recipe, progress) as template:
            assert template.image
            recipe, planned = template.recipe, template.image.recipe
            notes, key = self._catalog.cache.notes, template.image.key
            defaults, size = notes[key].defaults, sum(notes[layer].size for layer in notes[key].layers)
        record = ImageRecord(
            id=defaults.id,
            config=_config_of(defaults),
            created=_made_at(defaults),
            size=size,
            layers=defaults.diff_ids,
        )
        if record.id and not (recipe.setup or recipe.env or recipe.user or recipe.workdir):
            return replace(recipe, container=record, workdir="" if defaults.workdir else "/")
        # A template that is more than an image.
        env = [f"{name}={value}" for name, value in planned.env.items()]
        config = recipe.container.config if recipe.container else record.config
        config = replace(config, env=env, user=planned.user, working_dir=planned.workdir)
        return replace(recipe, container=replace(record, id=digest_of(key), config=config))

    def derive(self, base: Recipe, layers: Sequence[str], config: ImageConfig) -> Recipe:
        """The image that has these uploads on top of `base`, and this config."""
        before, env = record_of(base), config.variables
        record = ImageRecord(
            id=digest_of(before.id, layers, config),
            config=config,
            created=time.time(),
            size=before.size + sum(self.store.root(layer).stat().st_size for layer in layers),
            layers=[*before.layers, *layers],
        )
        recipe = replace(base, setup=[*base.setup, *map(Step.of_layer, layers)], container=record)
        user, workdir = config.user or "root", posixpath.join("/", config.working_dir)
        if all(step.is_layer for step in recipe.steps):
            return replace(recipe, env=env, user=user, workdir=workdir)
        # The recipe's own settings would also be those of the base's steps.
        literal = {name: value.replace("$", "$$") for name, value in env.items()}
        return replace(recipe, setup=[*recipe.setup, Step(env=literal, user=user, workdir=workdir)])


def _config_of(defaults: Defaults) -> ImageConfig:
    try:
        return msgspec.convert(
            {key: it for key, it in defaults.config.items() if it is not None}, ImageConfig
        )
    except msgspec.ValidationError as error:
        raise TemplateError(f"the image's config is not valid: {error}", "build it again") from None


def _made_at(defaults: Defaults) -> float:
    try:
        return max(0.0, datetime.fromisoformat(defaults.created).timestamp())
    except (ValueError, OverflowError):
        return 0.0
