"""The calls that start, stop and remove a container, and wait for it."""

import asyncio
import signal
from contextlib import suppress

import msgspec
from aiohttp import web

from sandboxd.api.docker.calls import Routes, flag, integer, unsupported
from sandboxd.api.docker.container import Container
from sandboxd.api.docker.execs import terminal_size
from sandboxd.api.docker.options import signal_number
from sandboxd.api.docker.table import at_container, container_of
from sandboxd.errors import Conflict, InvalidRequest, SandboxdError
from sandboxd.model.text import sendable
from sandboxd.service import Sandboxes

routes = Routes()
_STOP_SECONDS = 10
# Some versions of the CLI end as soon as they have the exit code, with output still on its way.
_LAST_OUTPUT_SECONDS = 10.0


@routes.add("POST", "/containers/{container}/start", at=at_container)
async def start(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    if request.query.get("checkpoint"):
        raise unsupported("Docker's checkpoints", "use `docker commit`, or sandboxd's own checkpoints")
    return web.Response(status=204 if await container_of(request).start() else 304)


@routes.add("POST", "/containers/{container}/stop", at=at_container)
async def stop(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container = container_of(request)
    how = _how_to_stop(container, request)
    if not container.running:
        return web.Response(status=304)
    await container.stop(*how)
    return web.Response(status=204)


@routes.add("POST", "/containers/{container}/restart", at=at_container)
async def restart(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container = container_of(request)
    if container.record.host_config.auto_remove:
        raise unsupported("restarting a container that removes itself", "run it without --rm")
    await container.restart(*_how_to_stop(container, request))
    return web.Response(status=204)


def _how_to_stop(container: Container, request: web.Request) -> tuple[int, int | None]:
    config = container.record.config
    number = signal_number(request.query.get("signal") or config.stop_signal or "TERM")
    seconds = integer(request, "t", _STOP_SECONDS if config.stop_timeout is None else config.stop_timeout)
    return number, seconds if 0 <= seconds < 2**31 else None


@routes.add("POST", "/containers/{container}/kill", at=at_container)
async def kill(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    await container_of(request).kill(signal_number(request.query.get("signal") or signal.SIGKILL.name))
    return web.Response(status=204)


@routes.add("POST", "/containers/{container}/{verb:pause|unpause}", at=at_container)
async def pause(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    await container_of(request).set_paused(request.match_info["verb"] == "pause")
    return web.Response(status=204)


@routes.add("POST", "/containers/{container}/resize", at=at_container)
async def resize(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container = container_of(request)
    container.require_running(or_paused=True)
    size = terminal_size(integer(request, "h", 0), integer(request, "w", 0))
    await container.box.resize(container.command_id, size)
    return web.Response()


@routes.add("DELETE", "/containers/{container}", at=at_container)
async def remove(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container = container_of(request)
    if container.running and not flag(request, "force"):
        raise Conflict(
            f'cannot remove container "/{container.record.name}": container is {container.record.status}',
            "stop the container before removing or force remove",
        )
    await container.remove()
    return web.Response(status=204)


@routes.add("POST", "/containers/{container}/wait", at=at_container)
async def wait(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container, condition = container_of(request), request.query.get("condition") or "not-running"
    exits = {"not-running": container.record.runs, "next-exit": container.exits + 1, "removed": float("inf")}
    if condition not in exits:
        raise InvalidRequest(f"invalid condition: {condition!r}", f"use one of: {', '.join(exits)}")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    if condition != "not-running":  # the CLI starts the container only once it has the head
        await response.prepare(request)
    try:
        await container.until(lambda: container.exits >= exits[condition])
    except SandboxdError as error:
        if not response.prepared:
            raise
        # Not JSON, so that no client finds an exit code in it. The CLI shows it as the error.
        await response.write(f"sandboxd: {sendable(str(error))}".encode())
        return response
    body = msgspec.json.encode({"StatusCode": container.record.exit_code, "Error": None})
    if response.prepared:
        with suppress(TimeoutError):
            await asyncio.wait_for(container.log.heard(), _LAST_OUTPUT_SECONDS)
    await response.prepare(request)
    await response.write(body)
    return response
