"""What E2B's front makes of the engine's and the fleet's answers, with no listener."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

from aiohttp.test_utils import make_mocked_request

from sandboxd.api.e2b.front import E2bFront
from sandboxd.api.e2b.names import find_template
from sandboxd.errors import SandboxLost
from sandboxd.fleet.templates import FleetTemplates


async def status_of(memory, path, sandbox_id):
    front = E2bFront()
    endpoint = next(it for it in front.endpoints() if (it.method, it.path) == ("POST", path))
    body = SimpleNamespace(read=AsyncMock(return_value=b"{}"))
    request = make_mocked_request("POST", path, match_info={"id": sandbox_id}, payload=body)
    try:
        return (await endpoint.serve(memory.engine, request)).status
    except Exception as error:
        return (await front.refuse(request, endpoint.scope, error)).status


async def test_only_a_sandbox_that_is_gone_is_not_found(memory):
    paused, crashed = await memory.create(), await memory.create()
    await paused.pause()
    memory.guests[crashed.id].crash()
    await memory.settle()
    assert await status_of(memory, "/sandboxes/{id}/connect", crashed.id) == 404
    memory.steps.fail("launch", SandboxLost("a new sandbox did not answer"), times=100)
    assert await status_of(memory, "/sandboxes/{id}/connect", paused.id) == 502
    memory.steps.clear()
    assert await status_of(memory, "/sandboxes/{id}/connect", paused.id) == 201


async def test_a_create_does_not_wait_for_a_host_whose_recipes_lag(memory):
    local = memory.engine.templates
    await local.build("made", (await local.describe("python")).recipe)
    assert (await local.describe("made", 60)).state == "ready"
    recipes = SimpleNamespace(install=AsyncMock(), spread=asyncio.Event().wait)
    templates = FleetTemplates(local, SimpleNamespace(joined=AsyncMock(), recipes=recipes), alone=False)
    assert (await asyncio.wait_for(find_template(templates, "made"), 1)).name == "made"
