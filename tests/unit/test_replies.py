import asyncio
from types import SimpleNamespace

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from sandboxd.api import replies
from sandboxd.model.command import ExecResult

MIB = 1 << 20


async def test_a_reader_who_takes_nothing_makes_way_once_memory_is_short(monkeypatch):
    monkeypatch.setattr(replies, "STALL", 0.2)

    async def serve(request):
        async def pieces():
            for _ in range(int(request.query["pieces"])):
                yield bytes(MIB // 8)

        async def call(sink):
            await sink("stdout", pieces())
            return ExecResult(exit_code=7)

        return await replies.output_response(request, call)

    app = web.Application()
    app.router.add_get("/", serve)
    host = SimpleNamespace(config=SimpleNamespace(limits=SimpleNamespace(output_memory=MIB)))
    app[replies.OUTPUT_MEMORY] = memory = replies.OutputMemory(host)
    async with asyncio.timeout(60), TestClient(TestServer(app)) as client:
        stalled = [await client.get("/?pieces=100000") for _ in range(5)]
        reply = await (await client.get("/?pieces=3")).json()
        assert (reply["exit_code"], reply["stdout"], reply["stderr"]) == (7, "A" * (MIB // 2), "")
        assert memory.held <= MIB
        for reply in stalled:
            reply.close()
        while memory.held:
            await asyncio.sleep(0.01)
