"""One leased sandbox."""

import asyncio
import copy
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from sandboxd.backends.base import Backend
from sandboxd.engine.admission.ledger import Grant
from sandboxd.engine.commands.table import Commands
from sandboxd.engine.launches import guest_path, guest_user
from sandboxd.engine.pool.clones import Clone
from sandboxd.engine.records import Change, Held, Leased, Record, Renewed
from sandboxd.errors import InvalidRequest, SandboxdError, SandboxLost, SandboxNotFound
from sandboxd.host.threads import memory_use
from sandboxd.model.network import Network
from sandboxd.model.sandbox import FileWritten, MemoryUse
from sandboxd.model.units import format_duration

if TYPE_CHECKING:
    from sandboxd.engine.leases.table import Leases

T = TypeVar("T")

_CHANGES_BEFORE_REWRITE = 1024
_GRACE = 15.0


class Lease:
    def __init__(self, leases: "Leases", terms: Leased, record: Record, clone: Clone, grant: Grant) -> None:
        self.id = clone.id
        self.info = terms.info
        self.env = terms.env
        self.idempotency_key = terms.idempotency_key
        self.terms = terms
        self.clone = clone
        self.grant = grant
        self.site = leases.site
        self.clones = leases.clones
        self.work = leases.work
        self.counters = leases.counters
        self.contention = leases.contention
        self.gate = leases.gate
        #: Why it ended, once it has.
        self.fate: SandboxdError | None = None
        self.commands = Commands(self)
        self.take = leases.recorder.take(terms.info, terms.env)
        self._leases = leases
        self._record = record
        self.ballooning = asyncio.Lock()
        self._since = time.monotonic()
        self._rewiring = asyncio.Lock()
        self._thaw: asyncio.Event | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self.expire_at(terms.info.ttl, terms.expires)
        clone.on_death = lambda _, error: self.end(error)

    def renew(self, ttl: float | None) -> None:
        ttl = ttl or self.info.ttl
        renewed = Renewed(ttl, time.monotonic() + ttl)
        self.note(renewed)
        self.expire_at(renewed.ttl, renewed.expires)

    def expire_at(self, ttl: float, expires: float) -> None:
        left = expires - time.monotonic()
        self.info.ttl, self.info.expires_at, self.terms.expires = ttl, time.time() + left, expires
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(left, self._expire)

    def grace(self) -> None:
        """Nobody could renew while the daemon was down, so leave the holder a moment to do it now."""
        soonest = time.monotonic() + min(self.info.ttl, _GRACE)
        self.expire_at(self.info.ttl, max(self.terms.expires, soonest))

    def note(self, change: Change) -> None:
        if self.fate:
            return
        if self._record.changes >= _CHANGES_BEFORE_REWRITE:
            self.save()
        self._record.append(change)

    def save(self) -> None:
        if self.fate is None:
            held = Held(self.is_frozen or self.ballooning.locked())
            self._record.write(self.terms, (*self.commands.changes(), held))

    @property
    def is_frozen(self) -> bool:
        return self._thaw is not None

    async def thawed(self) -> None:
        while self._thaw:
            await self._thaw.wait()
        if self.fate:
            raise copy.copy(self.fate)

    @asynccontextmanager
    async def frozen(self, backend: Backend, seconds: float) -> AsyncIterator[None]:
        """The guest may be stopped in here. New commands wait, and its silence is not held against it."""
        await self.thawed()
        self._thaw, link = asyncio.Event(), self.clone.machine.link
        patience, link.patience = link.patience, link.patience + 2 * seconds
        try:
            async with self.ballooning:
                self.note(Held(True))
                try:
                    yield
                finally:
                    if self.fate is None:
                        await self.ask(backend.thaw(self.clone.machine.process))
                        link.drop_connection()  # a snapshot has reset it in the guest
                        with suppress(OSError):
                            self.note(Held(False))
        finally:
            link.patience = patience
            thaw, self._thaw = self._thaw, None
            thaw.set()

    async def set_network(self, network: Network) -> None:
        def in_force() -> None:
            self.info.network = network
            self.save()

        async with self._rewiring:
            await self.thawed()
            await self.ask(self._leases.networks.apply(self.clone, network, in_force))

    def check_disk(self) -> None:
        if self.info.backend == "firecracker":  # bubblewrap's files are in memory
            self.clones.disk.check(self._since)

    def end(self, fate: SandboxdError, event: str | None = None) -> None:
        """Returns at once. Calls under way, and later ones, raise `fate`."""
        if self.fate is None:
            self.fate = fate
            if self._expiry:
                self._expiry.cancel()
            self._record.remove()
            if self.take:
                self.take.finish()
            self._leases.retire(self, fate, event or fate.code.removeprefix("sandbox_"))

    async def ask(self, call: Awaitable[T]) -> T:
        """Await a call to the agent. A guest that has fallen silent loses its lease."""
        try:
            return await call
        except SandboxLost as error:
            if self.fate is None:
                self.end(await self.clones.explain_silence(self.clone, error))
            raise copy.copy(self.fate or error) from None

    async def write_file(
        self, path: str, chunks: AsyncIterable[bytes], mode: int | None, user: str | None
    ) -> FileWritten:
        path, user = self._path(path), guest_user(self.clone.image.recipe, user)
        if self.take:
            chunks = self.take.file(path, mode, chunks)
        size = await self.ask(self.clone.machine.link.write_file(path, chunks, mode=mode, user=user))
        return FileWritten(path, size)

    async def read_file(self, path: str) -> AsyncGenerator[bytes, None]:
        file = await self.ask(self.clone.machine.link.open_file(self._path(path)))
        try:
            while piece := await self.ask(anext(file, b"")):
                yield piece
        finally:
            file.close()

    async def memory(self) -> MemoryUse:
        return await asyncio.to_thread(memory_use, self.info.pid)

    def _path(self, path: str) -> str:
        if not path:
            raise InvalidRequest("the path is empty", "name a file")
        return guest_path(self.clone.image.recipe, path)

    def _expire(self) -> None:
        if self.is_frozen or not self._leases.renewable:  # if frozen, it may be about to be paused
            self.expire_at(self.info.ttl, time.monotonic() + 1)
            return
        fate = SandboxNotFound(
            f"the lease expired after {format_duration(self.info.ttl)}",
            "renew it, use it in a `with` block, or ask for a longer ttl",
        )
        self.end(fate, "expired")
