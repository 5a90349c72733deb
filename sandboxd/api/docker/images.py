"""Images: pull, load, list, inspect, tag and remove."""

import fnmatch
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from msgspec.structs import fields

from sandboxd.api.bodies import json_response
from sandboxd.api.docker.calls import Routes, filters, flag, timestamp, unsupported
from sandboxd.api.docker.messages import Messages
from sandboxd.errors import Conflict, ImageNotFound, InvalidRequest, TemplateError
from sandboxd.model.image import ContainerImage, check_platform
from sandboxd.model.layout import PLATFORM
from sandboxd.model.reference import parse_reference
from sandboxd.service import Sandboxes

routes = Routes()
# Until the registry has answered, a failure can still be the reply's status.
_BEFORE_ANSWER = "looking up"
# What `docker buildx` fetches, to run a builder of its own, when it finds none in the daemon.
_BUILDKIT = "moby/buildkit"
NO_BUILDKIT = "BuildKit", "set DOCKER_BUILDKIT=0 and use `docker build`, where heredocs and --chmod work too"


async def find_image(sandboxes: Sandboxes, name: str) -> ContainerImage:
    return await sandboxes.images.find(name)


def new_name(repository: str, tag: str = "") -> str:
    """A name that a client may give an image."""
    reference = parse_reference(f"{repository}:{tag}" if tag else repository)
    if reference.digest:
        raise InvalidRequest(f"{repository} has a digest, and only a registry gives those", "give NAME:TAG")
    return str(reference)


