import asyncio

from sandboxd.engine.catalog.template import Template
from sandboxd.model.template import Recipe


def test_a_thousand_creates_wait_for_a_build_through_one_callback():
    async def main():
        template = Template("t", "api", Recipe(), build=asyncio.create_task(asyncio.sleep(600)))
        waiters = asyncio.gather(*(template.wait_for_build(600) for _ in range(1000)))
        await template.wait_for_build(0.01)
        assert len(template.build._callbacks) == 1 and not waiters.done()
        template.build.cancel()
        await waiters

    asyncio.run(main())
