"""From a recipe to an image that is known to work."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakValueDictionary

from sandboxd.backends.base import Backend, Build, Image, Site
from sandboxd.engine.clones import Clones, new_sandbox_id
from sandboxd.engine.launches import run_step
from sandboxd.errors import SandboxLost, TemplateError
from sandboxd.guestlink import GuestLink
from sandboxd.host import journal
from sandboxd.host.files import remove_tree
from sandboxd.model.template import Recipe
from sandboxd.model.units import format_duration, format_size
from sandboxd.templates.images import Defaults, image_key, plan, unpack_root
from sandboxd.templates.store import Store

Progress = Callable[[str], None]

_BUILDS_AT_ONCE = 4
_ATTEMPTS = 3


class Builds:
    def __init__(
        self, site: Site, backend: Backend, store: Store, clones: Clones, memory: dict[int, int]
    ) -> None:
        """`memory` is each node's."""
        self._site = site
        self._backend = backend
        self._store = store
        self._clones = clones
        self._memory = memory
        self._turns = asyncio.Semaphore(_BUILDS_AT_ONCE)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def check_fits(self, name: str, recipe: Recipe) -> None:
        if recipe.memory > (most := max(self._memory.values())):
            raise TemplateError(
                f"template {name!r} asks for {format_size(recipe.memory)} of memory, and this host's largest"
                f" NUMA node has {format_size(most)}",
                "give it less",
            )

    async def image(self, name: str, recipe: Recipe, progress: Progress) -> Image:
        """The recipe's image, built unless the store has it."""
        self.check_fits(name, recipe)
        progress("reading the root files")
        key = image_key(
            recipe, await self._store.root_digest(recipe.rootfs), await self._backend.fingerprint()
        )
        image = Image(name, key, self._store.image(key), plan(recipe, Defaults())[1])
        async with self._locks.setdefault(key, asyncio.Lock()):
            if not image.path.exists():
                progress("waiting for other builds")
                async with self._turns:
                    await self._build(image, progress)
        return image

    async def _build(self, image: Image, progress: Progress) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                if not image.path.exists():
                    await self._assemble(image, progress)
                progress("trying a first sandbox")
                self._clones.discard(await self._clones.make(image, self._node(), lambda: False))
                return
            except BaseException as error:
                if isinstance(error, SandboxLost) and attempt < _ATTEMPTS:
                    journal.log(
                        "warning", "build_retried", f"{image.template}: {error}", template=image.template
                    )
                    continue
                if image.path.exists():
                    self._backend.forget(image.path)
                    await asyncio.to_thread(remove_tree, self._store.retire_image(image.key))
                raise

    def _node(self) -> int:
        return max(self._clones.plans, key=self._memory.__getitem__)

    async def _assemble(self, image: Image, progress: Progress) -> None:
        recipe, sandbox_id, node = image.recipe, new_sandbox_id(), self._node()
        patience = self._site.config.timeouts.boot

        async def warm_up(link: GuestLink) -> None:
            try:
                async with asyncio.timeout(patience):
                    await link.prepare("template", recipe.workdir)
                    if recipe.warmup:
                        progress("warming up")
                        await run_step(link, recipe, "warmup", recipe.warmup)
            except TimeoutError:
                raise TemplateError(
                    f"the boot and warm-up took over {format_duration(patience)}",
                    "shorten `warmup`, or raise timeouts.boot",
                ) from None

        async with self._store.workspace() as work:
            progress("unpacking the root files")
            await unpack_root(self._site.launcher, self._store.root(recipe.rootfs), work / "root")
            draft = replace(image, path=work / "image")
            draft.path.mkdir()
            limits = self._clones.limits(recipe, node)
            # Writing the snapshot puts a second copy of the guest's memory in the page cache.
            slot = await self._site.slots.acquire(node, replace(limits, memory=2 * limits.memory))
            try:
                await self._backend.build(Build(draft, work / "root", slot, sandbox_id, warm_up, progress))
            finally:
                await self._clones.remove(sandbox_id)
                self._site.slots.release(slot)
            await self._store.publish(draft.path, image.key)
