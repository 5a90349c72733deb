"""Images and their names, kept as templates. So they outlast the daemon, and every host of a fleet has them.

docker.ID         an image. Its record's `names` say where to look for its tags, and may be out of date
docker.tag.HASH   one name, which is the only one in its record
"""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterable, Iterable, Sequence
from contextlib import suppress

from msgspec.structs import asdict, replace

from sandboxd.dockerfile.settings import changed
from sandboxd.engine.images.build import Build
from sandboxd.engine.images.drafts import Drafts, digest_of, record_of, silently, with_record
from sandboxd.engine.images.steps import keep_changes
from sandboxd.errors import Conflict, ImageNotFound, InvalidRequest, TemplateNotFound
from sandboxd.model.image import BuildRequest, ContainerImage, ImageConfig, ImageRecord
from sandboxd.model.reference import parse_reference
from sandboxd.model.template import Recipe, is_template_name
from sandboxd.service import Progress, Sandboxes

_PREFIX, _TAG_PREFIX = "docker.", "docker.tag."
_ID = re.compile("(?:sha256:)?([0-9a-f]{4,64})")


class ImageLibrary:
    def __init__(self, sandboxes: Sandboxes, drafts: Drafts) -> None:
        self._sandboxes, self._templates, self._drafts = sandboxes, sandboxes.templates, drafts

    async def find(self, name: str) -> ContainerImage:
        if recipe := await self._look_up(name):
            return _described(recipe, await self._still_its(recipe, record_of(recipe).names))
        template = await self._template_meant(name)
        if recipe := await self._plain_template(template):
            env = [f"{variable}={value}" for variable, value in recipe.env.items()]
            config = ImageConfig(env=env, user=recipe.user, working_dir=recipe.workdir)
            config = recipe.container.config if recipe.container else config
            return ContainerImage(id=digest_of(template), config=config, created=0, template=template)
        raise _missing(name)

    async def describe_all(self) -> list[ContainerImage]:
        images, names = [], dict[str, list[str]]()
        for template in sorted(await self._templates.names(_PREFIX)):
            if recipe := await self._read(template):
                if template.startswith(_TAG_PREFIX):
                    names.setdefault(record_of(recipe).id, []).extend(record_of(recipe).names)
                elif template == _template_of(record_of(recipe).id):
                    images.append(recipe)
            await asyncio.sleep(0)  # there may be thousands, and commands are waiting
        described = (_described(it, names.get(record_of(it).id, [])) for it in images)
        return sorted(described, key=lambda image: -image.created)

    async def pull(self, name: str, progress: Progress) -> ContainerImage:
        reference = parse_reference(name)
        recipe = self._sandboxes.host.config.images.recipe_for(reference)
        return await self.add(await self._drafts.examine(recipe, progress), [str(reference)])

    async def load(self, archive: AsyncIterable[bytes]) -> list[str]:
        loaded = []
        for it in await self._templates.load_images(archive):
            recipe = await self._drafts.examine(self._sandboxes.host.config.images.sized(it.image), silently)
            # An OCI layout's name is often a tag alone, which names no repository.
            image = await self.add(recipe, names := [name for name in it.names if ":" in name])
            loaded += names or [image.id]
        return loaded

    async def build(
        self,
        request: BuildRequest,
        context: AsyncIterable[bytes],
        log: Progress,
        *,
        any_registry: bool = False,
    ) -> Recipe:
        async def base_of(name: str) -> Recipe:
            if found := await self._base(name, unless_pulled=request.pull):
                return found
            images, reference = self._sandboxes.host.config.images, parse_reference(name)

            async def report(step: str) -> None:
                await log(f" ---> {step}\n")

            if any_registry and not reference.is_under(images.registries):
                return await self._drafts.examine(images.sized(str(reference)), report)
            return await self._stored((await self.pull(name, report)).id)

        return await Build(self._sandboxes.here, self._drafts, base_of, request, log).run(context)

    async def commit(self, sandbox_id: str, config: ImageConfig, changes: Sequence[str]) -> Recipe:
        box = self._sandboxes.sandbox(sandbox_id)
        if (base := await self._template_as_base(box.info.template)) is None:
            raise ImageNotFound("the container's image has been removed", "pull or build it again")
        config = changed(replace(config, shell=record_of(base).config.shell), changes)
        return self._drafts.derive(base, [await keep_changes(self._sandboxes, box)], config)

    async def add(self, recipe: Recipe, names: Sequence[str]) -> ContainerImage:
        # The stored template finds this build in the cache, so its first container needs no registry.
        async with self._drafts.template(recipe):
            return await self._store(recipe, names)

    async def _store(self, recipe: Recipe, names: Sequence[str]) -> ContainerImage:
        record, full = record_of(recipe), [str(parse_reference(name)) for name in names]
        async with self._drafts.lock(template := _template_of(record.id)):
            older = []
            if before := await self._read(template):
                older = await self._still_its(before, record_of(before).names)
                recipe = with_record(recipe, created=record_of(before).created)
            every = sorted({*older, *full})
            recipes = {_template_of_name(name): with_record(recipe, names=[name]) for name in full}
            await self._templates.register({template: with_record(recipe, names=every), **recipes})
        return _described(recipe, every)

    async def tag(self, name: str, new_name: str) -> None:
        if (recipe := await self._base(name)) is None:
            raise _missing(name)
        await self._store(recipe, [new_name])

    async def remove(self, name: str, *, force: bool = False) -> list[str]:
        image_id = record_of(await self._stored(name)).id
        async with self._drafts.lock(template := _template_of(image_id)):
            names = (await self.find(name)).names
            leaving = [it for it in names if it == _in_full(name)] or names
            if len({parse_reference(it).name for it in leaving}) > 1 and not force:
                raise Conflict(f"image {name} is in several repositories", "remove it by name, or with force")
            is_last = leaving == names
            leased = await self._sandboxes.describe_all({}) if is_last else []
            users = [it.id for it in leased if it.template == template]
            if users and not force:
                raise Conflict(f"sandbox {users[0]} is using image {name}", "remove its container, or force")
            removed = {_template_of_name(it): it for it in leaving}
            if is_last and not (users and _in_full(name) in names):
                removed[template] = image_id
            for gone in removed:
                with suppress(TemplateNotFound):
                    await self._templates.remove(gone)
        return list(removed.values())

    async def _base(self, name: str, *, unless_pulled: bool = False) -> Recipe | None:
        """What is here of that name, to put layers on."""
        if recipe := await self._look_up(name):
            return None if unless_pulled and _described(recipe, []).pulled_from else recipe
        return await self._template_as_base(await self._template_meant(name))

    async def _template_meant(self, name: str) -> str:
        """A plain template also goes by the id that `find` gives it."""
        if not (match := _ID.fullmatch(name)) or await self._plain_template(name):
            return name
        start, names = f"sha256:{match[1]}", await self._templates.names("")
        fitting = await asyncio.to_thread(lambda: [it for it in names if digest_of(it).startswith(start)])
        return fitting[0] if len(fitting) == 1 else name

    async def _template_as_base(self, name: str) -> Recipe | None:
        recipe = await self._plain_template(name)
        if recipe is None or (recipe.container and name.startswith(_PREFIX)):
            return recipe
        bare = replace(recipe, warmup=None, prefault=None, pool=0, reserve=0.0)
        return await self._drafts.examine(bare, silently)

    async def _stored(self, name: str) -> Recipe:
        if recipe := await self._look_up(name):
            return recipe
        if await self._plain_template(template := await self._template_meant(name)):
            raise Conflict(f"{template} is a template, not an image", "use `sandboxctl template rm`")
        raise _missing(name)

    async def _look_up(self, name: str) -> Recipe | None:
        """A name goes before the start of an id."""
        if (full := _in_full(name)) and (tagged := await self._read(_template_of_name(full))):
            recipe = await self._read(_template_of(record_of(tagged).id))
            return recipe and with_record(recipe, names=sorted({*record_of(recipe).names, full}))
        if not (match := _ID.fullmatch(name)):
            return None
        start = _PREFIX + match[1]
        templates = {start} if len(match[1]) == 64 else await self._templates.names(start)
        if len(templates) > 1:
            raise InvalidRequest(f"several images' ids begin with {name}", "give more of it")
        return await self._read(templates.pop()) if templates else None

    async def _still_its(self, recipe: Recipe, names: Iterable[str]) -> list[str]:
        tagged = {name: await self._read(_template_of_name(name)) for name in names}
        return [name for name, it in tagged.items() if it and record_of(it).id == record_of(recipe).id]

    async def _read(self, template: str) -> Recipe | None:
        recipe = await self._plain_template(template)
        return recipe if recipe and recipe.container else None

    async def _plain_template(self, name: str) -> Recipe | None:
        with suppress(TemplateNotFound):
            return (await self._templates.find(name)).recipe if is_template_name(name) else None
        return None


def _template_of(image_id: str) -> str:
    return _PREFIX + image_id.removeprefix("sha256:")


def _template_of_name(full_name: str) -> str:
    return _TAG_PREFIX + hashlib.sha256(full_name.encode()).hexdigest()[:32]


def _in_full(name: str) -> str | None:
    try:
        return str(parse_reference(name))
    except InvalidRequest:
        return None


def _described(recipe: Recipe, names: list[str]) -> ContainerImage:
    record: ImageRecord = replace(record_of(recipe), names=names)
    is_pulled = recipe.digest and not (recipe.setup or recipe.user)  # one made from another has either
    pulled_from = parse_reference(recipe.image).at(recipe.digest) if is_pulled else None
    return ContainerImage(**asdict(record), template=_template_of(record.id), pulled_from=pulled_from)


def _missing(name: str) -> ImageNotFound:
    return ImageNotFound(f"No such image: {name}")
