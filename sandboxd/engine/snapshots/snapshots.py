"""Fork, checkpoint, pause and resume. Each is a capture of a sandbox, or a start from one."""

import asyncio
import copy
import itertools
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakValueDictionary

from msgspec import structs

from sandboxd.background import Background, as_error
from sandboxd.engine.admission.ledger import Need
from sandboxd.engine.leases.creates import COPY, Captured, Creates, Origin, digest_of
from sandboxd.engine.leases.exits import DESTROYED
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.snapshots.capture import Captures
from sandboxd.engine.snapshots.files_only import FilesOnly
from sandboxd.engine.snapshots.saved import Saved, SavedStore, kept_until
from sandboxd.errors import (
    CheckpointNotFound,
    Conflict,
    FileError,
    InvalidRequest,
    SandboxdError,
    SandboxNotFound,
)
from sandboxd.host import journal
from sandboxd.model.checkpoint import CheckpointInfo, CheckpointRequest, ForkRequest, ResumeRequest
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.model.text import suggest

_NAMES_TO_SUGGEST_FROM = 200
_BEFORE_ANOTHER_PAUSE = 30.0
_BETWEEN_EXPIRIES = 2.0
_EXPIRED = SandboxNotFound("the paused sandbox expired", "pause the next with a longer `keep_for`")
# Traffic does not renew a lease, so a sandbox that it wakes would be paused again midway.
_LEAST_TIME_AWAKE = 300.0


