"""Routes for the daemon's state and settings."""

from aiohttp import web

from sandboxd.api.routes import route
from sandboxd.engine import Engine
from sandboxd.model.status import OverrideRequest, Status
from sandboxd.model.topology import Topology


@route("GET", "/healthz", "open", gives="text/plain")
async def health() -> web.Response:
    """Answer while the daemon serves. It is the one route that needs no token."""
    return web.Response(text="ok\n")


@route("GET", "/v1/status")
async def status(engine: Engine) -> Status:
    """Describe the daemon, its host, its templates and its load."""
    return engine.status()


@route("GET", "/v1/topology")
async def topology(engine: Engine) -> Topology:
    """Describe the host's NUMA nodes, cores and caches."""
    return engine.topology


@route("PUT", "/v1/admin/overrides", "admin")
async def override(engine: Engine, body: OverrideRequest) -> Status:
    """Override settings for a while."""
    engine.settings.override(body)
    return engine.status()


@route("DELETE", "/v1/admin/overrides", "admin")
async def clear_overrides(engine: Engine, owner: str) -> Status:
    """End the overrides, if they are `owner`'s."""
    engine.settings.clear(owner)
    return engine.status()


@route("POST", "/v1/admin/reload", "admin")
async def reload(engine: Engine) -> Status:
    """Read the config files again. A bad one changes nothing."""
    engine.reload()
    return engine.status()


@route("PUT", "/v1/admin/drain", "admin")
async def drain(engine: Engine) -> Status:
    """Refuse new sandboxes. The leased ones run on."""
    engine.drain(True)
    return engine.status()


@route("DELETE", "/v1/admin/drain", "admin")
async def undo_drain(engine: Engine) -> Status:
    """Admit sandboxes again."""
    engine.drain(False)
    return engine.status()
