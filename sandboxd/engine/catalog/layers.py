"""The store of layers: each is read and converted once, and shared by every image that has it."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from sandboxd.backends.base import Site
from sandboxd.background import to_its_end
from sandboxd.engine.catalog.cache import Cache
from sandboxd.engine.catalog.flushes import Flushes
from sandboxd.errors import HostError, TemplateError
from sandboxd.model.layout import BadImage
from sandboxd.templates.blobs import Blob
from sandboxd.templates.images import Defaults
from sandboxd.templates.layers import MOST_LAYERS, Form
from sandboxd.templates.layers.assumptions import Remedy
from sandboxd.templates.layers.groups import group
from sandboxd.templates.layers.index import Summary
from sandboxd.templates.layers.jobs import Job, remedy_for
from sandboxd.templates.layers.limits import MOST_BYTES
from sandboxd.templates.layers.progress import Report, Transfer
from sandboxd.templates.layers.workers import Workers
from sandboxd.templates.store import LayerNote, Note, Store

T = TypeVar("T")

# Raise it with any change to what a conversion gives.
_FORMAT = 1
# Docker's 127, and as many set-up steps again.
_MOST_BLOBS = 256
_AT_ONCE = max(8, min(32, os.cpu_count() or 1))
_MOST_NAMES = 1024
_MOST_REMEMBERED = 65536
_LOOK_EVERY = 0.1


@dataclass(frozen=True)
class _Ask:
    """One call of `stack`."""

    blobs: Sequence[Blob]
    held: ExitStack
    progress: Callable[[str], None]
    report: Report
    resident: bool


class Layers:
    def __init__(self, site: Site, store: Store, cache: Cache, form: Form) -> None:
        self._site, self._store, self._cache, self._form = site, store, cache, form
        self._workers, self._flushes = Workers(site.launcher), Flushes(store, cache)
        #: By the name of a blob that is proven to give it. The layer may have been evicted since.
        self._keys = self._read_names()
        #: For the last layer of each chain.
        self._remedies: dict[str, Remedy] = {}
        self._transfers: WeakValueDictionary[str, Transfer] = WeakValueDictionary()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # Apart, so that a merge waits for no slow registry.
        self._reading, self._deriving = asyncio.Semaphore(_AT_ONCE), asyncio.Semaphore(_AT_ONCE)

    def has(self, name: str) -> bool:
        """Whether the blob of that name would need no reading."""
        return self._keys.get(name) in self._cache.notes

    async def stack(
        self, blobs: Sequence[Blob], held: ExitStack, progress: Callable[[str], None], *, resident: bool
    ) -> list[str]:
        """The keys to mount, lowest first and all different. `held` keeps them from eviction."""
        if len(blobs) > _MOST_BLOBS:
            raise BadImage(f"it has {len(blobs)} layers, and at most {_MOST_BLOBS} work", "squash some")
        ask = _Ask(blobs, held, progress, Report(blobs, self.has, self._transfers, progress), resident)
        for blob in blobs:  # or making room for one might evict another
            if key := self._keys.get(blob.name):
                held.enter_context(self._cache.holding(key))
        own = await self._watch(ask, _together(self._layer(ask, number) for number in range(len(blobs))))
        keys: list[str] = []
        for number, converted in enumerate(own):
            for key in await self._fitted(ask, number, converted, keys):
                if self._about(key).opaque:
                    keys = [key]
                elif not self._about(key).empty:
                    # overlayfs takes no layer twice, and the upper copy hides all of the lower.
                    keys = [*(other for other in keys if other != key), key]
        if not keys:
            raise BadImage("its root file system is empty", "give an image or a tar archive with files in it")
        if len(keys) <= MOST_LAYERS:
            return keys
        runs = group([self._note(key).size for key in keys], MOST_LAYERS)
        return await _together(self._merged(ask, keys[run.start : run.stop]) for run in runs)

    async def close(self) -> None:
        self._workers.close()
        await self._flushes.close()

    async def _layer(self, ask: _Ask, number: int) -> str:
        """If a caller's reading fails or is cancelled, the next one in line reads from its own source."""
        blob = ask.blobs[number]
        async with self._lock(blob.name):
            key = self._keys.get(blob.name)
            if not (key and await self._hold(ask, key)):
                async with self._reading:
                    return await self._convert(ask, number)
        if blob.confirm:
            await blob.confirm()
        _check_claim(ask, number, self._about(key).diff_id)
        return key

    async def _convert(self, ask: _Ask, number: int) -> str:
        blob = ask.blobs[number]
        most = MOST_BYTES if ask.resident else min(MOST_BYTES, self._cache.budget)
        async with self._store.work.workspace() as work:
            job = Job(self._site, self._workers, self._form, work / "layer", _name(number))
            job.into.mkdir()
            transfer = self._transfers[blob.name] = Transfer(ask.report.update)
            summary = await job.convert(blob, most, transfer)
            _check_claim(ask, number, summary.diff_id)
            async with self._lock(key := self._key(summary.diff_id)):
                if not await self._hold(ask, key):
                    await self._add(ask, job, key, summary, blob)
                elif blob.name not in (names := self._about(key).names):
                    names[:] = [*names, blob.name][-_MOST_NAMES:]
                    self._store.amend(key, self._note(key))
        if len(self._keys) > _MOST_REMEMBERED + 2 * len(self._cache.notes):
            self._keys = self._read_names()
        self._keys[blob.name] = key
        return key

    async def _fitted(self, ask: _Ask, number: int, key: str, below: list[str]) -> list[str]:
        """What to mount for a layer, so that it is right over those below."""
        if not self._about(key).depends:
            return [key]
        if not (remedy := self._remedies.get(chain := self._key(*below, key))):
            remedy = await to_its_end(remedy_for, self._store.image(key), list(map(self._store.image, below)))
            if len(self._remedies) >= _MOST_REMEMBERED:
                self._remedies.clear()
            self._remedies[chain] = remedy
        if remedy == "none":
            return [key]
        made = await self._derived(ask, remedy, [*below, key], _name(number))
        return [key, made] if remedy == "patch" else [made]

    async def _merged(self, ask: _Ask, keys: list[str]) -> str:
        if len(keys) == 1:
            return keys[0]
        return await self._derived(ask, "merge", keys, f"{len(keys)} layers into one")

    async def _derived(self, ask: _Ask, how: str, keys: list[str], what: str) -> str:
        async def make() -> None:
            async with self._deriving, self._store.work.workspace() as work:
                job = Job(self._site, self._workers, self._form, work / "layer", what)
                job.into.mkdir()
                summary = await job.derive(how, key, [self._store.image(other) for other in keys])
                await self._add(ask, job, key, summary, None)

        async with self._lock(key := self._key(how, *keys)):
            if not await self._hold(ask, key):
                ask.progress(f"converting {what}")
                await self._watch(ask, make())
        return key

    async def _add(self, ask: _Ask, job: Job, key: str, summary: Summary, source: Blob | None) -> None:
        diff_id, size, empty, opaque, depends = summary
        names, template = ([source.name], source.made_for) if source else ([], "")
        layer = LayerNote(diff_id=diff_id, names=names, empty=empty, opaque=opaque, depends=depends)
        note = Note(template=template, size=size, defaults=Defaults(), layer=layer)
        try:
            beside = {self._keys.get(blob.name, "") for blob in ask.blobs}
            await self._cache.add(job.into, key, note, beside, ask.progress, always=ask.resident)
        except TemplateError as error:
            raise error.about(job.what) from None
        self._flushes.soon(key)
        await self._cache.has(key)  # which watches it for damage from now on

    async def _hold(self, ask: _Ask, key: str) -> bool:
        """Whether the cache has the layer. It is held either way."""
        ask.held.enter_context(self._cache.holding(key))
        self._cache.touch(key)
        return await self._cache.has(key)

    async def _watch(self, ask: _Ask, work: Coroutine[Any, Any, T]) -> T:
        """Report on the reading meanwhile."""
        task = asyncio.create_task(work)
        try:
            while not task.done():
                ask.report.update()
                await asyncio.wait([task], timeout=_LOOK_EVERY)
            return task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def _read_names(self) -> dict[str, str]:
        return {
            name: key
            for key, note in self._cache.notes.items()
            if note.layer and key == self._key(note.layer.diff_id)
            for name in note.layer.names
        }

    def _key(self, *parts: str) -> str:
        inputs = (_FORMAT, self._form.kind, self._form.first_id, os.geteuid(), *parts)
        return "layer-" + hashlib.sha256(repr(inputs).encode()).hexdigest()[:40]

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _note(self, key: str) -> Note:
        if (note := self._cache.notes.get(key)) is None:
            raise HostError(f"{self._store.image(key)} was damaged or deleted while it was in use")
        return note

    def _about(self, key: str) -> LayerNote:
        layer = self._note(key).layer
        assert layer
        return layer


def _name(number: int) -> str:
    return f"layer {number + 1}"


def _check_claim(ask: _Ask, number: int, diff_id: str) -> None:
    claim = ask.blobs[number].diff_id
    if claim.startswith("sha256:") and claim != diff_id:
        raise BadImage(
            f"{_name(number)} is damaged or cut short: its tar has the digest {diff_id[:19]},"
            f" and the image says {claim[:19]!a}",
            "push or save it again",
        )


async def _together(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure ends them all."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        if pending := [task for task in tasks if not task.done()]:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
