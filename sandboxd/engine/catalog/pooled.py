"""Which templates have a warm pool: all resident ones, and of the others only those that were used last."""

import asyncio
from collections import OrderedDict

from sandboxd.backends.base import Site
from sandboxd.background import Background, Listeners
from sandboxd.engine.catalog.template import Template
from sandboxd.engine.pool.demand import DemandPools
from sandboxd.engine.pool.pool import Pool
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.host import journal
from sandboxd.templates.recipes import Recipes


class PooledTemplates:
    def __init__(self, site: Site, reaper: Reaper, pool: Pool, demand: DemandPools, recipes: Recipes) -> None:
        self.templates: dict[str, Template] = {}
        #: The share of the host that is kept for each template that has one.
        self.reserves: dict[str, float] = {}
        self.reserves_changed: Listeners[[]] = Listeners()
        #: The names of those that are not resident, in order of last use.
        self._passing: OrderedDict[str, None] = OrderedDict()
        self._site = site
        self._reaper = reaper
        self._pool, self._demand = pool, demand
        self._recipes = recipes
        self._saved = set(recipes.pooled())
        self._unsaved = False
        self._writing = asyncio.Lock()
        self._work = Background()

    def by_last_use(self) -> list[Template]:
        """The resident ones first."""
        names = (*(name for name in self.templates if name not in self._passing), *self._passing)
        return [self.templates[name] for name in names]

    def use(self, template: Template) -> None:
        if template.name in self._passing:
            self._passing.move_to_end(template.name)
        elif template.name not in self.templates and template.image and not template.image.needs_blank:
            self.stock(template)

    def stock(self, template: Template) -> None:
        """Follow the template's present image."""
        image = template.image
        if image is None or image.needs_blank or (image.recipe.pool == 0 and not template.resident):
            self.drop(template.name)
            return
        self.templates[template.name] = template
        self._pool.stock(image)
        self._reserve(template.name, image.recipe.reserve)
        if template.resident:
            self._passing.pop(template.name, None)
        else:
            self._passing.setdefault(template.name)
            self._passing.move_to_end(template.name)
        while len(self._passing) > self._site.config.pool.templates:
            self.drop(next(iter(self._passing)))
        self._remember(template.name, template.source == "api" and template.name in self.templates)

    def drop(self, name: str) -> None:
        if self.templates.pop(name, None):
            self._pool.drop(name)
        self._passing.pop(name, None)
        self._reserve(name, 0.0)
        self._remember(name, False)

    def drop_an_idle_one(self) -> None:
        """So that its image can be evicted."""
        own = (self.templates[name].image for name in self._passing)
        for image in (*(image for image in self._demand.images() if image.root), *filter(None, own)):
            if 0 < self._reaper.image_users[image.key] <= self._clones_of(image.key):
                if image.pooled_apart:
                    self._demand.drop(image.__eq__)
                else:
                    self.drop(image.template)
                return

    async def close(self) -> None:
        await self._work.finish()

    def _clones_of(self, key: str) -> int:
        """In all pools, since templates may share an image."""
        images = (*self._demand.images(), *(template.image for template in self.templates.values()))
        return sum(self._pool.pooled(it.pool) for it in images if it and it.key == key)

    def _reserve(self, name: str, share: float) -> None:
        if share != self.reserves.get(name, 0.0):
            if share:
                self.reserves[name] = share
            else:
                del self.reserves[name]
            self.reserves_changed.notify()

    def _remember(self, name: str, pooled: bool) -> None:
        if (name in self._saved) != pooled:
            self._saved ^= {name}
            if not self._unsaved:
                self._unsaved = True
                self._work.start(self._save())

    async def _save(self) -> None:
        async with self._writing:
            self._unsaved = False
            try:
                await self._recipes.save_pooled(sorted(self._saved))
            except OSError as error:
                journal.log("warning", "pools_unsaved", f"the next daemon will fill other pools: {error}")
