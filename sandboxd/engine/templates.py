"""The catalog as the fronts see it."""

import asyncio
import itertools
from collections.abc import AsyncIterable, Callable

from sandboxd.engine.admission.ledger import Ledger, Need
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.engine.catalog.template import Template
from sandboxd.engine.pool.pool import Pool
from sandboxd.model.template import LoadedImage, Recipe, TemplateInfo
from sandboxd.templates.sources.uploads import making_room, split_archive
from sandboxd.templates.store import Store

_LOOK_EVERY = 0.2


class LocalTemplates:
    def __init__(self, catalog: Catalog, store: Store, pool: Pool, ledger: Ledger) -> None:
        self._catalog, self._store, self._pool, self._ledger = catalog, store, pool, ledger
        self.register, self.remove = catalog.register, catalog.remove

    async def describe_all(self) -> list[TemplateInfo]:
        return await self._infos(await self._catalog.listing())

    async def describe(self, name: str, wait: float = 0) -> TemplateInfo:
        return self._info(await self._catalog.settled(name, wait))

    async def find(self, name: str) -> TemplateInfo:
        return self._info(self._catalog.find(name))

    def active(self) -> list[TemplateInfo]:
        """All but the idle ones, of which there may be thousands."""
        return [self._info(template) for template in self._catalog.active(self._ledger.templates())]

    async def names(self, prefix: str) -> set[str]:
        names = itertools.chain(list(self._catalog.templates), self._store.recipes.names())
        return await asyncio.to_thread(lambda: {name for name in names if name.startswith(prefix)})

    async def prefetch(self, names: list[str]) -> list[TemplateInfo]:
        return await self._infos(await self._catalog.prefetch(names))

    async def upload(self, archive: AsyncIterable[bytes]) -> str:
        return await self._store.add_root(making_room(archive, self._catalog.cache.keep_disk_free))

    async def missing_uploads(self, digests: list[str]) -> list[str]:
        return await asyncio.to_thread(lambda: list(filter(self._store.lacks, digests)))

    async def load_images(self, archive: AsyncIterable[bytes]) -> list[LoadedImage]:
        return await split_archive(self._store, archive, self._catalog.cache.keep_disk_free)

    async def build(self, name: str, recipe: Recipe) -> TemplateInfo:
        return self._info(self._catalog.put(name, recipe))

    async def follow_build(self, name: str, on_step: Callable[[str], None]) -> str | None:
        # Not by name each time: a create forgets a failed build if an older recipe still holds.
        template = self._catalog.templates.get(name)
        while template and (task := template.build) and not task.done():
            on_step(template.detail or "")
            await asyncio.wait([task], timeout=_LOOK_EVERY)
        return "the template was removed" if template is None or template.build else template.error

    async def builder(self, name: str) -> None:
        return None

    async def _infos(self, templates: list[Template]) -> list[TemplateInfo]:
        infos = []
        for template in templates:
            infos.append(self._info(template))
            await asyncio.sleep(0)  # there may be thousands, and commands are waiting
        return infos

    def _info(self, template: Template) -> TemplateInfo:
        name, ledger, pool = template.name, self._ledger, self._catalog.pool_of(template)
        trouble = self._pool.trouble(pool) if template.state == "ready" else None
        ceiling, ceiling_by = ledger.ceiling(Need.of(name, template.recipe))
        return TemplateInfo(
            name=name,
            state="failed" if trouble else template.state,
            source=template.source,
            recipe=template.recipe,
            key=template.image.key if template.image else None,
            detail=template.detail,
            error=f"its sandboxes do not start: {trouble}" if trouble else template.error,
            pooled=self._pool.pooled(pool),
            pool_target=self._pool.target(pool),
            leased=ledger.leased(template=name),
            ceiling=ceiling,
            ceiling_by=ceiling_by,
        )
