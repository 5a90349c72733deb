"""The daemon's side of `program`: feeds it, and words its failures."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from sandboxd.backends.base import Site
from sandboxd.errors import HostError, HostOverloaded, SandboxdError, TemplateError
from sandboxd.model.layout import BadImage
from sandboxd.model.units import format_size
from sandboxd.templates.blobs import Blob
from sandboxd.templates.layers import limits, program
from sandboxd.templates.layers.assumptions import Remedy, remedy
from sandboxd.templates.layers.form import INDEX, Form
from sandboxd.templates.layers.index import Index, Summary
from sandboxd.templates.layers.progress import Transfer
from sandboxd.templates.layers.workers import Pipe, Workers

# The last of the ids from host.first_uid.
_USER = 65535
_Ending = tuple[int, str]


@dataclass(frozen=True)
class Job:
    """Fills the empty folder `into`. `what` names the layer in errors."""

    site: Site
    workers: Workers
    form: Form
    into: Path
    what: str

    async def convert(self, blob: Blob, most: int, transfer: Transfer) -> Summary:
        """`most` bounds the plain tar, and the files in it."""
        with ExitStack() as closing:
            pipe = Pipe(closing)
            program.widen(pipe.writing.fileno())
            running = asyncio.create_task(self._run("convert", pipe.path, str(most)))
            try:
                await self._feed(blob.read(), pipe, running, most, transfer)
                pipe.writing.close()
                transfer.end()
                return self._outcome(await asyncio.shield(running), most)
            finally:
                running.cancel()
                await asyncio.gather(running, return_exceptions=True)

    async def derive(self, how: str, key: str, layers: Sequence[Path]) -> Summary:
        """`how` is "merge", or a `Remedy` for the last layer. The layers are given lowest first."""
        return self._outcome(await self._run(how, key, *map(str, layers)), limits.MOST_BYTES)

    async def _feed(
        self,
        chunks: AsyncIterator[bytes],
        pipe: Pipe,
        running: asyncio.Task[_Ending],
        most: int,
        transfer: Transfer,
    ) -> None:
        """Reads on after the converter has found damage, since the source can tell whose fault that is."""
        try:
            async for chunk in chunks:
                transfer.waits(for_source=False)
                transfer.done += len(chunk)
                if transfer.done > most:
                    raise self._error(limits.TooLarge.status, "", most)
                await pipe.write(chunk, running)
                if running.done() and running.result()[0] != limits.Damaged.status:
                    return
                transfer.waits(for_source=True)
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()

    async def _run(self, job: str, *arguments: str) -> _Ending:
        form = (self.form.kind, str(self.form.first_id or ""))
        user = str(self.site.config.host.first_uid + _USER)
        return await self.workers.run([job, str(self.into), *form, user, *arguments])

    def _outcome(self, ending: _Ending, most: int) -> Summary:
        if ending[0]:
            raise self._error(*ending, most)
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


def remedy_for(layer: Path, below: Sequence[Path]) -> Remedy:
    """What it takes to make a layer right over those below it (lowest first). Blocks."""
    with ExitStack() as stack:
        top, *others = (
            Index(stack.enter_context(open(path / INDEX, "rb")).fileno())
            for path in (layer, *reversed(below))
        )
        return remedy(top.assumptions(), [index.root for index in others])
