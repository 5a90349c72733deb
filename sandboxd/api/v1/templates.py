"""Routes for templates."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta
from msgspec.structs import asdict

from sandboxd.api.bodies import BYTES
from sandboxd.api.v1.routes import Routes
from sandboxd.model.reference import parse_reference
from sandboxd.model.template import (
    Imported,
    ImportRequest,
    MissingRoots,
    PrefetchRequest,
    Recipe,
    RecipeRequest,
    RootsQuery,
    RootUploaded,
    TemplateInfo,
    TemplateList,
    template_name,
)
from sandboxd.service import OtherHost, Sandboxes, Templates

routes = Routes()
Wait = Annotated[float, Meta(ge=0, le=3600)]


async def _at_builder(sandboxes: Sandboxes, request: web.Request) -> OtherHost | None:
    return await sandboxes.templates.builder(template_name(request.match_info["name"]))


@routes.add("GET", "/v1/templates")
async def list_templates(templates: Templates) -> TemplateList:
    """List the templates."""
    return TemplateList(await templates.describe_all())


@routes.add("POST", "/v1/templates", "admin")
async def import_templates(templates: Templates, body: ImportRequest) -> Imported:
    """Register templates without building them. Those that are registered already are left as they are."""
    return await templates.register({name: Recipe(**asdict(it)) for name, it in body.templates.items()})


@routes.add("POST", "/v1/prefetch")
async def prefetch(templates: Templates, body: PrefetchRequest) -> TemplateList:
    """Start building what is not in the cache, behind the builds that creates are waiting for."""
    names = [*map(template_name, body.templates), *(str(parse_reference(image)) for image in body.images)]
    return TemplateList(await templates.prefetch(list(dict.fromkeys(names))))


@routes.add("GET", "/v1/templates/{name}", at=_at_builder)
async def get_template(templates: Templates, name: str, wait: Wait = 0) -> TemplateInfo:
    """Describe a template, after waiting up to `wait` seconds for its build to end."""
    return await templates.describe(template_name(name), wait)


@routes.add("PUT", "/v1/templates/{name}", "admin", at=_at_builder)
async def build_template(templates: Templates, name: str, body: RecipeRequest) -> TemplateInfo:
    """Start building a template. An older one of that name serves until it is ready."""
    return await templates.build(name, Recipe(**asdict(body)))


@routes.add("DELETE", "/v1/templates/{name}", "admin")
async def remove_template(templates: Templates, name: str) -> None:
    """Remove a template. Its leased sandboxes run on."""
    await templates.remove(template_name(name))


@routes.add("POST", "/v1/roots", "admin", takes=BYTES)
async def upload_root(templates: Templates, request: web.Request) -> RootUploaded:
    """Store a recipe's `rootfs`, `image` or `copy`, or an image's blob. Unused, it is kept for an hour."""
    return RootUploaded(await templates.upload(request.content.iter_any()))


@routes.add("POST", "/v1/roots/missing", "admin")
async def missing_roots(templates: Templates, body: RootsQuery) -> MissingRoots:
    """Which of these blobs have yet to be uploaded. The others are kept for another hour at least."""
    return MissingRoots(await templates.missing_uploads(body.digests))
