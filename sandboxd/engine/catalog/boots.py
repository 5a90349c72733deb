"""Boot a guest and take its snapshot: of an image, or blank, with placeholders for any image's layers."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from sandboxd.backends.base import Backend, Build, Image, Site
from sandboxd.engine.launches import run_step
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.pace import Pace
from sandboxd.engine.pool.reaper import Reaper
from sandboxd.errors import TemplateError
from sandboxd.guestlink import GuestLink
from sandboxd.host.jail import layer_drive
from sandboxd.model.ids import new_sandbox_id
from sandboxd.model.template import Recipe
from sandboxd.model.units import format_duration
from sandboxd.templates.layers import MOST_LAYERS, empty_image

Progress = Callable[[str], None]

_REHEARSE = ["/proc/self/exe", "--rehearse"]
# A layer is whole blocks of 4 KiB, so the guest can tell by a drive's size that its placeholder has gone.
_ODD_SECTOR = bytes(512)


def blank_recipe(sized: Recipe) -> Recipe:
    return Recipe(
        vcpus=sized.vcpus,
        memory=sized.memory,
        disk=sized.disk,
        workdir="/",
        warmup=_REHEARSE,
        prefault=_REHEARSE,
    )


@dataclass(eq=False)
class Boots:
    _site: Site
    _backend: Backend
    _clones: Clones
    _reaper: Reaper
    #: Each NUMA node's.
    _memory: dict[int, int]

    def __post_init__(self) -> None:
        self._turns = asyncio.Semaphore(self._site.config.images.build_concurrency)

    @property
    def node(self) -> int:
        """Where a build's guests run."""
        return max(self._clones.plans, key=self._memory.__getitem__)

    @property
    def most_memory(self) -> int:
        return max(self._memory.values())

    async def snapshot(self, draft: Image, progress: Progress) -> int:
        """Into the empty folder `draft.path`. Returns what it will grow by, once each NUMA node uses it."""
        recipe, sandbox_id, node = draft.recipe, new_sandbox_id(), self.node
        for index in range(0 if draft.root else MOST_LAYERS):
            (placeholder := draft.path / layer_drive(index)).write_bytes(empty_image() + _ODD_SECTOR)
            placeholder.chmod(0o444)

        async def warm_up(link: GuestLink) -> None:
            fix = "shorten `warmup`, or raise timeouts.boot"
            async with within(self._site.config.timeouts.boot, "the boot and warm-up", fix):
                if draft.root:
                    await link.mount(draft.root.sizes(), draft.root.folders)
                await link.prepare("template", recipe.workdir)
                if recipe.warmup:
                    progress("warming up")
                    await run_step(link, recipe, "warmup", recipe.warmup)

        limits = self._clones.limits(recipe, node)
        # Writing the snapshot puts a second copy of the guest's memory in the page cache.
        limits = dataclasses.replace(limits, memory=2 * limits.memory)
        progress("waiting for other boots")
        async with self._turns:
            progress("booting")
            slot = await self._reaper.hold(sandbox_id, draft.key, node, limits)
            try:
                growth = await self._backend.build(Build(draft, slot, sandbox_id, warm_up, progress))
            finally:
                await asyncio.wait([self._reaper.reap(sandbox_id)])
        return growth * len(self._memory)

    async def try_out(self, image: Image) -> None:
        """Start a sandbox as a create would, and throw it away."""
        clone = await self._clones.make(image.blank or image, self.node, pace := Pace(awaited=True))
        await (self._clones.mount(clone, image) if image.blank else self._clones.prefault(clone, pace))
        self._clones.discard(clone)


@asynccontextmanager
async def within(seconds: float, what: str, fix: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise TemplateError(f"{what} took over {format_duration(seconds)}", fix) from None
