"""One build of a Dockerfile: the stages that its target needs, step by step."""

import asyncio
import tarfile
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from sandboxd.dockerfile.lines import Instruction, at_line
from sandboxd.dockerfile.settings import PLATFORM_ARGUMENTS, Copy, MakeFolders, Run, Settings
from sandboxd.dockerfile.stages import Dockerfile, read_dockerfile
from sandboxd.engine.images.archive import Archive
from sandboxd.engine.images.copies import (
    copy_in,
    fingerprint,
    make_folders,
    select_in_context,
    select_in_sandbox,
)
from sandboxd.engine.images.drafts import Drafts, digest_of, record_of, with_record
from sandboxd.engine.images.steps import Steps
from sandboxd.errors import InvalidRequest
from sandboxd.model.image import BuildRequest, ImageConfig, ImageRecord, check_platform
from sandboxd.model.template import Recipe
from sandboxd.model.text import shortened
from sandboxd.service import Progress, Sandboxes
from sandboxd.templates.images import DEFAULT_PATH
from sandboxd.templates.sources.uploads import making_room

# As under Docker, every RUN gets these arguments, and no step's key has them.
_PROXIES = {f"{kind}_proxy" for kind in ("http", "https", "ftp", "no", "all")}


@dataclass
class _Stage:
    base: Recipe
    layers: list[str]
    settings: Settings

    @property
    def files(self) -> str:
        """Equal for equal files."""
        return digest_of(record_of(self.base).id, self.layers)


