"""A sandbox saved without its memory: its image's layers, and its own changes as one more.

It comes back as a new guest of its size, so nothing ties it to a CPU or to a Firecracker.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from sandboxd.backends.base import Backend, Root, Site
from sandboxd.background import to_its_end
from sandboxd.engine.launches import run_step
from sandboxd.engine.leases.creates import Captured
from sandboxd.engine.leases.lease import Lease
from sandboxd.engine.pool.clones import Clone
from sandboxd.engine.pool.disk import Disk
from sandboxd.engine.snapshots.saved import VERSION, Saved
from sandboxd.engine.supply import Supply
from sandboxd.errors import FileError, HostError, TemplateError
from sandboxd.host import journal
from sandboxd.host.jail import layer_drive
from sandboxd.model.units import MIB
from sandboxd.templates.layers import MOST_LAYERS

CHANGES = "changes.tar"
_DONE = b"done\n"


@dataclass(eq=False)
class FilesOnly:
    _site: Site
    _backend: Backend
    _supply: Supply
    _disk: Disk

    async def save(self, lease: Lease, folder: Path) -> Saved:
        """Call while no command can start."""
        began, clone = time.monotonic(), lease.clone
        # Its processes stand still until this stream ends, as it also does if the daemon dies.
        with closing(await lease.ask(clone.machine.link.start_tool(["--hold"]))) as hold:
            if not await lease.ask(hold.read()):
                raise FileError("cannot stop the sandbox's processes")
            await self._write_changes(lease, folder / CHANGES)
            await to_its_end(self._backend.link_layers, clone.machine, folder)
        return Saved(
            version=VERSION,
            info=msgspec.structs.replace(lease.info, without_memory=True),
            env=lease.terms.env,
            recipe=clone.image.recipe,
            commands=[],
            saved_at=time.time(),
            seconds=time.monotonic() - began,
            needs={"backend": self._backend.name},
        )

    @asynccontextmanager
    async def on_new_guest(self, saved: Captured) -> AsyncIterator[Captured]:
        folder = saved.image.path
        drives = (folder / layer_drive(index) for index in range(MOST_LAYERS))
        root = Root(tuple(filter(Path.exists, drives)))
        async with self._supply.blank(saved.image.recipe) as blank:
            image = replace(saved.image, root=root, needs_blank=True, blank=blank)
            yield replace(saved, image=image, had_network=False, complete=partial(self._restore, folder))

    async def _write_changes(self, lease: Lease, path: Path) -> None:
        left = lease.clone.image.recipe.disk
        with path.open("wb") as file:
            async with aclosing(self._backend.changes(lease.clone.machine)) as pieces:
                while piece := await lease.ask(anext(pieces, b"")):
                    if (left := left - len(piece)) < 0:
                        raise FileError(
                            "the sandbox's changes would not fit on its disk again", "save it with its memory"
                        )
                    self._disk.check()
                    await to_its_end(file.write, piece)
        lease.check_disk()

    async def _restore(self, folder: Path, clone: Clone) -> None:
        link, recipe = clone.machine.link, clone.image.recipe
        with (
            closing(await link.start_tool(["--apply-layer"])) as tool,
            (folder / CHANGES).open("rb") as file,
        ):
            said = b""
            with suppress(ConnectionError):  # it has given up
                while piece := await to_its_end(file.read, MIB):
                    await tool.write(piece)
                await tool.write_eof()
            with suppress(ConnectionError):
                said = await tool.read()
        if said != _DONE:
            raise HostError(
                f"the sandbox's files could not be put back: {said[:300]!r}", "its saved state is kept"
            )
        if not recipe.warmup:
            return
        try:  # it starts the template's servers, as a boot would
            async with asyncio.timeout(self._site.config.timeouts.boot):
                await run_step(link, recipe, "warmup", recipe.warmup)
        except (TemplateError, TimeoutError) as error:  # the files are worth more than those
            journal.log("warning", "warmup_failed", str(error) or "it took too long", sandbox_id=clone.id)
