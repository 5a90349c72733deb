"""Stop a sandbox, and write its memory and disk to a folder."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from pathlib import Path

from sandboxd.backends.base import Backend, Site
from sandboxd.background import Background
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.pool.clones import Clones
from sandboxd.engine.pool.disk import Disk
from sandboxd.engine.snapshots import saved
from sandboxd.engine.snapshots.files_only import FilesOnly
from sandboxd.engine.snapshots.saved import Saved
from sandboxd.errors import Conflict, InvalidRequest, SandboxLost
from sandboxd.host import journal
from sandboxd.model.units import MIB, format_duration

# More captures would only share the disk, and keep each sandbox stopped for longer.
_CAPTURES_AT_ONCE = 8
_SLOWEST_DISK = 5 * MIB


class Captures:
    def __init__(
        self, site: Site, backend: Backend, clones: Clones, disk: Disk, files: FilesOnly, work: Background
    ) -> None:
        self._site, self._backend, self._disk, self._work = site, backend, disk, work
        self._clones, self._files = clones, files
        self._turns = asyncio.Semaphore(_CAPTURES_AT_ONCE)
        self.possible = backend.capabilities.snapshots

    def check_backend(self) -> None:
        if not self.possible:
            raise InvalidRequest(
                f"the {self._backend.name} backend cannot fork, checkpoint or pause", "use firecracker"
            )

    def check(self, lease: Lease) -> None:
        self.check_backend()
        # Its time-out would run on through the pause, and could not be fair in a copy.
        if lease.commands.timed():
            raise Conflict(
                "a command with a time-out is running in the sandbox",
                "wait for it, or start it in the background with no time-out",
            )

    @asynccontextmanager
    async def stopped(self, lease: Lease) -> AsyncIterator[None]:
        async with self._turns:
            await lease.thawed()
            self.check(lease)
            with self._disk.room_for(lease.info.memory):
                try:
                    async with lease.frozen(self._backend, self._patience(lease)):
                        await self._clones.raise_memory_limit(lease.clone)
                        yield
                finally:
                    await self._clones.restore_memory_limit(lease.clone)

    def _patience(self, lease: Lease) -> float:
        return self._site.config.timeouts.boot + lease.info.memory / _SLOWEST_DISK

    async def capture(self, lease: Lease, folder: Path, memory: bool = True) -> Saved:
        async def capture() -> Saved:
            async with self.stopped(lease):
                return await self.save(lease, folder, memory)

        self.check(lease)
        task = self._work.start(capture())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:  # the VMM cannot be interrupted, and writes into `folder`
            await asyncio.wait([task])
            raise

    async def save(self, lease: Lease, folder: Path, memory: bool) -> Saved:
        if not memory:
            return await self._files.save(lease, folder)
        clone = lease.clone
        capture = self._backend.capture(clone.machine, clone.slot, folder)
        await self._in_time(lease, capture.prepare())
        # What is on its way to the agent must be in the copy too, or output that was read would come again.
        await lease.ask(clone.machine.link.ping())
        began, commands = time.monotonic(), lease.commands.inherited_state()
        await self._in_time(lease, capture.take())
        spent = time.monotonic() - began
        message = f"stood still for {format_duration(spent)} to be saved"
        journal.log("info", "captured", message, sandbox_id=lease.id, duration=f"{spent:.6f}")
        return Saved(
            version=saved.VERSION,
            info=lease.info,
            env=lease.terms.env,
            recipe=clone.image.recipe,
            commands=commands,
            saved_at=time.time(),
            seconds=spent,
            needs=self._backend.traits(),
            disk_was_full=lease.disk_was_full(),
        )

    async def _in_time(self, lease: Lease, step: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(patience := self._patience(lease)):
                await lease.ask(step)
        except TimeoutError:
            lease.end(error := SandboxLost(f"saving the sandbox took over {format_duration(patience)}"))
            raise error from None
