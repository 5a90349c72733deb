"""Keep the API's recipes the same on every host. Each pulls its peers' changes, and the latest one wins."""

import asyncio
import hashlib
import itertools
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec
from msgspec.structs import asdict

from sandboxd.background import Background, as_error
from sandboxd.client.calls import Call, target
from sandboxd.engine.engine import Engine
from sandboxd.errors import HostError, SandboxdError, TemplateError, TemplateNotFound
from sandboxd.fleet import marks
from sandboxd.fleet.peer import Peer
from sandboxd.fleet.peers import Peers
from sandboxd.fleet.uploads import Uploads
from sandboxd.fleet.wire import PATH, Change, Changes, Mark
from sandboxd.host import journal
from sandboxd.model.template import Recipe, RecipeRequest, is_template_name

_PAGE = 500
_RETRY_EVERY = 5.0
# What /run_code derives from a template, on each host by itself.
_LARGER = re.compile(r"(.+)\.\d+MiB")
_decoder: msgspec.json.Decoder[RecipeRequest | None] = msgspec.json.Decoder(RecipeRequest | None)


class RecipeSync:
    def __init__(self, engine: Engine, peers: Peers, instance: str) -> None:
        self.uploads = Uploads(engine, peers)
        #: The number of the last change.
        self.changes = 0
        self._engine = engine
        self._peers = peers
        self._instance = instance
        self._files = engine.store.recipes
        self._folder = engine.store.path / "recipes"
        self._stored = marks.load(self._folder / ".fleet.json")
        #: Newer than the store's, and yet to be put there.
        self._pending: dict[str, Change] = {}
        #: The newest version of each name, and its change's number, in that order.
        self._known: dict[str, tuple[Mark, int]] = {}
        self._sum = 0
        self._touched: set[str] = set()
        self._refused: dict[str, str] = {}
        #: How far each peer's present daemon has been read.
        self._read: dict[str, tuple[str, int]] = {}
        self._pulling: dict[str, asyncio.Task[None]] = {}
        self._arrived = asyncio.Event()
        self._opened = asyncio.Event()
        self._turn = asyncio.Lock()
        self._one_pull = asyncio.Lock()
        self._work = Background()
        self._files.changed.add(self._touched.add)
        peers.reported.add(self._follow)

    @property
    def digest(self) -> str:
        return f"{self._sum:x}"

    async def open(self) -> None:
        """Take in what was stored while no fleet was watching."""
        names = set(self._files.names())
        async with self._turn:
            # A file that is gone with no mark of its removal comes back from the peers.
            self._stored = {name: it for name, it in self._stored.items() if name in names or not it.hash}
            for name, mark in self._stored.items():
                self._know(name, mark)
            self._touched.update(names)
            await self._note()
        self._opened.set()
        self._work.start(self._keep_installing())

    async def close(self) -> None:
        await self._work.cancel()
        await self.note()

    async def note(self) -> None:
        """Give this host's own changes their marks."""
        if self._touched and self._opened.is_set():
            async with self._turn:
                await self._note()

    def note_soon(self) -> None:
        """For callers that cannot wait: a store may hold the turn through a slow sync."""
        if self._touched:
            self._work.start(self.note())

    def _follow(self, peer: Peer) -> None:
        """After each of its reports."""
        report = peer.report
        if report.recipes == self.digest:
            self._read[peer.name] = report.instance, report.changes
        elif self._read.get(peer.name) != (report.instance, report.changes):
            running = self._pulling.get(peer.name)
            if running is None or running.done():
                self._pulling[peer.name] = self._work.start(self._pull_reported(peer))

    async def caught_up(self) -> None:
        await asyncio.gather(*self._pulling.values(), return_exceptions=True)

    async def pull(self, peer: Peer) -> None:
        await self._opened.wait()
        more = True
        while more:
            instance, after = self._read.get(peer.name, ("", 0))
            where = target(f"{PATH}/recipes", instance=instance, after=after)
            page = await peer.send(Call("GET", where, Changes))
            async with self._turn:
                await self._note()
                for change in page.changes:
                    known = self._known.get(change.name)
                    if is_template_name(change.name) and (not known or known[0] < change.mark):
                        self._pending[change.name] = change
                        self._know(change.name, change.mark)
            self._read[peer.name], more = (page.instance, page.upto), page.more
        await self._store(self._without_uploads_to_fetch())
        self._arrived.set()

    async def page(self, after: int) -> Changes:
        await self._opened.wait()
        async with self._turn:
            await self._note()
            newer = ((name, *known) for name, known in self._known.items() if known[1] > after)
            rows = list(itertools.islice(newer, _PAGE))
            found = await asyncio.to_thread(self._files.read_many, [row[0] for row in rows])
            changes = []
            for name, mark, _ in rows:
                recipe = found.get(name)
                if name in self._pending:
                    changes.append(self._pending[name])
                # Else it has changed just now, and will follow.
                elif not isinstance(recipe, TemplateError) and marks.describes(mark, recipe):
                    changes.append(Change(name, mark, msgspec.Raw(marks.encode(recipe))))
            more = len(rows) == _PAGE
            return Changes(changes, self._instance, rows[-1][2] if more else self.changes, more)

    async def spread(self) -> None:
        """Have the peers that are up pull now, so that the caller's next request finds its change there."""
        await self.note()
        call = Call("POST", target(f"{PATH}/pull", node=self._peers.name), type(None), b"")
        behind = [peer for peer in self._peers.up() if peer.report.recipes != self.digest]
        await asyncio.gather(*(peer.send(call) for peer in behind), return_exceptions=True)

    def pending(self) -> list[str]:
        return list(self._pending)

    async def prepare(self, recipes: Mapping[str, Recipe]) -> None:
        """Before these are put here. Their files may have been uploaded to another host."""
        for name, recipe in recipes.items():
            with suppress(HostError):
                await self.install(name)
            await self.uploads.fetch(recipe)

    async def install(self, name: str) -> None:
        """Before a template's use. Raises if this host cannot have the fleet's newest version."""
        if change := self._pending.get(name):
            with suppress(msgspec.DecodeError):
                if recipe := _decoder.decode(change.recipe):
                    await self.uploads.fetch(recipe)
            await self._store([name])
            if name in self._pending and name in self._refused:
                raise HostError(
                    f"host {self._peers.name} cannot take template {name!r}: {self._refused[name]}"
                )

    async def _pull_reported(self, peer: Peer) -> None:
        # In turn, since after the first pull most of the others have nothing new.
        async with self._one_pull:
            await self._opened.wait()
            if peer.report.recipes != self.digest:
                await self.pull(peer)

    async def _keep_installing(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._arrived.wait(), _RETRY_EVERY)
            self._arrived.clear()
            for name in self.pending():
                with suppress(SandboxdError, OSError):
                    await self.install(name)
                await asyncio.sleep(0)

    def _without_uploads_to_fetch(self) -> list[str]:
        names = []
        for name, change in self._pending.items():
            with suppress(msgspec.DecodeError):
                recipe = _decoder.decode(change.recipe)
                if not (recipe and self.uploads.missing(recipe)):
                    names.append(name)
        return names

    async def _store(self, names: list[str]) -> None:
        async def store() -> None:
            async with self._turn:
                await self._note()
                changes = [self._pending[n] for n in names if n in self._pending and not self._replacing(n)]
                if len(changes) > 1:
                    with suppress(SandboxdError, OSError, msgspec.DecodeError):  # then one by one
                        await self._apply(changes)
                for change in [change for change in changes if change.name in self._pending]:
                    try:
                        await self._apply([change])
                    except (SandboxdError, OSError, msgspec.DecodeError) as error:
                        self._refuse(change.name, error)
                if any(change.name not in self._pending for change in changes):
                    await self._save()

        # A caller that hangs up must not leave a recipe stored without its mark.
        if names:
            await asyncio.shield(self._work.start(store()))

    def _replacing(self, name: str) -> bool:
        """A build of a recipe that was put here is under way. If it succeeds, it is the newer."""
        template = self._engine.catalog.templates.get(name)
        if not (template and template.build and template.source == "api" and self._pending[name].mark.hash):
            return False
        return name not in self._stored or self._stored[name].hash != marks.hash_of(template.recipe)

    async def _apply(self, changes: Iterable[Change]) -> None:
        catalog, configured = self._engine.catalog, self._engine.host.config.templates
        recipes = {change.name: _decoder.decode(change.recipe) for change in changes}
        wanted = {name: it for name, it in recipes.items() if name not in configured}
        await catalog.register({name: Recipe(**asdict(it)) for name, it in wanted.items() if it})
        for name in (name for name, it in wanted.items() if it is None):
            with suppress(TemplateNotFound):
                await catalog.remove(name)
        for name in recipes:
            self._stored[name] = self._pending.pop(name).mark
            self._refused.pop(name, None)

    def _refuse(self, name: str, error: Exception) -> None:
        later = isinstance(error, msgspec.DecodeError)
        cause = f"it is from a later sandboxd ({error})" if later else as_error(error).message
        if self._refused.get(name) != cause:
            self._refused[name] = cause
            journal.log("warning", "recipe_refused", f"cannot take template {name}: {cause}", template=name)

    async def _note(self) -> None:
        names = [self._touched.pop() for _ in range(len(self._touched))]
        if not names:
            return
        before = self.changes
        try:
            found = await asyncio.to_thread(self._read_files, names)
        except BaseException:
            self._touched.update(names)
            raise
        for name, (recipe, written) in found.items():
            known = self._known[name][0] if name in self._known else None
            self._stored[name] = mark = marks.next_mark(self._stored.get(name), known, recipe, written)
            if known is None or known < mark:
                self._pending.pop(name, None)
                self._know(name, mark)
        if self.changes != before:
            await self._save()

    def _read_files(self, names: list[str]) -> dict[str, tuple[Recipe | None, int]]:
        found: dict[str, tuple[Recipe | None, int]] = {}
        for name in names:
            with suppress(TemplateError, OSError):  # a file that cannot be read is no removal
                larger = _LARGER.fullmatch(name)
                if larger and (
                    larger[1] in self._engine.host.config.templates or self._files.read(larger[1])
                ):
                    continue
                recipe = self._files.read(name)
                written = (self._folder / f"{name}.json").stat().st_mtime_ns if recipe else time.time_ns()
                found[name] = recipe, written
        return found

    def _know(self, name: str, mark: Mark) -> None:
        if before := self._known.pop(name, None):
            self._sum ^= _share(name, before[0])
        self.changes += 1
        self._known[name] = mark, self.changes
        self._sum ^= _share(name, mark)

    async def _save(self) -> None:
        try:
            await marks.save(self._folder / ".fleet.json", self._stored)
        except OSError as error:
            journal.log("error", "bad_recipe", f"cannot store the recipes' versions: {error}")


def _share(name: str, mark: Mark) -> int:
    return int.from_bytes(hashlib.blake2b(msgspec.json.encode((name, mark)), digest_size=16).digest())
