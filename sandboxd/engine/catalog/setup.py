"""A template's layers: its image's, and one for each set-up step, which runs only if the cache lacks it."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NoReturn
from weakref import WeakValueDictionary

import msgspec

from sandboxd.backends.base import Backend, Image, Root, Site
from sandboxd.engine.catalog.boots import Boots, Progress, within
from sandboxd.engine.catalog.layers import Layers
from sandboxd.engine.catalog.starts import Starts
from sandboxd.engine.catalog.steps import run_setup_step, title_of
from sandboxd.engine.networks import Networks
from sandboxd.engine.pool.clones import Clone, Clones
from sandboxd.engine.pool.pool import Pool
from sandboxd.errors import HostError, TemplateError
from sandboxd.model.layout import BadImage
from sandboxd.model.template import Recipe, Step
from sandboxd.model.units import MIB
from sandboxd.templates.blobs import Blob
from sandboxd.templates.images import Defaults, plan
from sandboxd.templates.layers import FILES
from sandboxd.templates.sources import Contents
from sandboxd.templates.sources.uploads import open_root
from sandboxd.templates.store import Store


def root_of(store: Store, layers: list[str], defaults: Defaults) -> Root:
    return Root(tuple(store.image(key) / FILES for key in layers), defaults.folders)


@dataclass(frozen=True)
class Order:
    """A `resident` template's image never waits for room in the cache."""

    name: str
    recipe: Recipe
    resident: bool
    progress: Progress


@dataclass(eq=False)
class SetUp:
    _site: Site
    _backend: Backend
    _store: Store
    _layers: Layers
    _boots: Boots
    _starts: Starts
    _pool: Pool
    _clones: Clones
    _networks: Networks

    def __post_init__(self) -> None:
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def layers(self, order: Order, contents: Contents, held: ExitStack) -> list[str]:
        """Their keys, the lowest first. `held` keeps them in the cache."""
        blobs, steps = list(contents.blobs), plan(order.recipe, contents.defaults)[0]

        async def stack(*more: Blob, progress: Progress = order.progress) -> list[str]:
            keys = await self._layers.stack([*blobs, *more], held, progress, resident=order.resident)
            # They are held now. To confirm one again may take a reading of it.
            blobs[:] = [Blob(blob.name, _gone) for blob in (*blobs, *more)]
            return keys

        # None stands for layers that have yet to be stacked. The pull is not on the set-up's time.
        as_root_files = _as_fault_of(
            "cannot unpack the root files", "give a whole tar archive, plain or compressed"
        )
        with as_root_files if order.recipe.rootfs else nullcontext():
            layers = await stack() if blobs else None
        fix = "shorten it, or raise timeouts.setup"
        async with within(self._site.config.timeouts.setup, "the set-up", fix):
            for number, step in enumerate(steps, 1):
                if step.upload and step.is_layer:
                    blobs.extend((await open_root(self._store, step.upload)).blobs)
                    layers = None
                    continue
                below = root_of(self._store, layers or await stack(), contents.defaults)
                title = title_of(step, number, len(steps))
                async with self._changes(order, step, title, below, held) as blob:
                    with _as_fault_of(f"cannot keep what set-up {title} changed", "correct the step"):
                        layers = await stack(blob, progress=_as_conversion(order.progress))
        return layers or await stack()

    @asynccontextmanager
    async def _changes(
        self, order: Order, step: Step, title: str, below: Root, held: ExitStack
    ) -> AsyncIterator[Blob]:
        """What a step does to the files below it. The blob can be read only within the block."""
        # The keys stand for the layers' contents, so a step follows one below that has run anew.
        keys = [layer.parent.name for layer in below.layers]
        inputs = msgspec.json.encode((keys, below.folders, step, order.recipe.setup_network), order="sorted")
        name = f"step:{hashlib.sha256(inputs).hexdigest()}"
        async with self._locks.setdefault(name, asyncio.Lock()):
            if self._layers.has(name):
                yield Blob(name, _gone)
                return
            order.progress(f"set-up {title}")
            if step.upload:
                await self._store.check_upload(step.upload)
            async with self._sandbox(order.name, order.recipe, below, held) as clone:
                await run_setup_step(clone.machine.link, step, self._store, title, order.progress)
                yield Blob(name, partial(self._backend.changes, clone.machine), made_for=order.name)

    @asynccontextmanager
    async def _sandbox(self, name: str, recipe: Recipe, root: Root, held: ExitStack) -> AsyncIterator[Clone]:
        snapshots = self._backend.capabilities.snapshots
        # Without a disk of its own, a sandbox's files take only the memory that they need.
        disk = recipe.disk if snapshots else max(recipe.disk, self._boots.most_memory // 2 // MIB * MIB)
        bare = Recipe(vcpus=recipe.vcpus, memory=recipe.memory, disk=disk, workdir="/")
        top = root.layers[-1].parent if root.layers else self._store.path
        image = Image(name, top.name, top, bare, root, needs_blank=snapshots)
        clone, _ = await self._pool.claim(await self._starts.for_build(image, held), self._boots.node)
        try:
            if recipe.setup_network != "none":
                link = clone.machine.link
                await self._networks.connect(clone.slot, link, recipe.setup_network, lambda: clone.discarded)
            yield clone
        finally:
            self._clones.discard(clone)


@contextmanager
def _as_fault_of(what: str, fix: str) -> Iterator[None]:
    """For a layer that is no image's, so that no image is blamed or discarded."""
    try:
        yield
    except BadImage as error:
        raise TemplateError(f"{what}: {error.message}", fix) from None


def _as_conversion(progress: Progress) -> Progress:
    """Reading a sandbox's changes is no pull."""
    return lambda _: progress("converting a set-up step's changes")


def _gone() -> NoReturn:
    raise HostError("a layer left the cache just as it was needed")
