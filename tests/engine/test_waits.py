"""Each wait is put down to its true cause, in `stages`, `why` and the metrics."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sandboxd.errors import HostOverloaded, TemplateError
from sandboxd.model.checkpoint import CheckpointRequest
from sandboxd.model.diagnosis import Selection
from sandboxd.model.template import Recipe
from sandboxd.templates import oci


def metric(memory, name, **labels):
    families = text_string_to_metric_families(memory.engine.host.metrics().decode())
    samples = (sample for family in families for sample in family.samples)
    return sum(
        s.value for s in samples if s.name == f"sandboxd_{name}" and labels.items() <= s.labels.items()
    )


async def first_cause(memory, **selection):
    found = await memory.engine.host.why(Selection(**selection), False)
    assert found.verdict == "host"
    return found.causes[0]


async def register(memory, *names):
    root = str(memory.folder / "root.tar")
    await memory.engine.templates.register({name: Recipe(rootfs=root, env={"NAME": name}) for name in names})


async def test_a_wait_for_a_build_is_not_a_full_host(memory):
    await register(memory, "cold")
    memory.steps.delay("build", 20)
    stages = (await memory.create(template="cold")).info.stages
    assert (round(stages["build"]), round(stages["admission"])) == (20, 0)
    cause = await first_cause(memory)
    assert (cause.cause, cause.culprit) == ("build", "the template's build")
    assert "prefetch" in cause.advice and "density" not in cause.advice
    assert round(metric(memory, "wait_seconds_total", cause="build")) == 20
    assert "build" not in (await memory.create(template="cold")).info.stages


async def test_a_create_that_gives_up_on_a_build_counts_only_its_own_wait(memory):
    await register(memory, "cold")
    memory.steps.delay("build", 20)
    await memory.engine.templates.prefetch(["cold"])
    await asyncio.sleep(8)
    with pytest.raises(HostOverloaded, match="still building"):
        await memory.create(template="cold", timeout=5)
    cause = await first_cause(memory)
    assert (cause.cause, round(cause.slow)) == ("build", 5)
    assert round(metric(memory, "create_stage_seconds_sum", stage="build")) == 5
    assert metric(memory, "wait_seconds_total", cause="admission") == 0


async def test_a_build_behind_others_is_told_apart(memory):
    names = [f"cold{number}" for number in range(5)]
    await register(memory, *names)
    memory.steps.delay("build", 20, times=4)
    ahead = asyncio.gather(*(memory.create(template=name) for name in names[:4]))
    await memory.settle()
    box = await memory.create(template=names[4])
    await ahead
    assert "images.build_concurrency" in (await first_cause(memory, sandbox=box.id)).advice


@pytest.mark.parametrize(("timeout", "error"), [(5, HostOverloaded), (60, TemplateError)])
async def test_a_slow_registry_is_a_pull_whichever_way_the_create_fails(memory, monkeypatch, timeout, error):
    async def resolve(*_):
        await asyncio.sleep(10)
        raise TemplateError("no such image")

    monkeypatch.setattr(oci, "resolve", resolve)
    memory.configure('images.registries = ["registry.example"]')
    with pytest.raises(error):
        await memory.create(image="registry.example/slow:1", timeout=timeout)
    cause = await first_cause(memory)
    assert (cause.cause, round(cause.slow)) == ("pull", min(timeout, 10))


async def test_a_full_host_is_still_a_full_host(memory):
    memory.configure("density = 1")
    await memory.create()
    with pytest.raises(HostOverloaded):
        await memory.create(timeout=5)
    assert (await first_cause(memory)).culprit == "a full host"


async def test_a_checkpoints_restore_is_not_an_empty_pool(memory):
    await memory.engine.checkpoint((await memory.create()).id, CheckpointRequest(name="saved"))
    memory.steps.delay("load", 3)
    box = await memory.create(checkpoint="saved")
    assert round(box.info.stages["pool"]) == 3
    assert "checkpoint" in (await first_cause(memory, sandbox=box.id)).culprit
