"""A job's cost does not grow with what else the daemon holds. Cost is counted in lines run, never in time."""

import asyncio
import sys
from contextlib import contextmanager

from msgspec.structs import replace

from sandboxd.model.sandbox import CreateRequest
from sandboxd.model.template import Recipe


@contextmanager
def counting(costs):
    def trace(frame, event, _):
        costs[-1] += 1
        return trace if frame.f_globals["__name__"].startswith("sandboxd.") else None

    costs.append(0)
    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


async def test_builds_imports_and_status_with_ten_times_the_templates(memory):
    templates, costs = memory.engine.templates, []
    recipe = Recipe(rootfs=(await templates.describe("python")).recipe.rootfs, pool=0)
    for count in (100, 1000):
        names = [f"of{count}-{number}" for number in range(count)]
        await templates.register(dict.fromkeys(names, recipe))
        await templates.prefetch(names)
        await memory.settle()
        with counting(costs):
            await templates.register(dict.fromkeys(names[-10:], replace(recipe, env={"A": str(count)})))
            await templates.prefetch(names[-10:])
            for name in names[-10:]:
                assert (await templates.describe(name, wait=60)).state == "ready"
                await templates.remove(name)
                memory.engine.host.status()
    assert costs[1] < 1.2 * costs[0]


async def test_a_label_filter_with_ten_times_the_leases(memory):
    costs = []
    wanted = await memory.create(labels={"run": "1", "rollout": "wanted"})
    for count in (20, 200):
        await memory.engine.create(CreateRequest(labels={"run": "1"}), count)
        with counting(costs):
            assert await memory.engine.describe_all(wanted.info.labels) == [wanted.info]
    assert costs[0] == costs[1]


async def test_a_waiting_create_with_ten_times_the_waiting_templates(memory):
    templates, costs = memory.engine.templates, []
    recipe = Recipe(rootfs=(await templates.describe("python")).recipe.rootfs, pool=0)
    for count in (60, 600):
        names = [f"of{count}-{number}" for number in range(count)]
        await templates.register(dict.fromkeys(names, recipe))
        await templates.prefetch(names)
        await memory.settle()
        memory.steps.hold("slot")
        creates = [asyncio.create_task(memory.create(template=name)) for name in names]
        await memory.settle()
        with counting(costs):
            creates.append(asyncio.create_task(memory.create(template=names[0])))
            await asyncio.sleep(0.001)
        for create in creates:
            create.cancel()
        await asyncio.gather(*creates, return_exceptions=True)
        memory.steps.clear()
        await memory.settle()
    assert costs[1] < 1.2 * costs[0]
