"""A build's steps. Each runs in a sandbox of its own, whose changes become a layer that later builds find.

store/dockerfile-steps/KEY is a link to that layer's upload. It leads nowhere once the upload has been swept.
"""

import asyncio
import codecs
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

from sandboxd.dockerfile.settings import Run
from sandboxd.engine.images.drafts import Drafts
from sandboxd.errors import LimitExceeded, SandboxdError, TemplateError
from sandboxd.host.files import own_folder
from sandboxd.model.command import ExecResult, StartRequest
from sandboxd.model.image import BuildRequest
from sandboxd.model.sandbox import CreateRequest
from sandboxd.model.template import Recipe
from sandboxd.model.text import shortened
from sandboxd.model.units import format_duration, format_size
from sandboxd.service import Progress, Sandbox, Sandboxes

# Short, so that the sandbox of a build that a restart has cut soon goes.
_TTL = 60.0
# Not on the root disk, so in no layer.
_SCRIPT = "/dev/shm/.heredoc"


async def keep_changes(sandboxes: Sandboxes, box: Sandbox) -> str:
    """As an upload. The guest chooses how much it sends, and how slowly."""
    most, patience = 2 * box.recipe.disk, sandboxes.host.config.timeouts.setup

    async def bounded(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        size = 0
        async for piece in pieces:
            if (size := size + len(piece)) > most:
                raise LimitExceeded(
                    f"the changed files come to over {format_size(most)}", "raise images.disk"
                )
            yield piece

    try:
        async with asyncio.timeout(patience), aclosing(box.changes()) as changes:
            return await sandboxes.templates.upload(bounded(changes))
    except TimeoutError:
        took = format_duration(patience)
        raise TemplateError(f"reading the changed files took over {took}", "raise timeouts.setup") from None


class Steps:
    def __init__(self, sandboxes: Sandboxes, drafts: Drafts, request: BuildRequest, log: Progress) -> None:
        self._sandboxes, self._drafts, self._request, self._log = sandboxes, drafts, request, log
        self._links = own_folder(drafts.store.path / "dockerfile-steps")
        self._held: set[str] = set()
        self._box: Sandbox | None = None

    def hold(self, uploads: Iterable[str]) -> None:
        self._held.update(uploads)

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        """Until the block ends, no step's lease runs out, and no layer is swept."""
        renewing = asyncio.create_task(self._renew())
        try:
            yield
        finally:
            renewing.cancel()
        await asyncio.to_thread(_drop_broken, self._links)

    async def layer(self, key: str, make: Callable[[], Awaitable[str]]) -> str:
        """The upload that this step gave before, or gives now. Builds that share a step take turns."""
        link, store = self._links / key.removeprefix("sha256:"), self._drafts.store
        async with self._drafts.lock(key):
            upload = f"sha256:{link.readlink().stem}" if link.is_symlink() else None
            if upload and not self._request.no_cache and store.claim_root(upload):
                await self._log(" ---> Using cache\n")
            else:
                upload = await make()
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(store.root(upload), own_folder(self._links)))
        self._held.add(upload)
        return upload

    async def changes(self, image: Recipe, work: Callable[[Sandbox], Awaitable[None]]) -> str:
        async with self.sandbox(image) as box:
            await work(box)
            return await keep_changes(self._sandboxes, box)

    @asynccontextmanager
    async def sandbox(self, image: Recipe) -> AsyncIterator[Sandbox]:
        """One at a time: builds that each waited for a second could fill the host and never end."""
        it = self._request
        async with self._drafts.template(image) as template:
            request = CreateRequest(
                template=template.name, ttl=_TTL, vcpus=it.vcpus, memory=it.memory, disk=it.disk
            )
            (info,) = await self._sandboxes.create(request, 1)
            self._box = self._sandboxes.sandbox(info.id)
            try:
                yield self._box
            finally:
                self._box = None
                with suppress(SandboxdError):
                    await self._sandboxes.destroy(info.id)

    async def run(self, step: Run, more_env: Mapping[str, str], box: Sandbox) -> None:
        async def script() -> AsyncIterator[bytes]:
            yield step.script.encode()

        if self._request.network != "none" and not step.offline:
            await box.set_network(self._request.network)
        if step.script:
            await box.write_file(_SCRIPT, script(), 0o755)
        request = StartRequest(
            command=[_SCRIPT] if step.script else step.argv,
            env={**more_env, **step.env},
            cwd=step.workdir,
            user=step.user or "root",
            timeout=self._sandboxes.host.config.timeouts.setup,
            lossless=True,
        )
        result = await self._show_output(box, await box.start(request))
        if not result.ok:
            raise _failure(step, result)
        await box.signal_all(signal.SIGKILL)  # what it left running could be writing still

    async def _show_output(self, box: Sandbox, command_id: str) -> ExecResult:
        offsets = 0, 0
        decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in offsets]
        while True:
            piece = await box.output(command_id, *offsets)
            offsets = piece.stdout_offset, piece.stderr_offset
            for decoder, data in zip(decoders, (piece.stdout, piece.stderr), strict=True):
                if text := decoder.decode(data, final=piece.result is not None):
                    await self._log(text)
            if piece.result:
                return piece.result

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_TTL / 4)
            for upload in self._held:
                self._drafts.store.claim_root(upload)
            if self._box:
                with suppress(SandboxdError):
                    self._box.renew(None)


def _failure(step: Run, result: ExecResult) -> TemplateError:
    how, fix = f"returned a non-zero code: {result.exit_code}", None
    if result.oom_killed:
        how, fix = "ran out of memory", "give the build more with --memory"
    elif result.timed_out:
        how, fix = "took too long", "raise timeouts.setup"
    elif result.crashed:
        how = "brought its sandbox down"
    return TemplateError(f"The command '{shortened(' '.join(step.argv), 1000)}' {how}", fix)


def _drop_broken(links: Path) -> None:
    for link in own_folder(links).iterdir():
        if not link.exists():
            link.unlink(missing_ok=True)
