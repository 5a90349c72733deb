"""Routes for the daemon's state and settings."""

from aiohttp import web

from sandboxd.api.v1.routes import Routes
from sandboxd.model.fleet import FleetStatus
from sandboxd.model.recording import Recorded, RecordRequest
from sandboxd.model.status import OverrideRequest, Status
from sandboxd.model.topology import Topology
from sandboxd.service import Host, Sandboxes

routes = Routes()


async def _status(host: Host) -> Status:
    await host.catch_up()
    return host.status()


@routes.add("GET", "/healthz", "open", gives="text/plain", in_any_worker=True)
async def health() -> web.Response:
    """Answer while the daemon serves. It needs no token."""
    return web.Response(text="ok\n")


@routes.add("GET", "/readyz", "open", gives="text/plain")
async def ready(host: Host) -> web.Response:
    """Answer 503 while the host drains. It needs no token."""
    return web.Response(status=503, text="draining\n") if host.draining else web.Response(text="ok\n")


@routes.add("GET", "/v1/status")
async def status(host: Host) -> Status:
    """Describe the daemon, its host, its templates and its load."""
    return await _status(host)


@routes.add("GET", "/v1/fleet/status")
async def fleet_status(sandboxes: Sandboxes) -> FleetStatus:
    """Describe each host of the fleet."""
    return await sandboxes.fleet_status()


@routes.add("GET", "/metrics", gives="text/plain")
async def metrics(sandboxes: Sandboxes) -> web.Response:
    """Give figures in Prometheus's text format."""
    await sandboxes.host.catch_up()
    return web.Response(
        body=sandboxes.metrics(), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    )


@routes.add("GET", "/v1/topology")
async def topology(host: Host) -> Topology:
    """Describe the host's NUMA nodes, cores and caches."""
    return host.topology


@routes.add("PUT", "/v1/admin/overrides", "admin")
async def override(host: Host, body: OverrideRequest) -> Status:
    """Override settings for a while."""
    await host.catch_up()
    host.override(body)
    return await _status(host)


@routes.add("DELETE", "/v1/admin/overrides", "admin")
async def clear_overrides(host: Host, owner: str) -> Status:
    """End the overrides, if they are `owner`'s."""
    host.clear_overrides(owner)
    return await _status(host)


@routes.add("POST", "/v1/admin/reload", "admin")
async def reload(host: Host) -> Status:
    """Read the config files again. A bad one changes nothing."""
    host.reload()
    return await _status(host)


@routes.add("PUT", "/v1/admin/drain", "admin")
async def drain(host: Host) -> Status:
    """Refuse new sandboxes. The leased ones run on."""
    host.drain(True)
    return await _status(host)


@routes.add("DELETE", "/v1/admin/drain", "admin")
async def undo_drain(host: Host) -> Status:
    """Admit sandboxes again."""
    host.drain(False)
    return await _status(host)


@routes.add("PUT", "/v1/admin/recordings/{id}", "admin")
async def record(host: Host, id: str, body: RecordRequest) -> Recorded:
    """Start or go on recording commands and written files, and collect the finished episodes."""
    host.record(id, body)
    await host.catch_up()  # so that the workers record from here on, and hand in what they have
    return host.record(id, body)


@routes.add("DELETE", "/v1/admin/recordings/{id}", "admin")
async def stop_recording(host: Host, id: str) -> None:
    """Stop recording, and drop what was not collected."""
    host.stop_recording(id)
