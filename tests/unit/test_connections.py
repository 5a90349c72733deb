import asyncio
import tracemalloc
from types import SimpleNamespace

from aiohttp import web

from sandboxd.api.connections import Connections
from sandboxd.config.parse import parse_config


def test_one_more_connection_takes_no_more_memory_among_thousands():
    """A copy of the list of all connections would, and would make their cost quadratic."""

    async def main():
        connections = Connections(web.Server(None), SimpleNamespace(config=parse_config({})))
        transport = SimpleNamespace(get_extra_info=lambda _: None, close=lambda: None)

        def cost_of_one():
            tracemalloc.start()
            try:
                connections.accept()
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

        alone, crowd = cost_of_one(), [connections.accept() for _ in range(5000)]
        for connection in crowd:
            connection.connection_made(transport)
        assert connections.any_unused() and cost_of_one() < alone + 4000
        for connection in crowd:
            connection.connection_lost(None)
        assert not connections.any_unused()

    asyncio.run(main())