@routes.add("POST", "/images/create")
async def pull(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    name, tag = request.query.get("fromImage", ""), request.query.get("tag", "")
    if not name:
        raise unsupported("`docker import`", "use `sandboxctl template build --rootfs`, or `docker load`")
    check_platform(request.query.get("platform", ""))
    if tag:
        name = parse_reference(name).name + ("@" if ":" in tag else ":") + tag
    elif ":" not in name.rpartition("/")[2]:
        raise unsupported("pulling all tags", "name one")
    reference, messages, before = parse_reference(name), Messages(request), None
    if reference.repository == _BUILDKIT:
        raise unsupported(*NO_BUILDKIT)
    with suppress(ImageNotFound):
        before = await sandboxes.images.find(str(reference))

    async def report(step: str) -> None:
        if not (messages.begun or step.startswith(_BEFORE_ANSWER)):
            await messages.send(status=f"Pulling from {reference.repository}", id=reference.tag or tag)
        if messages.begun:  # on a terminal, each step takes the place of the last
            await messages.send(status=step, id=reference.repository, progressDetail={})

    async with messages:
        try:
            image = await sandboxes.images.pull(str(reference), report)
        except TemplateError as error:
            raise error if messages.begun or error.retryable else ImageNotFound(str(error)) from None
        news = "Image is up to date" if before and before.id == image.id else "Downloaded newer image"
        await messages.send(status=f"Digest: {(image.pulled_from or '').partition('@')[2]}")
        await messages.send(status=f"Status: {news} for {reference.short}")
    return messages.response


@routes.add("POST", "/images/load")
async def load(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    async with Messages(request) as messages:
        for name in await sandboxes.images.load(request.content.iter_any()):
            said = f" ID: {name}" if name.startswith("sha256:") else f": {parse_reference(name).short}"
            await messages.send(stream=f"Loaded image{said}\n")
    return messages.response


@routes.add("GET", "/images/json")
async def list_images(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    wanted = filters(request, ("reference", "label", "dangling", "before", "since"))
    if pattern := request.query.get("filter"):
        wanted["reference"] = [pattern]
    rows = []
    for image in filter(await _test(sandboxes, wanted), await sandboxes.images.describe_all()):
        row = _summary(image) | {"Created": int(image.created), "Labels": image.config.labels}
        if patterns := wanted.get("reference"):
            for key, names in (("RepoTags", _tags(image)), ("RepoDigests", _digests(image))):
                row[key] = [it for it in names if any(_is_named(it, pattern) for pattern in patterns)]
        if row["RepoTags"] or row["RepoDigests"] or not patterns:
            rows.append(row | {"ParentId": "", "SharedSize": -1, "Containers": -1})
    return json_response(rows)


@routes.add("GET", "/images/{name:.+}/json")
async def inspect(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    image = await find_image(sandboxes, request.match_info["name"])
    return json_response(
        {
            **_summary(image),
            "Parent": "",
            "Comment": image.comment,
            "Author": image.author,
            "Created": timestamp(image.created),
            "Config": {it.encode_name: getattr(image.config, it.name) for it in fields(image.config)},
            "Architecture": PLATFORM.architecture,
            "Os": PLATFORM.os,
            "RootFS": {"Type": "layers", "Layers": image.layers},
        }
    )


@routes.add("POST", "/images/{name:.+}/tag")
async def tag(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    name = new_name(request.query.get("repo", ""), request.query.get("tag", ""))
    await sandboxes.images.tag(request.match_info["name"], name)
    return web.Response(status=201)


@routes.add("DELETE", "/images/{name:.+}")
async def remove(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    gone = await sandboxes.images.remove(request.match_info["name"], force=flag(request, "force"))
    return json_response(_removals(gone))


@routes.add("POST", "/images/prune")
async def prune(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    wanted = filters(request, ("dangling", "label"))
    wanted["dangling"] = [it for it in wanted.get("dangling", ["true"]) if _is_true(it)]
    gone, in_use = [], {info.template for info in await sandboxes.describe_all({})}
    for image in filter(await _test(sandboxes, wanted), await sandboxes.images.describe_all()):
        with suppress(Conflict, ImageNotFound):  # somebody was quicker
            for name in () if image.template in in_use else image.names or [image.id]:
                gone += await sandboxes.images.remove(name)
    # Layers are shared, and the cache lets go of them in its own time.
    return json_response({"ImagesDeleted": _removals(gone), "SpaceReclaimed": 0})


async def _test(sandboxes: Sandboxes, wanted: dict[str, list[str]]) -> Callable[[ContainerImage], bool]:
    before = [await find_image(sandboxes, name) for name in wanted.get("before", ())]
    since = [await find_image(sandboxes, name) for name in wanted.get("since", ())]
    labels = [pair.partition("=") for pair in wanted.get("label", ())]

    def passes(image: ContainerImage) -> bool:
        its = image.config.labels or {}
        return (
            all(key in its and (not equals or its[key] == value) for key, equals, value in labels)
            and all(_is_true(it) != bool(image.names) for it in wanted.get("dangling", ()))
            and all(image.created < it.created for it in before)
            and all(image.created > it.created for it in since)
        )

    return passes


def _is_true(text: str) -> bool:
    if text.lower() not in ("true", "1", "false", "0"):
        raise InvalidRequest(f"invalid filter 'dangling={text}'", "give true or false")
    return text.lower() in ("true", "1")


def _is_named(name: str, pattern: str) -> bool:
    """With the tag or digest, or without. A wildcard stands for no slash."""
    forms = (name, name.partition("@")[0] if "@" in name else name.rpartition(":")[0])
    return name.count("/") == pattern.count("/") and any(fnmatch.fnmatchcase(it, pattern) for it in forms)


def _tags(image: ContainerImage) -> list[str]:
    return [parse_reference(name).short for name in image.names if "@" not in name]


def _digests(image: ContainerImage) -> list[str]:
    """As under Docker, the registry's digest goes when other names are all that is left."""
    references = [parse_reference(name) for name in image.names]
    if image.pulled_from:
        source = parse_reference(image.pulled_from)
        references += [source] if not references or any(it.name == source.name for it in references) else []
    return sorted({it.short for it in references if it.digest})


def _summary(image: ContainerImage) -> dict[str, object]:
    return {"Id": image.id, "RepoTags": _tags(image), "RepoDigests": _digests(image), "Size": image.size}


def _removals(gone: list[str]) -> list[dict[str, str]]:
    return [
        {"Deleted": it} if it.startswith("sha256:") else {"Untagged": parse_reference(it).short}
        for it in gone
    ]