@dataclass(eq=False)
class Snapshots:
    _leases: Leases
    _creates: Creates
    _captures: Captures
    _files: FilesOnly
    _checkpoints: SavedStore
    _paused: SavedStore
    _work: Background

    def __post_init__(self) -> None:
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._leases.overdue.add(lambda lease: self._work.start(self._pause_overdue(lease)))

    def settle(self) -> None:
        """After recovery. A crash in a pause or a resume may leave both forms; the running one is newer."""
        for sandbox_id in self._leases.paused.keys() & self._leases.live.keys():
            self._drop_paused(sandbox_id)
        self._work.start(self._expire())

    async def fork(self, sandbox_id: str, request: ForkRequest) -> list[Lease]:
        """A resend finds its children, whatever has become of the parent since."""
        digest = COPY + digest_of(
            "fork", sandbox_id, request.labels, request.env, request.network, request.count
        )
        fork = partial(self._fork, sandbox_id, request, digest)
        return await self._creates.once(request.idempotency_key, digest, request.count, fork)

    async def _fork(self, sandbox_id: str, request: ForkRequest, digest: str) -> list[Lease]:
        parent = self._leases.find(sandbox_id)
        self._captures.check(parent)
        info, recipe = parent.info, parent.clone.image.recipe

        @asynccontextmanager
        async def start() -> AsyncIterator[Captured]:
            async with self._checkpoints.workspace() as folder:
                async with self.turn(sandbox_id):
                    entry = await self._captures.capture(self._leases.find(sandbox_id), folder)
                yield entry.captured(folder)

        inherited = CreateRequest(
            template=info.template,
            ttl=request.ttl or info.ttl,
            labels=info.labels | request.labels,
            env=parent.terms.env | request.env,
            network=info.network if request.network is None else request.network,
            timeout=request.timeout,
            on_expiry=info.on_expiry,
            auto_resume=info.auto_resume,
            idempotency_key=request.idempotency_key,
        )
        origin = Origin(Need.of(info.template, recipe), start, parent=sandbox_id)
        return await self._creates.make(inherited, request.count, origin, digest)

    async def checkpoint(self, sandbox_id: str, request: CheckpointRequest) -> CheckpointInfo:
        async with self.turn(sandbox_id):
            if earlier := self._checkpoints.entries.get(request.name):
                key = request.idempotency_key
                if not key or (earlier.idempotency_key, earlier.info.id) != (key, sandbox_id):
                    raise Conflict(f"checkpoint {request.name!r} exists", "remove it, or choose another name")
            else:
                async with self._checkpoints.workspace() as folder:
                    entry = await self._captures.capture(
                        self._leases.find(sandbox_id), folder, request.memory
                    )
                    entry.idempotency_key = request.idempotency_key
                    entry.info = structs.replace(entry.info, kept_until=kept_until(request.keep_for))
                    await self._checkpoints.publish(request.name, entry, folder)
                journal.log("info", "checkpoint", f"saved as {request.name}", sandbox_id=sandbox_id)
        return self.describe_checkpoint(request.name)

    async def checkpoints(self) -> list[CheckpointInfo]:
        infos = []
        for name in list(self._checkpoints.entries):
            if self.has_checkpoint(name):
                infos.append(self.describe_checkpoint(name))
                await asyncio.sleep(0)  # there may be thousands, and commands are waiting
        return infos

    def has_checkpoint(self, name: str) -> bool:
        return name in self._checkpoints.entries

    def remove_checkpoint(self, name: str) -> None:
        if name not in self._checkpoints.unreadable:
            self.find_checkpoint(name)
        self._checkpoints.remove(name)

    async def create(self, request: CreateRequest, count: int) -> list[Lease]:
        """Any create. A checkpoint passes on its environment, but neither labels nor network."""
        if request.on_expiry != "destroy":
            self._captures.check_backend()
        if (name := request.checkpoint) is None:
            return await self._creates.create(request, count)
        if request.image is not None:
            raise InvalidRequest("the create names an image beside a template or a checkpoint", "give one")
        if request.size:
            raise InvalidRequest("a checkpoint's sandboxes have the size that it was saved with", "give none")
        digest = COPY + digest_of("checkpoint", name, request.labels, request.env, request.network, count)

        async def make() -> list[Lease]:
            entry = self.find_checkpoint(name)
            merged = structs.replace(request, template=entry.info.template, env=entry.env | request.env)
            return await self._creates.make(merged, count, self._origin(self._checkpoints, name), digest)

        return await self._creates.once(request.idempotency_key, digest, count, make)

    async def pause(self, sandbox_id: str, memory: bool, keep_for: float | None) -> SandboxInfo:
        # Shielded: a caller who hangs up midway must not leave it half saved.
        return await asyncio.shield(self._work.start(self._pause(sandbox_id, memory, keep_for)))

    async def resume(self, sandbox_id: str, request: ResumeRequest) -> SandboxInfo:
        async with self.turn(sandbox_id):
            if sandbox_id not in self._leases.paused:
                return self._leases.find(sandbox_id).info
            entry = self._paused.entries[sandbox_id]
            again = CreateRequest(
                template=entry.info.template,
                ttl=request.ttl or entry.info.ttl,
                labels=entry.info.labels,
                env=entry.env,
                network=entry.info.network if request.network is None else request.network,
                timeout=request.timeout,
                on_expiry=entry.info.on_expiry,
                auto_resume=entry.info.auto_resume,
            )
            origin = replace(
                self._origin(self._paused, sandbox_id), resumes=entry.info, parent=entry.info.parent
            )
            (lease,) = await self._creates.make(again, 1, origin)
            if sandbox_id in self._leases.paused:
                self._drop_paused(sandbox_id)
            else:  # it was destroyed meanwhile
                lease.end(DESTROYED, "destroyed")
            return self._leases.describe(sandbox_id)

    async def wake(self, sandbox_id: str) -> None:
        info = self._leases.describe(sandbox_id)
        # Whoever has the turn may be pausing it.
        if (
            info.auto_resume
            and not info.without_memory
            and (info.state == "paused" or sandbox_id in self._turns)
        ):
            await self.resume(sandbox_id, ResumeRequest(ttl=max(info.ttl, _LEAST_TIME_AWAKE)))

    def destroy(self, sandbox_id: str) -> None:
        """Running or paused."""
        if sandbox_id in self._leases.paused:
            self.end_paused(sandbox_id, DESTROYED, "destroyed")
        elif sandbox_id in self._paused.unreadable and sandbox_id not in self._leases.live:
            self._paused.remove(sandbox_id)
            self._leases.record_exit(sandbox_id, DESTROYED, "destroyed")
        else:
            self._leases.destroy(sandbox_id)

    def end_paused(self, sandbox_id: str, reason: SandboxdError, event: str) -> None:
        self._drop_paused(sandbox_id)
        self._leases.record_exit(sandbox_id, reason, event)

    async def _expire(self) -> None:
        while self._captures.possible:
            await asyncio.sleep(_BETWEEN_EXPIRIES)
            self._checkpoints.sweep()
            self._paused.sweep()
            for name in self._checkpoints.expired():
                self._checkpoints.discard(name)
                journal.log("info", "checkpoint_expired", f"checkpoint {name} has expired")
            for sandbox_id in self._paused.expired():
                # Whoever has its turn may be waiting for room to resume it.
                if sandbox_id in self._leases.paused and not self.turn(sandbox_id).locked():
                    self.end_paused(sandbox_id, _EXPIRED, "expired")

    async def _pause(self, sandbox_id: str, memory: bool, keep_for: float | None) -> SandboxInfo:
        async with self.turn(sandbox_id):
            if sandbox_id not in self._leases.paused:
                await self._put_on_disk(self._leases.find(sandbox_id), memory, keep_for)
            elif keep_for:
                await self._paused.keep_until(sandbox_id, until := kept_until(keep_for))
                self._leases.describe(sandbox_id).kept_until = until
            return self._leases.describe(sandbox_id)

    async def _pause_overdue(self, lease: Lease) -> None:
        """Its caller asked that it be kept, so one that cannot be paused yet runs on."""
        async with self.turn(lease.id):
            try:
                if lease.is_overdue and lease.info.on_expiry == "pause_without_memory":
                    with suppress(FileError, InvalidRequest):  # not every file system fits in a layer
                        await self._put_on_disk(lease, memory=False)
                if lease.is_overdue and not lease.exit_reason:
                    await self._put_on_disk(lease, memory=True)
            except (SandboxdError, OSError) as error:
                if lease.is_overdue and not lease.exit_reason:
                    journal.log("warning", "pause_put_off", as_error(error).message, sandbox_id=lease.id)
                    lease.expire_at(lease.info.ttl, time.monotonic() + _BEFORE_ANOTHER_PAUSE)

    async def _put_on_disk(self, lease: Lease, memory: bool, keep_for: float | None = None) -> None:
        self._captures.check(lease)
        async with self._paused.workspace() as folder, self._captures.stopped(lease):
            entry = await self._captures.save(lease, folder, memory)
            entry.info = structs.replace(entry.info, kept_until=kept_until(keep_for))
            await self._paused.publish(lease.id, entry, folder)
            if lease.exit_reason:
                self._paused.discard(lease.id)
            else:
                self._leases.pause(lease, entry.info)

    def _origin(self, store: SavedStore, name: str) -> Origin:
        origin = store.origin(name)

        @asynccontextmanager
        async def start() -> AsyncIterator[Captured]:
            async with origin.start() as saved, self._files.on_new_guest(saved) as rebuilt:
                yield rebuilt

        return replace(origin, start=start) if store.entries[name].info.without_memory else origin

    def turn(self, sandbox_id: str) -> asyncio.Lock:
        """Held by whatever saves, resumes, exports or imports the sandbox."""
        return self._turns.setdefault(sandbox_id, asyncio.Lock())

    def _drop_paused(self, sandbox_id: str) -> None:
        self._leases.forget_paused(sandbox_id)
        self._paused.discard(sandbox_id)

    def find_checkpoint(self, name: str) -> Saved:
        entries = self._checkpoints.entries
        if error := self._checkpoints.unreadable.get(name):
            raise copy.copy(error)
        if name not in entries:
            some = list(itertools.islice(entries, _NAMES_TO_SUGGEST_FROM))
            fix = suggest(name, some) if some else "make one with `sandboxctl checkpoint create`"
            raise CheckpointNotFound(f"there is no checkpoint {name!r}", fix)
        return entries[name]

    def describe_checkpoint(self, name: str) -> CheckpointInfo:
        entry = self.find_checkpoint(name)
        return CheckpointInfo(
            name=name,
            template=entry.info.template,
            sandbox=entry.info.id,
            created_at=entry.saved_at,
            vcpus=entry.info.vcpus,
            memory=entry.info.memory,
            size=self._checkpoints.size(name),
            problem=self._checkpoints.problem(name),
            kept_until=entry.info.kept_until,
        )
