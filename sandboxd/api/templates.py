"""Routes for templates."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta
from msgspec.structs import asdict

from sandboxd.api.routes import BYTES, route
from sandboxd.engine import Engine
from sandboxd.model.template import Recipe, RecipeRequest, RootUploaded, TemplateInfo, TemplateList


@route("GET", "/v1/templates")
async def list_templates(engine: Engine) -> TemplateList:
    """List the templates."""
    return TemplateList([engine.describe(template) for template in engine.catalog.templates.values()])


@route("GET", "/v1/templates/{name}")
async def get_template(
    engine: Engine, name: str, wait: Annotated[float, Meta(ge=0, le=3600)] = 0
) -> TemplateInfo:
    """Describe a template, after waiting up to `wait` seconds for its build to end."""
    return engine.describe(await engine.catalog.settled(name, wait))


@route("PUT", "/v1/templates/{name}", "admin")
async def build_template(engine: Engine, name: str, body: RecipeRequest) -> TemplateInfo:
    """Start building a template. An older one of that name serves until it is ready."""
    return engine.describe(engine.catalog.put(name, Recipe(**asdict(body))))


@route("DELETE", "/v1/templates/{name}", "admin")
async def remove_template(engine: Engine, name: str) -> None:
    """Remove a template. Its leased sandboxes run on."""
    await engine.catalog.remove(name)


@route("POST", "/v1/roots", "admin", takes=BYTES)
async def upload_root(engine: Engine, request: web.Request) -> RootUploaded:
    """Store a tar archive of root files, for a recipe's `rootfs`. Unused, it is deleted after an hour."""
    return RootUploaded(await engine.store.add_root(request.content.iter_any()))
