"""The route that builds a Dockerfile."""

import asyncio
from contextlib import suppress

import msgspec
from aiohttp import web

from sandboxd.api.intake import decode
from sandboxd.api.v1.routes import Routes
from sandboxd.background import as_error
from sandboxd.model.image import BuildRequest
from sandboxd.model.status import BuildEvent, ErrorBody
from sandboxd.service import Sandboxes

routes = Routes()
_LINES = "application/jsonl"
# Clients give up on a stream that stays silent, and a step may.
_SIGN_OF_LIFE_EVERY = 20.0


@routes.add("POST", "/v1/builds", "admin", takes="application/x-tar", gives=_LINES)
async def build_dockerfile(
    sandboxes: Sandboxes, request: web.Request, options: str = "{}"
) -> web.StreamResponse:
    """Build a Dockerfile, whose context is the body.

    `options` is a JSON object with any of `dockerfile`, `target`, `arguments`, `labels`, `network`,
    `no_cache`, `pull`, `vcpus`, `memory` and `disk`. Lines of the reply may have `log`. The last has `error`,
    or the `recipe` to make a template from within an hour.
    """
    wanted = decode(options.encode(errors="replace"), BuildRequest)
    response = web.StreamResponse(headers={"Content-Type": _LINES})

    async def send(event: BuildEvent) -> None:
        await response.prepare(request)
        await response.write(msgspec.json.encode(event) + b"\n")

    building = asyncio.create_task(
        sandboxes.images.build(
            wanted, request.content.iter_any(), lambda text: send(BuildEvent(log=text)), any_registry=True
        )
    )
    try:
        while not (await asyncio.wait([building], timeout=_SIGN_OF_LIFE_EVERY))[0]:
            if response.prepared:
                await send(BuildEvent())
        await send(BuildEvent(recipe=building.result()))
    except Exception as error:
        if not response.prepared:
            raise
        with suppress(ConnectionError):
            if request.transport:
                await send(BuildEvent(error=ErrorBody.of(as_error(error))))
    finally:
        building.cancel()
    return response
