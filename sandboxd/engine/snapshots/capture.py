"""Fork, checkpoint, pause and resume. Each is a capture of a sandbox, or a start from one."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec import structs

from sandboxd.backends.base import Backend, Image
from sandboxd.engine.leases.creates import Creates, Origin, need_of
from sandboxd.engine.leases.exits import DESTROYED
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.leases.table import Leases
from sandboxd.engine.snapshots import saved
from sandboxd.engine.snapshots.saved import Saved, Shelved
from sandboxd.errors import CheckpointNotFound, Conflict, InvalidRequest, NotFound, SandboxLost
from sandboxd.host import journal
from sandboxd.host.files import remove_tree
from sandboxd.model.checkpoint import CheckpointInfo, CheckpointRequest, ForkRequest, ResumeRequest
from sandboxd.model.sandbox import CreateRequest, SandboxInfo
from sandboxd.model.text import suggest
from sandboxd.model.units import MIB, format_duration
from sandboxd.templates.store import Store

# More would only share the disk, and each would stand still for longer.
_CAPTURES_AT_ONCE = 8
_SLOWEST_DISK = 5 * MIB


class Branching:
    def __init__(self, backend: Backend, store: Store, leases: Leases, creates: Creates) -> None:
        self._backend = backend
        self._store = store
        self._leases = leases
        self._creates = creates
        self._checkpoints = Shelved(store.path / "checkpoints")
        self._paused = Shelved(store.path / "paused")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._captures = asyncio.Semaphore(_CAPTURES_AT_ONCE)
        leases.paused = {name: _as_paused(entry.info) for name, entry in self._paused.entries.items()}
        leases.drop_paused = self._drop_paused

    def settle(self) -> None:
        """After recovery. A crash in a pause or a resume may leave both forms; the running one is newer."""
        for sandbox_id in self._leases.paused.keys() & self._leases.live.keys():
            self._drop_paused(sandbox_id)

    async def fork(self, sandbox_id: str, request: ForkRequest) -> list[Lease]:
        parent = self._capturable(sandbox_id)
        info, recipe = parent.info, parent.clone.image.recipe

        @asynccontextmanager
        async def start() -> AsyncIterator[tuple[Image, Saved]]:
            async with self._workspace() as folder:
                async with self._turn(sandbox_id):
                    entry = await self._capture(self._capturable(sandbox_id), folder)
                yield entry.image(folder), entry

        inherited = CreateRequest(
            template=info.template,
            ttl=request.ttl or info.ttl,
            labels=info.labels | request.labels,
            env=parent.env | request.env,
            network=info.network if request.network is None else request.network,
            timeout=request.timeout,
            idempotency_key=request.idempotency_key,
        )
        origin = Origin(need_of(info.template, recipe), start, parent=sandbox_id)
        return await self._creates.create(inherited, request.count, origin)

    async def checkpoint(self, sandbox_id: str, request: CheckpointRequest) -> CheckpointInfo:
        async with self._turn(sandbox_id):
            if earlier := self._checkpoints.entries.get(request.name):
                if not request.idempotency_key or earlier.idempotency_key != request.idempotency_key:
                    raise Conflict(f"checkpoint {request.name!r} exists", "remove it, or choose another name")
            else:
                async with self._workspace() as folder:
                    entry = await self._capture(self._capturable(sandbox_id), folder)
                    entry.idempotency_key = request.idempotency_key
                    await self._checkpoints.publish(request.name, entry, folder)
                journal.log("info", "checkpoint", f"saved as {request.name}", sandbox_id=sandbox_id)
        return self._describe(request.name)

    def checkpoints(self) -> list[CheckpointInfo]:
        return [self._describe(name) for name in self._checkpoints.entries]

    def remove_checkpoint(self, name: str) -> None:
        self._find_checkpoint(name)
        self._remove(self._checkpoints, name)

    async def create(self, request: CreateRequest, count: int) -> list[Lease]:
        """Any create. A checkpoint passes on its environment, but neither labels nor network."""
        if request.checkpoint is None:
            return await self._creates.create(request, count)
        entry = self._find_checkpoint(request.checkpoint)
        merged = structs.replace(request, template=entry.info.template, env=entry.env | request.env)
        return await self._creates.create(merged, count, self._origin(self._checkpoints, request.checkpoint))

    async def pause(self, sandbox_id: str) -> SandboxInfo:
        # Shielded: a caller who hangs up midway must not leave it half saved.
        return await asyncio.shield(self._leases.work.start(self._pause(sandbox_id)))

    async def resume(self, sandbox_id: str, request: ResumeRequest) -> SandboxInfo:
        async with self._turn(sandbox_id):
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
            )
            origin = replace(
                self._origin(self._paused, sandbox_id), resumes=entry.info, parent=entry.info.parent
            )
            try:
                (lease,) = await self._creates.create(again, 1, origin)
            finally:
                if destroyed := sandbox_id not in self._leases.paused:
                    self._discard_paused(sandbox_id)
            if destroyed:
                lease.end(DESTROYED, "destroyed")
            else:
                self._drop_paused(sandbox_id)
            return self._leases.describe(sandbox_id)

    async def _pause(self, sandbox_id: str) -> SandboxInfo:
        async with self._turn(sandbox_id):
            if sandbox_id not in self._leases.paused:
                lease = self._capturable(sandbox_id)
                async with self._workspace() as folder, self._still(lease):
                    entry = await self._save(lease, folder)
                    await self._paused.publish(sandbox_id, entry, folder)
                    if lease.fate:
                        self._remove(self._paused, sandbox_id)
                    else:
                        self._leases.pause(lease, _as_paused(entry.info))
            return self._leases.describe(sandbox_id)

    def _turn(self, sandbox_id: str) -> asyncio.Lock:
        return self._turns.setdefault(sandbox_id, asyncio.Lock())

    def _capturable(self, sandbox_id: str) -> Lease:
        lease = self._leases.find(sandbox_id)
        if not self._backend.capabilities.snapshots:
            raise InvalidRequest(
                f"the {self._backend.name} backend cannot fork, checkpoint or pause", "use firecracker"
            )
        # Its time-out would run on through the pause, and could not be fair in a copy.
        if lease.commands.timed():
            raise Conflict(
                "a command with a time-out is running in the sandbox",
                "wait for it, or start it in the background with no time-out",
            )
        return lease

    @asynccontextmanager
    async def _still(self, lease: Lease) -> AsyncIterator[None]:
        async with self._captures:
            await lease.thawed()
            self._capturable(lease.id)
            with lease.clones.disk.room_for(lease.info.memory):
                async with lease.frozen(self._backend, self._patience(lease)):
                    yield

    def _patience(self, lease: Lease) -> float:
        return self._leases.site.config.timeouts.boot + lease.info.memory / _SLOWEST_DISK

    async def _capture(self, lease: Lease, folder: Path) -> Saved:
        async def capture() -> Saved:
            async with self._still(lease):
                return await self._save(lease, folder)

        task = self._leases.work.start(capture())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:  # the VMM cannot be interrupted, and writes into `folder`
            await asyncio.wait([task])
            raise

    async def _save(self, lease: Lease, folder: Path) -> Saved:
        # What is on its way to the agent must be in the copy too, or output that was read would come again.
        await lease.ask(lease.clone.machine.link.ping())
        began, clone = time.monotonic(), lease.clone
        commands = lease.commands.heirloom()
        patience = self._patience(lease)
        try:
            async with asyncio.timeout(patience):
                await lease.ask(self._backend.capture(clone.machine, clone.image, clone.slot, folder))
        except TimeoutError:
            lease.end(error := SandboxLost(f"saving the sandbox took over {format_duration(patience)}"))
            raise error from None
        spent = time.monotonic() - began
        message = f"stood still for {format_duration(spent)} to be saved"
        journal.log("info", "captured", message, sandbox_id=lease.id, duration=f"{spent:.6f}")
        return Saved(
            version=saved.VERSION,
            info=lease.info,
            env=lease.env,
            recipe=clone.image.recipe,
            commands=commands,
            saved_at=time.time(),
            seconds=spent,
            needs=self._backend.traits(),
        )

    def _origin(self, shelf: Shelved, name: str) -> Origin:
        entry = shelf.entries[name]
        if problem := entry.problem(self._backend.traits()):
            raise Conflict(f"{name!r} cannot be loaded here: {problem}", "it is kept; move it to such a host")

        @asynccontextmanager
        async def start() -> AsyncIterator[tuple[Image, Saved]]:
            if shelf.entries.get(name) is not entry:
                raise NotFound(f"{name!r} was removed while this call waited for room")
            with shelf.reading(name):
                yield entry.image(shelf.path(name)), entry

        return Origin(need_of(entry.info.template, entry.recipe), start)

    @asynccontextmanager
    async def _workspace(self) -> AsyncIterator[Path]:
        folder = self._scrap()
        folder.mkdir()
        try:
            yield folder
        finally:
            self._delete(folder)

    def _scrap(self) -> Path:
        return self._store.path / "work" / secrets.token_hex(8)

    def _delete(self, folder: Path) -> None:
        self._backend.forget(folder)
        self._leases.work.start(asyncio.to_thread(remove_tree, folder))

    def _remove(self, shelf: Shelved, name: str) -> None:
        shelf.withdraw(name, scrap := self._scrap())
        self._backend.forget(shelf.path(name))
        self._delete(scrap)

    def _drop_paused(self, sandbox_id: str) -> None:
        del self._leases.paused[sandbox_id]
        self._discard_paused(sandbox_id)

    def _discard_paused(self, sandbox_id: str) -> None:
        # A resume that is reading it comes here again afterwards.
        if sandbox_id in self._paused.entries and not self._paused.in_use(sandbox_id):
            self._remove(self._paused, sandbox_id)

    def _find_checkpoint(self, name: str) -> Saved:
        entries = self._checkpoints.entries
        if name not in entries:
            fix = suggest(name, entries) if entries else "make one with `sandboxctl checkpoint create`"
            raise CheckpointNotFound(f"there is no checkpoint {name!r}", fix)
        return entries[name]

    def _describe(self, name: str) -> CheckpointInfo:
        entry = self._find_checkpoint(name)
        return CheckpointInfo(
            name=name,
            template=entry.info.template,
            sandbox=entry.info.id,
            created_at=entry.saved_at,
            vcpus=entry.info.vcpus,
            memory=entry.info.memory,
            size=self._checkpoints.size(name),
            problem=entry.problem(self._backend.traits()),
        )


def _as_paused(info: SandboxInfo) -> SandboxInfo:
    return structs.replace(info, state="paused", pid=0, cgroup=None)
