"""Templates across a fleet. Every host has each recipe, and one of them builds it first."""

import asyncio
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from sandboxd.client import calls, images
from sandboxd.engine.templates import LocalTemplates
from sandboxd.errors import NotFound, TemplateNotFound
from sandboxd.fleet.membership import Membership
from sandboxd.fleet.peer import Peer
from sandboxd.model.template import Imported, Recipe, TemplateInfo

_STATES = ("cold", "failed", "building", "ready")


class FleetTemplates:
    def __init__(self, local: LocalTemplates, member: Membership, *, alone: bool) -> None:
        self._local, self._member, self._recipes, self._alone = local, member, member.recipes, alone
        self.upload, self.load_images = local.upload, local.load_images

    async def describe_all(self) -> list[TemplateInfo]:
        """Each as it is on the host that has got furthest with it, with the counts of all hosts."""
        merged = {info.name: info for info in await self._local.describe_all()}
        for part in [] if self._alone else await self._member.ask_all(calls.templates(), wait=False):
            for info in part.templates:
                if (other := merged.setdefault(info.name, info)) is not info:
                    merged[info.name] = replace(
                        max(other, info, key=lambda it: _STATES.index(it.state)),
                        pooled=other.pooled + info.pooled,
                        pool_target=other.pool_target + info.pool_target,
                        leased=other.leased + info.leased,
                        ceiling=other.ceiling + info.ceiling,
                    )
        return [merged[name] for name in sorted(merged)]

    async def find(self, name: str) -> TemplateInfo:
        await self._member.joined()
        await self._recipes.install(name)
        return await self._local.find(name)

    async def describe(self, name: str, wait: float = 0) -> TemplateInfo:
        await self.find(name)
        info = await self._local.describe(name, wait)
        if info.source == "api" and info.state == "ready":
            await self._recipes.spread()
        return info

    async def names(self, prefix: str) -> set[str]:
        await self._member.joined()
        for name in self._recipes.pending():
            if name.startswith(prefix):
                await self._recipes.install(name)
        return await self._local.names(prefix)

    async def missing_uploads(self, digests: list[str]) -> list[str]:
        await self._member.joined()
        for peer in self._member.peers:
            if not peer.report.reads_manifests:  # the answer that it would give itself
                raise NotFound(f"host {peer.name} takes an image only as one archive", "upload it whole")
        return await self._local.missing_uploads(digests)

    async def register(self, recipes: Mapping[str, Recipe]) -> Imported:
        await self._member.joined()
        await self._recipes.prepare(recipes)
        imported = await self._local.register(recipes)
        await self._recipes.spread()
        return imported

    async def prefetch(self, names: list[str]) -> list[TemplateInfo]:
        shares: dict[Peer | None, list[str]] = {}
        for name in names:
            shares.setdefault(await self.builder(name), []).append(name)
            await self.find(name)  # an unknown name starts no build anywhere
            await asyncio.sleep(0)
        infos = await self._local.prefetch(shares.pop(None, []))
        for peer in filter(None, shares):
            infos += (await peer.send(images.prefetch(shares[peer], ()))).templates
        found = {info.name: info for info in infos}
        return [found[name] for name in names]

    async def remove(self, name: str) -> None:
        if self._alone:
            return await self._local.remove(name)
        await self._member.joined()
        try:
            await self._local.remove(name)
            if "/" in name:  # an image has no recipe whose removal could spread
                await self._member.ask_all(calls.remove_template(name), wait=False)
        except TemplateNotFound:  # one that has never built is known only where it was tried
            if not await self._member.ask_all(calls.remove_template(name), wait=False):
                raise
        return await self._recipes.spread()

    async def build(self, name: str, recipe: Recipe) -> TemplateInfo:
        await self._member.joined()
        await self._recipes.prepare({name: recipe})
        info = await self._local.build(name, recipe)
        self._member.stay_home(name)
        return info

    async def follow_build(self, name: str, on_step: Callable[[str], None]) -> str | None:
        error = await self._local.follow_build(name, on_step)
        await self._recipes.spread()
        return error

    async def builder(self, name: str) -> Peer | None:
        await self._member.joined()
        return None if self._alone else self._member.home(name)
