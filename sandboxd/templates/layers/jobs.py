"""The daemon's side of `program`: starts it, feeds it, and words its failures."""

import asyncio
import os
import re
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from sandboxd.backends.base import Site
from sandboxd.errors import HostError, HostOverloaded, SandboxdError, TemplateError
from sandboxd.host.launcher.client import Ending
from sandboxd.model.layout import BadImage
from sandboxd.model.units import format_size
from sandboxd.templates.blobs import Blob
from sandboxd.templates.layers import limits, program
from sandboxd.templates.layers.apply import fits
from sandboxd.templates.layers.form import INDEX, Form
from sandboxd.templates.layers.index import Index, Summary
from sandboxd.templates.layers.progress import Transfer

# The last of the ids from host.first_uid.
_USER = 65535


@dataclass(frozen=True)
class Job:
    """Fills the empty folder `into`. `what` names the layer in errors."""

    site: Site
    form: Form
    into: Path
    what: str

    async def convert(self, blob: Blob, most: int, transfer: Transfer) -> Summary:
        """`most` bounds the plain tar, and the files in it."""
        reading, writing = os.pipe()
        with open(reading, "rb", buffering=0), open(writing, "wb", buffering=0) as pipe:
            program.widen(writing)
            os.set_blocking(writing, False)
            # The launcher passes on no descriptors.
            running = asyncio.create_task(
                self._run("convert", f"/proc/{os.getpid()}/fd/{reading}", str(most))
            )
            try:
                await self._feed(blob.read(), writing, running, most, transfer)
                pipe.close()
                transfer.on_end()
                return self._outcome(await asyncio.shield(running), most)
            finally:
                running.cancel()
                await asyncio.gather(running, return_exceptions=True)

    async def derive(self, how: str, key: str, layers: Sequence[Path]) -> Summary:
        """`how` is "merge" or "resolve". The layers are given lowest first."""
        return self._outcome(await self._run(how, key, *map(str, layers)), limits.MOST_BYTES)

    async def _feed(
        self,
        chunks: AsyncIterator[bytes],
        pipe: int,
        running: asyncio.Task[Ending],
        most: int,
        transfer: Transfer,
    ) -> None:
        """Reads on after the converter has found damage, since the source can tell whose fault that is."""
        try:
            transfer.awaits_source = True
            async for chunk in chunks:
                transfer.awaits_source = False
                transfer.done += len(chunk)
                if transfer.done > most:
                    raise self._error(limits.TooLarge.status, "", most)
                await _write(pipe, chunk, running)
                if running.done() and _cause(running.result())[0] != limits.Damaged.status:
                    return
                transfer.awaits_source = True
        finally:
            transfer.awaits_source = False
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    async def _run(self, job: str, *arguments: str) -> Ending:
        path = [str(Path(__file__).parents[3]), *filter(os.path.isabs, sys.path)]
        code = f"import sys; sys.path += {path!r}; import {program.__name__} as p; p.main(*sys.argv[1:])"
        form = (self.form.kind, str(self.form.first_id or ""))
        user = str(self.site.config.host.first_uid + _USER)
        return await self.site.launcher.run(
            [sys.executable, "-I", "-S", "-c", code, job, str(self.into), *form, user, *arguments]
        )

    def _outcome(self, ending: Ending, most: int) -> Summary:
        if ending.code:
            raise self._error(*_cause(ending), most)
        with open(self.into / INDEX, "rb") as file:
            index = Index(file.fileno())
        return index.summary._replace(size=index.summary.size + index.size)

    def _error(self, status: int, text: str, most: int) -> SandboxdError:
        match status:
            case limits.Refused.status:
                return BadImage(f"{self.what} {text}", "build the image again")
            case limits.Damaged.status:
                return BadImage(f"{self.what} is damaged or cut short: {text}", "push or save it again")
            case limits.TooLarge.status:
                fix = "raise images.cache_size" if most < limits.MOST_BYTES else "split it"
                return TemplateError(f"{self.what} unpacks to over {format_size(most)}", fix)
            case limits.DiskFull.status:
                fix = "free some space, and try again"
                return HostOverloaded(f"cannot convert {self.what}: the store's disk is full", fix)
        return HostError(f"the converter of {self.what} failed: {text}")


def fits_over(layer: Path, below: Sequence[Path]) -> bool:
    """Whether a layer that depends on those below it (lowest first) is right over them as it is. Blocks."""
    with ExitStack() as stack:
        top, *others = (
            Index(stack.enter_context(open(path / INDEX, "rb")).fileno())
            for path in (layer, *reversed(below))
        )
        assumptions = top.assumptions()
        return assumptions is not None and fits(assumptions, [index.root for index in others])


def _cause(ending: Ending) -> tuple[int, str]:
    match = re.search(r"^(1\d) (.*)", ending.console, re.MULTILINE)
    return (int(match[1]), match[2]) if match else (limits.Failure.status, f"it {ending}")


async def _write(pipe: int, data: bytes, reader: asyncio.Task[Ending]) -> None:
    """Gives up once the reader has ended."""
    loop, rest = asyncio.get_running_loop(), memoryview(data)
    while rest and not reader.done():
        try:
            rest = rest[os.write(pipe, rest) :]
        except BlockingIOError:
            room = loop.create_future()
            loop.add_writer(pipe, room.cancel)  # unlike a result, that can be repeated
            try:
                await asyncio.wait([room, reader], return_when=asyncio.FIRST_COMPLETED)
            finally:
                loop.remove_writer(pipe)
