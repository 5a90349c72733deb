"""Which templates have a warm pool: all resident ones, and of the others only those that were used last."""

import asyncio

from sandboxd.backends.base import Site
from sandboxd.background import Background
from sandboxd.engine.catalog.template import Template
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.pool import Pool
from sandboxd.templates.recipes import Recipes


class PooledTemplates:
    def __init__(self, site: Site, clones: Clones, pool: Pool, recipes: Recipes) -> None:
        #: In order of last use.
        self.templates: dict[str, Template] = {}
        self._site = site
        self._clones = clones
        self._pool = pool
        self._recipes = recipes
        self._saved = set(recipes.pooled())
        self._writing = asyncio.Lock()
        self._work = Background()

    def use(self, template: Template) -> None:
        if template.name in self.templates:
            self.templates[template.name] = self.templates.pop(template.name)
        else:
            self.stock(template)

    def stock(self, template: Template) -> None:
        """Follow the template's present image."""
        if template.image is None or (template.image.recipe.pool == 0 and not template.resident):
            self.drop(template.name)
            return
        self.templates.pop(template.name, None)
        self.templates[template.name] = template
        self._pool.stock(template.image)
        passing = [name for name, other in self.templates.items() if not other.resident]
        for name in passing[: max(0, len(passing) - self._site.config.pool.templates)]:
            self.drop(name)
        self._remember(template.name, template.source == "api" and template.name in self.templates)

    def drop(self, name: str) -> None:
        if self.templates.pop(name, None):
            self._pool.drop(name)
        self._remember(name, False)

    def drop_an_idle_one(self) -> None:
        """So that its image can be evicted."""
        for name, template in self.templates.items():
            users = self._clones.image_users[template.image.key] if template.image else 0
            if not template.resident and 0 < users <= sum(self._pool.warm(name).values()):
                self.drop(name)
                return

    async def close(self) -> None:
        await self._work.finish()

    def _remember(self, name: str, pooled: bool) -> None:
        if (name in self._saved) != pooled:
            self._saved ^= {name}
            self._work.start(self._save())

    async def _save(self) -> None:
        async with self._writing:
            await self._recipes.save_pooled(sorted(self._saved))
