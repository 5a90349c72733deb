"""Each wait is put down to its true cause, in `stages`, `why` and the metrics."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sandboxd.cli.sandboxctl.status import load_line
from sandboxd.engine.density.gate import Gate
from sandboxd.errors import HostOverloaded, TemplateError
from sandboxd.model.checkpoint import CheckpointRequest
from sandboxd.model.command import StartRequest
from sandboxd.model.diagnosis import Selection
from sandboxd.model.program import Program
from sandboxd.model.template import Recipe
from sandboxd.service import Submission
from sandboxd.templates.sources import Sources


def metric(memory, name, **labels):
    families = text_string_to_metric_families(memory.engine.metrics().decode())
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
    # With a warm-up, each is booted.
    recipes = {name: Recipe(rootfs=root, env={"NAME": name}, warmup="true") for name in names}
    await memory.engine.templates.register(recipes)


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

    monkeypatch.setattr(Sources, "resolve", resolve)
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


async def test_a_wait_at_the_gate_is_not_the_daemons_slowness(memory, monkeypatch):
    memory.configure("gate.enabled = true")
    box, enter = await memory.create(), Gate.enter

    async def late_turn(gate, ticket):
        await asyncio.sleep(2)
        await enter(gate, ticket)
        ticket.waited = 2.0

    monkeypatch.setattr(Gate, "enter", late_turn)
    result = await memory.exec(box.id, "true")
    assert round(result.timing["dispatch"]) == 2 and sum(result.timing.values()) == pytest.approx(
        result.duration
    )
    assert "gate.per_cpu" in (await first_cause(memory, sandbox=box.id)).advice


LANGUAGES = """
    run_code.concurrency = 2
    run_code.languages.slow = { template = "python", file = "f", run = "sleep 1" }
    run_code.languages.broken = { template = "python", file = "f", compile = "sleep 3; false", run = "true" }
"""


def submit(memory, language, code="", **labels):
    now = asyncio.get_running_loop().time()
    submission = Submission(Program(code=code, language=language), labels, now, now + 100)
    return asyncio.create_task(memory.engine.run_program(submission))


async def test_the_backlog_shows_while_it_lasts_and_afterwards(memory):
    memory.configure(LANGUAGES)
    runs = [submit(memory, "slow", str(number), step="7") for number in range(22)]
    await asyncio.sleep(0.5)
    assert "20 in /run_code's backlog (up to 50" in load_line(memory.engine.host.status())
    assert metric(memory, "backlog") == 20
    assert "backlog of 20" in (await memory.engine.host.why(Selection(), False)).notes[-1]

    last = (await asyncio.gather(*runs))[-1].executor_pod_name
    assert "backlog" not in load_line(memory.engine.host.status())
    for rollouts in (False, True):
        found = await memory.engine.host.why(Selection(labels={"step": "7"}), rollouts)
        assert (found.verdict, found.causes[0].cause) == ("host", "backlog") and found.p99 >= 10
    assert "run_code.concurrency" in (await first_cause(memory, sandbox=last)).advice
    assert metric(memory, "operations_total", kind="turn") == 20
    assert metric(memory, "operations_total", kind="create") == 22


async def test_a_caller_that_hangs_up_leaves_the_backlog_and_its_wait_counts(memory):
    memory.configure(LANGUAGES)
    *running, waiting = (submit(memory, "slow", code) for code in "abc")
    await asyncio.sleep(0.5)
    waiting.cancel()
    await asyncio.gather(*running)
    assert metric(memory, "backlog") == 0
    assert metric(memory, "operations_total", kind="turn", outcome="failed") == 1


async def test_cases_behind_a_compile_wait_for_it_or_for_what_it_waits_for(memory):
    memory.configure(LANGUAGES)
    runs = [submit(memory, "slow", code) for code in "ab"]
    await asyncio.sleep(0.01)
    await asyncio.gather(*runs, *(submit(memory, "broken") for _ in range(5)))
    waits = {cause: metric(memory, "wait_seconds_total", cause=cause) for cause in ("backlog", "compile")}
    assert waits == pytest.approx({"backlog": 5 * 1, "compile": 4 * 3}, rel=0.2)


async def test_the_metrics_follow_builds_the_cache_the_store_and_a_drain(memory):
    await register(memory, "good", "bad")
    hold = memory.steps.hold("build", times=1)
    await memory.engine.templates.prefetch(["good"])
    await hold.reached()
    assert metric(memory, "templates", state="building") == 1
    hold.release()
    await memory.settle()
    memory.steps.fail("build", TemplateError("broken"))
    with pytest.raises(TemplateError):
        await memory.create(template="bad")
    memory.free_disk = 5 << 30
    memory.engine.host.drain(True)
    assert [metric(memory, "templates", state=it) for it in ("building", "ready", "failed")] == [0, 2, 1]
    assert [metric(memory, "build_seconds_count", outcome=it) for it in ("ready", "failed")] == [2, 1]
    assert metric(memory, "cache_images") == 2 and metric(memory, "cache_bytes", of="used") > 0
    assert (metric(memory, "store_bytes", of="free"), metric(memory, "draining")) == (5 << 30, 1)
    memory.engine.host.drain(False)


async def test_a_command_that_outlives_a_restart_has_its_whole_time_in_the_history(memory):
    box = await memory.create()
    job = await box.start(StartRequest(command="sleep 10"))
    await memory.restart(crash=True, after=6)
    result = await memory.engine.sandbox(box.id).wait(job)
    recorded = (await memory.engine.host.operations(Selection(sandbox=box.id))).operations
    assert result.duration == max(it.duration for it in recorded) == pytest.approx(10, abs=0.1)