class Build:
    def __init__(
        self,
        sandboxes: Sandboxes,
        drafts: Drafts,
        base_of: Callable[[str], Awaitable[Recipe]],
        request: BuildRequest,
        log: Progress,
    ) -> None:
        """`base_of` gives the image that a FROM names."""
        self._sandboxes, self._drafts, self._base_of = sandboxes, drafts, base_of
        self._request, self._log = request, log
        self._steps = Steps(sandboxes, drafts, request, log)
        self._outer = Settings(given=request.arguments, arguments=dict(PLATFORM_ARGUMENTS))
        self._built: dict[int | str, _Stage] = {}

    async def run(self, context: AsyncIterable[bytes]) -> Recipe:
        async with self._steps.holding(), AsyncExitStack() as stack:
            archive = await self._receive(stack, context)
            text = await asyncio.to_thread(archive.take_dockerfile, self._request.dockerfile)
            dockerfile = await asyncio.to_thread(read_dockerfile, text)
            target = dockerfile.target(self._request.target)
            for instruction in dockerfile.arguments:
                with at_line(instruction.line):
                    await asyncio.to_thread(self._outer.apply, instruction)
            stages = ((number, dockerfile.stages[number]) for number in self._needed(dockerfile, target))
            todo = [(number, it) for number, stage in stages for it in (stage.start, *stage.body)]
            for count, (number, instruction) in enumerate(todo, 1):
                await self._log(f"Step {count}/{len(todo)} : {instruction}\n")
                with at_line(instruction.line):
                    await self._follow(instruction, dockerfile, number, archive)
            return self._finished(self._built[target])

    def _needed(self, dockerfile: Dockerfile, target: int) -> list[int]:
        """A stage uses only earlier ones. One that names another by a variable may need any of them."""
        needed = {target}
        for number in range(target, -1, -1):
            stage = dockerfile.stages[number]
            if number in needed:
                with at_line(stage.start.line):
                    names = [self._from(stage.start), *(it.flags.get("from", "") for it in stage.body)]
                for name in names:
                    if "$" in name:
                        needed.update(range(number))
                    elif (used := _stage_before(dockerfile, number, name.strip("\"'"))) is not None:
                        needed.add(used)
        return sorted(needed)

    def _from(self, start: Instruction) -> str:
        name, platform = self._outer.expand(start, [start.words[0], start.flags.get("platform", "")])
        check_platform(platform)
        if not name:
            raise InvalidRequest(f"{shortened(start.words[0], 200)} is empty", "give it with --build-arg")
        return name

    async def _follow(
        self, instruction: Instruction, file: Dockerfile, number: int, context: Archive
    ) -> None:
        if instruction.keyword == "FROM":
            self._built[number] = self._continuing(await self._stage(file, number, self._from(instruction)))
            return
        stage, steps = self._built[number], self._steps
        image = self._image(stage)  # from before a WORKDIR, whose folder a sandbox would make by itself
        match action := await asyncio.to_thread(stage.settings.apply, instruction):
            case Run():
                proxies = {k: v for k, v in self._request.arguments.items() if k.lower() in _PROXIES}
                source, make = "", partial(steps.changes, image, partial(steps.run, action, proxies))
            case MakeFolders():
                source, make = "", partial(steps.changes, image, partial(make_folders, action))
            case Copy(origin=""):
                selections = await asyncio.to_thread(select_in_context, context, action)
                source = await asyncio.to_thread(fingerprint, selections)
                make = partial(steps.changes, image, partial(copy_in, action, selections))
            case Copy():
                if (named := file.number_of(action.origin)) is not None and named >= number:
                    raise InvalidRequest(f"the stage {action.origin!r} does not come before this one")
                origin = await self._stage(file, number, action.origin)
                source, make = origin.files, partial(self._copy_between, action, origin, image)
            case _:
                return
        stage.layers.append(await steps.layer(digest_of(stage.files, action, source), make))

    async def _copy_between(self, copy: Copy, origin: _Stage, image: Recipe) -> str:
        async with AsyncExitStack() as stack:
            async with self._steps.sandbox(self._image(origin)) as box:
                selections = await select_in_sandbox(box, copy, partial(self._receive, stack))
            return await self._steps.changes(image, partial(copy_in, copy, selections))

    async def _receive(self, stack: AsyncExitStack, pieces: AsyncIterable[bytes]) -> Archive:
        path = await stack.enter_async_context(self._drafts.store.work.workspace()) / "archive"
        with path.open("wb") as file:
            async for piece in making_room(pieces, self._drafts.keep_disk_free):
                await asyncio.to_thread(file.write, piece)
        return stack.enter_context(await asyncio.to_thread(Archive, path))

    async def _stage(self, dockerfile: Dockerfile, number: int, name: str) -> _Stage:
        """An earlier stage, or an image as one."""
        if (earlier := _stage_before(dockerfile, number, name)) is not None:
            return self._built[earlier]
        if name not in self._built:
            base = await (self._scratch() if name == "scratch" else self._base_of(name))
            self._steps.hold(self._drafts.store.uploads_of(base))
            self._built[name] = _Stage(base, [], Settings(record_of(base).config))
        return self._built[name]

    def _continuing(self, stage: _Stage) -> _Stage:
        config, inherited = stage.settings.config, dict(stage.settings.arguments)
        if config.on_build:
            raise InvalidRequest("the image has ONBUILD steps, which are not supported", "start from another")
        if "PATH" not in config.variables:
            config = replace(config, env=[f"PATH={DEFAULT_PATH}", *(config.env or ())])
        settings = Settings(config, self._request.arguments, self._outer.arguments, inherited)
        return _Stage(stage.base, list(stage.layers), settings)

    async def _scratch(self) -> Recipe:
        async def least() -> AsyncIterable[bytes]:
            yield _one_folder("dev")

        upload = await self._sandboxes.templates.upload(least())
        record = ImageRecord(id=upload, config=ImageConfig(), created=0)
        return replace(self._sandboxes.host.config.images.sized(""), rootfs=upload, container=record)

    def _image(self, stage: _Stage) -> Recipe:
        """For a step's sandbox. The step brings its own variables and user."""
        folder = ImageConfig(working_dir=stage.settings.config.working_dir)
        return self._drafts.derive(stage.base, stage.layers, folder)

    def _finished(self, stage: _Stage) -> Recipe:
        config = stage.settings.config
        if self._request.labels:
            config = replace(config, labels=(config.labels or {}) | self._request.labels)
        recipe = self._drafts.derive(stage.base, stage.layers, config)
        others = {layer for it in self._built.values() for layer in it.layers} - set(stage.layers)
        return with_record(recipe, author=stage.settings.author, stage_layers=sorted(others))


def _stage_before(dockerfile: Dockerfile, number: int, name: str) -> int | None:
    found = int(name) if name.isascii() and name.isdigit() and len(name) < 5 else dockerfile.number_of(name)
    return found if found is not None and found < number else None


def _one_folder(name: str) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode = tarfile.DIRTYPE, 0o755
    return entry.tobuf() + bytes(2 * tarfile.BLOCKSIZE)
