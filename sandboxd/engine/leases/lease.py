"""One leased sandbox."""

import asyncio
import copy
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

from sandboxd.backends.base import Backend
from sandboxd.background import Background
from sandboxd.engine.commands.recorder import Transcript
from sandboxd.engine.commands.table import Commands
from sandboxd.engine.launches import guest_path, guest_user
from sandboxd.engine.leases.streams import Streams
from sandboxd.engine.leases.usage import UsageLog
from sandboxd.engine.networks import Networks
from sandboxd.engine.pool.clones import Clone
from sandboxd.engine.pool.disk import Disk
from sandboxd.engine.records import Change, Held, Leased, Record, Renewed
from sandboxd.errors import InvalidRequest, SandboxdError, SandboxLost, SandboxNotFound
from sandboxd.host import journal
from sandboxd.model.network import Network, NetworkLog
from sandboxd.model.sandbox import FileWritten
from sandboxd.model.units import format_duration

T = TypeVar("T")

_CHANGES_BEFORE_REWRITE = 1024
_GRACE = 15.0
# A timer that is this late shows that the daemon stood still, and may have renewals to read.
_STALL = 1.0


class Lease:
    def __init__(
        self,
        terms: Leased,
        record: Record,
        clone: Clone,
        transcript: Transcript | None,
        *,
        backend: Backend,
        networks: Networks,
        disk: Disk,
        work: Background,
        agent: Path,
        renewable: asyncio.Event,
        make_commands: Callable[["Lease", Leased, Clone, Transcript | None], Commands],
        explain_silence: Callable[[Clone, SandboxLost], Awaitable[SandboxdError]],
        on_overdue: Callable[["Lease"], None],
        on_end: Callable[["Lease", SandboxdError, str | None], None],
    ) -> None:
        """The lease does not expire until `renewable` is set."""
        self.id = clone.id
        self.info = terms.info
        self.terms = terms
        self.clone = clone
        self.exit_reason: SandboxdError | None = None
        self.commands = make_commands(self, terms, clone, transcript)
        self.streams = Streams(clone.machine.link, self.commands, work, self.ask, agent)
        self.usage = UsageLog(self.info, self.streams.start_tool)
        #: What fronts keep about the sandbox.
        self.front_state: dict[object, object] = {}
        self.ballooning = asyncio.Lock()
        #: When the daemon last had the guest work for its balloon.
        self.stirred_at = 0.0
        #: Whether memory was put on disk since its last call.
        self.parked = False
        self._record, self._transcript, self._backend = record, transcript, backend
        self._networks, self._disk, self._renewable = networks, disk, renewable
        self._explain_silence, self._on_overdue, self._on_end = explain_silence, on_overdue, on_end
        self._rewiring = asyncio.Lock()
        self._thaw: asyncio.Event | None = None
        #: It has run out, and waits to be paused.
        self.is_overdue = False
        self._expiry: asyncio.TimerHandle | None = None
        self.expire_at(terms.info.ttl, terms.expires)
        clone.on_death = lambda _, error: self.end(error)

    def note_call(self) -> None:
        """A caller wants something of the guest, which wakes by touching its memory."""
        self.parked = False
        self.commands.note_activity()

    def renew(self, ttl: float | None) -> None:
        ttl = ttl or self.info.ttl
        renewed = Renewed(ttl, time.monotonic() + ttl)
        self.note(renewed)
        self.expire_at(renewed.ttl, renewed.expires)

    def expire_at(self, ttl: float, expires: float) -> None:
        left, self.is_overdue = expires - time.monotonic(), False
        self.info.ttl, self.info.expires_at, self.terms.expires = ttl, time.time() + left, expires
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(left, self._expire)

    def grace(self) -> None:
        """Nobody could renew while the daemon was down or stood still, so leave the caller a moment."""
        soonest = time.monotonic() + min(self.info.ttl, _GRACE)
        self.expire_at(self.info.ttl, max(self.terms.expires, soonest))

    def note(self, change: Change) -> None:
        if self.exit_reason:
            return
        if self._record.changes >= _CHANGES_BEFORE_REWRITE:
            self.save()
        try:
            self._record.append(change)
        except FileNotFoundError:
            self.save()
            self._record.append(change)

    def save(self) -> None:
        if self.exit_reason is None:
            held = Held(self.is_frozen or self.ballooning.locked())
            self._record.write(self.terms, (*self.commands.changes(), held))

    def mend_record(self) -> None:
        """Write it again if it has been damaged, or a write has failed."""
        if self.exit_reason is None and not self._record.is_whole():
            with suppress(OSError):
                self.save()
                journal.log("warning", "mended", "its record was written again", sandbox_id=self.id)

    @property
    def is_frozen(self) -> bool:
        return self._thaw is not None

    async def thawed(self) -> None:
        while self._thaw:
            await self._thaw.wait()
        if self.exit_reason:
            raise copy.copy(self.exit_reason)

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
                    if self.exit_reason is None:
                        await self.ask(self._run_on(backend))
                        link.drop_connection()  # a snapshot has reset it in the guest
                        with suppress(OSError):
                            self.note(Held(False))
        finally:
            link.patience = patience
            thaw, self._thaw = self._thaw, None
            thaw.set()

    async def _run_on(self, backend: Backend) -> None:
        """A guest that is left stopped, or with its balloon full, would fail right programs."""
        try:
            await backend.thaw(self.clone.machine.process)
        except (SandboxdError, OSError) as error:
            raise SandboxLost(f"the sandbox could not be resumed: {error}") from None

    async def set_network(self, network: Network) -> None:
        def in_force() -> None:
            self.info.network = network
            self.save()

        async with self._rewiring:
            await self.thawed()
            clone, link = self.clone, self.clone.machine.link
            await self.ask(
                self._networks.connect(
                    clone.slot, link, network, lambda: clone.discarded, in_force, used=True
                )
            )

    async def network_log(self) -> NetworkLog:
        log = await self._networks.log(self.clone.slot)
        if self.exit_reason:  # the slot may be another sandbox's by now
            raise copy.copy(self.exit_reason)
        return log

    def mark_full_disk(self) -> None:
        if not self.terms.disk_was_full:
            self.terms.disk_was_full = True
            with suppress(OSError):  # `mend_record` tries again
                self.save()

    def disk_was_full(self) -> bool:
        self._disk.look()
        return self.terms.disk_was_full

    def check_disk(self) -> None:
        """Call before a failure is put down to the sandbox's code."""
        if self.disk_was_full():
            raise self._disk.failed_writes()

    def end(self, reason: SandboxdError, event: str | None = None) -> None:
        """Returns at once. Calls under way, and later ones, raise `reason`."""
        if self.exit_reason is None:
            if reason.origin == "sandbox" and self.disk_was_full():
                reason, event = self._disk.failed_writes(), "lost"
            self.exit_reason = reason
            if self._expiry:
                self._expiry.cancel()
            self._record.remove()
            if self._transcript:
                self._transcript.finish()
            self.front_state.clear()
            self._on_end(self, reason, event)

    async def ask(self, call: Awaitable[T]) -> T:
        """Await a call to the agent. A guest that has fallen silent loses its lease."""
        try:
            return await call
        except SandboxLost as error:
            if self.exit_reason is None:
                self.end(await self._explain_silence(self.clone, error))
            raise copy.copy(self.exit_reason or error) from None
        except SandboxdError as error:
            if error.origin == "sandbox":
                self.check_disk()
            raise

    async def write_file(
        self, path: str, chunks: AsyncIterable[bytes], mode: int | None, user: str | None
    ) -> FileWritten:
        path, user = self._path(path), guest_user(self.clone.image.recipe, user)
        await self.thawed()  # or a pause without memory could acknowledge a write that it does not keep
        if self._transcript:
            chunks = self._transcript.file(path, mode, chunks)
        size = await self.ask(self.clone.machine.link.write_file(path, chunks, mode=mode, user=user))
        return FileWritten(path, size)

    async def read_file(self, path: str) -> AsyncGenerator[bytes, None]:
        file = await self.ask(self.clone.machine.link.open_file(self._path(path)))
        try:
            while piece := await self.ask(anext(file, b"")):
                yield piece
        finally:
            file.close()

    async def changes(self) -> AsyncGenerator[bytes, None]:
        await self.thawed()
        async with aclosing(self._backend.changes(self.clone.machine)) as pieces:
            while piece := await self.ask(anext(pieces, b"")):
                yield piece
        # Its writes may have been lost with no error to the guest.
        self.check_disk()

    def _path(self, path: str) -> str:
        if not path:
            raise InvalidRequest("the path is empty", "name a file")
        return guest_path(self.clone.image.recipe, path)

    def _expire(self) -> None:
        if self.is_frozen or not self._renewable.is_set():  # if frozen, it may be about to be paused
            self.expire_at(self.info.ttl, time.monotonic() + 1)
            return
        if time.monotonic() > self.terms.expires + _STALL:
            self.grace()
            return
        if self.info.on_expiry != "destroy":
            self.is_overdue = True
            self._on_overdue(self)
            return
        reason = SandboxNotFound(
            f"the lease expired after {format_duration(self.info.ttl)}",
            "renew it, use it in a `with` block, or ask for a longer ttl",
        )
        self.end(reason, "expired")
