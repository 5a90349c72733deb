"""Where a template's layers come from: a registry, an upload, or an archive of root files."""

from sandboxd.backends.base import Site
from sandboxd.model.reference import Reference, parse_reference
from sandboxd.model.template import Recipe
from sandboxd.templates.sources import uploads
from sandboxd.templates.sources.contents import Contents
from sandboxd.templates.sources.pulls import Pulls
from sandboxd.templates.store import Store

__all__ = ["Contents", "Sources"]


class Sources:
    def __init__(self, site: Site, store: Store) -> None:
        self._store = store
        self._pulls = Pulls(site, store.work)

    async def resolve(self, reference: Reference) -> str:
        """The digest that a tag stands for now. An image for another platform is refused."""
        return await self._pulls.resolve(reference)

    async def open(self, recipe: Recipe) -> Contents:
        """What a pinned recipe's image or rootfs holds. No layer is fetched until it is read."""
        if recipe.rootfs:
            return await uploads.open_root(self._store, recipe.rootfs)
        if recipe.image_upload:
            return await uploads.open_image(self._store, recipe.image_upload, recipe.image.partition("#")[2])
        reference = parse_reference(recipe.image)
        return await self._pulls.open(reference, recipe.digest or reference.digest)

    async def close(self) -> None:
        await self._pulls.close()
