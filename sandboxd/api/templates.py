"""Routes for templates."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from aiohttp import web
from msgspec import Meta
from msgspec.structs import asdict

from sandboxd.api.routes import BYTES, route
from sandboxd.engine import Engine
from sandboxd.engine.catalog.template import Template
from sandboxd.model.reference import parse_reference
from sandboxd.model.template import (
    Imported,
    ImportRequest,
    PrefetchRequest,
    Recipe,
    RecipeRequest,
    RootUploaded,
    TemplateInfo,
    TemplateList,
    template_name,
)

Wait = Annotated[float, Meta(ge=0, le=3600)]


@route("GET", "/v1/templates")
async def list_templates(engine: Engine) -> TemplateList:
    """List the templates."""
    return await _describe_all(engine, await engine.catalog.listing())


@route("POST", "/v1/templates", "admin")
async def import_templates(engine: Engine, body: ImportRequest) -> Imported:
    """Register templates without building them. Those that are registered already are left as they are."""
    return await engine.catalog.register({name: Recipe(**asdict(it)) for name, it in body.templates.items()})


@route("POST", "/v1/prefetch")
async def prefetch(engine: Engine, body: PrefetchRequest) -> TemplateList:
    """Start building what is not in the cache, behind the builds that creates are waiting for."""
    names = [*map(template_name, body.templates), *(str(parse_reference(image)) for image in body.images)]
    return await _describe_all(engine, await engine.catalog.prefetch(list(dict.fromkeys(names))))


@route("GET", "/v1/templates/{name}")
async def get_template(engine: Engine, name: str, wait: Wait = 0) -> TemplateInfo:
    """Describe a template, after waiting up to `wait` seconds for its build to end."""
    return engine.describe(await engine.catalog.settled(template_name(name), wait))


@route("PUT", "/v1/templates/{name}", "admin")
async def build_template(engine: Engine, name: str, body: RecipeRequest) -> TemplateInfo:
    """Start building a template. An older one of that name serves until it is ready."""
    return engine.describe(engine.catalog.put(name, Recipe(**asdict(body))))


@route("DELETE", "/v1/templates/{name}", "admin")
async def remove_template(engine: Engine, name: str) -> None:
    """Remove a template. Its leased sandboxes run on."""
    await engine.catalog.remove(template_name(name))


@route("POST", "/v1/roots", "admin", takes=BYTES)
async def upload_root(engine: Engine, request: web.Request) -> RootUploaded:
    """Store a tar archive for a recipe's `rootfs`, `image` or `copy`. Unused, it is kept for an hour."""

    async def chunks() -> AsyncIterator[bytes]:
        async for chunk in request.content.iter_any():
            await engine.catalog.cache.keep_disk_free()
            yield chunk

    return RootUploaded(await engine.store.add_root(chunks()))


async def _describe_all(engine: Engine, templates: list[Template]) -> TemplateList:
    described = []
    for template in templates:
        described.append(engine.describe(template))
        await asyncio.sleep(0)  # there may be thousands, and commands are waiting
    return TemplateList(described)
