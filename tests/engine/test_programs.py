"""The queue of programs, and whose doing a lost sandbox is. The language decides what a program does."""

import asyncio

import pytest

from sandboxd.engine.programs.compiles import Compiles
from sandboxd.errors import HostError, HostOverloaded
from sandboxd.model.cases import CaseRequest, CasesRequest
from sandboxd.model.command import ExecResult
from sandboxd.model.program import Program
from sandboxd.model.units import KIB, MIB
from sandboxd.service import Submission

LANGUAGES = {"hangs": "sleep 1000", "echoes": "sleep 0.1; cat", "slow": "sleep 4; cat", "crashes": "reboot"}
CONFIG = 'limits.request_memory = "4MiB"\nrun_code.concurrency = 2\n' + "".join(
    f'run_code.languages.{name} = {{ template = "python", file = "f", run = "{run}" }}\n'
    for name, run in LANGUAGES.items()
)


@pytest.fixture
async def host(memory):
    memory.configure(CONFIG)
    return memory


def now():
    return asyncio.get_running_loop().time()


def submit(host, language, code="", stdin="", patience=27):
    program = Program(code=code, language=language, stdin=stdin)
    return asyncio.create_task(host.engine.run_program(Submission(program, {}, now(), now() + patience)))


async def end(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.mark.parametrize("after", [1, 25, 55])
async def test_programs_that_hang_hold_a_right_one_up_for_one_time_out(host, after):
    hanging = [submit(host, "hangs", code, str(n), 1000) for code in "ab" for n in range(10)]
    await asyncio.sleep(after)
    began = now()
    results = await asyncio.gather(*(submit(host, "echoes", stdin=str(n)) for n in range(10)))
    assert [it.run_result.stdout for it in results] == [str(n) for n in range(10)]
    assert now() - began < 15
    await end(hanging)


async def test_a_stream_of_new_programs_does_not_starve_an_older_one(host):
    older, newer = [submit(host, "slow", "old", str(n), 200) for n in range(6)], []
    while not all(task.done() for task in older):
        newer.append(submit(host, "slow", str(len(newer)), patience=1000))
        await asyncio.sleep(1.5)
    assert [task.result().status for task in older] == ["Success"] * 6
    await end(newer)


async def test_runs_kept_for_a_next_try_have_a_bound(host):
    hanging = [submit(host, "hangs", code) for code in "ab"]
    waiting = [submit(host, "echoes", str(n), "x" * (MIB // 3), patience=1) for n in range(10)]
    assert {type(it) for it in await asyncio.gather(*waiting, return_exceptions=True)} == {HostOverloaded}
    assert len(host.engine.programs.kept) == 2
    await end(hanging)
    await asyncio.sleep(11)


async def lose_sandboxes(host, those, times):
    while times:
        await asyncio.sleep(0.3)
        for lease in list(host.engine.leases.live.values()):
            if those(lease) and lease.id in host.guests:
                host.guests[lease.id].die()
                times -= 1


async def test_a_host_that_loses_sandbox_after_sandbox_changes_no_result(host):
    run = submit(host, "slow", stdin="right", patience=1000)
    await lose_sandboxes(host, lambda _: True, 12)
    assert ((await run).status, run.result().run_result.stdout) == ("Success", "right")


async def test_a_program_that_loses_every_sandbox_has_failed(host):
    run = submit(host, "slow")
    await lose_sandboxes(host, lambda lease: lease.commands.uncollected(), 3)
    for result in (await run, await submit(host, "crashes")):
        assert (result.status, result.message) == ("Failed", "the program crashed its sandbox")


async def test_a_stop_at_the_first_failure_goes_by_the_order_of_the_cases(host):
    cases = [CaseRequest(stdin=b"a", expected=b"a") for _ in range(50)]
    cases[2].expected, cases[3].timeout = b"b", 0.01
    graded = await host.engine.run_cases(
        CasesRequest(code="", language="slow", cases=cases, stop_at_failure=True)
    )
    assert [it.verdict for it in graded.cases] == ["passed", "passed", "wrong_output", *["skipped"] * 47]
    assert host.counters["creates"] <= 6


async def test_a_fault_that_lasts_is_raised_and_is_no_verdict(host, monkeypatch):
    async def fail(*_):
        raise HostError("no sandbox today")

    monkeypatch.setattr(host.engine.snapshots, "create", fail)
    with pytest.raises(HostError, match="today"):
        await host.engine.run_cases(CasesRequest(code="", language="echoes", cases=[CaseRequest()] * 3))


def test_the_cache_drops_the_least_recently_used_and_keeps_no_time_out():
    compiles, error = Compiles(lambda: 250 * KIB), ExecResult(exit_code=1, stderr=bytes(100 * KIB))
    for key in "abac":
        if not compiles.of(key).settled:
            compiles.settle(compiles.of(key), error, None)
    compiles.settle(compiles.of("d"), ExecResult(exit_code=137, timed_out=True), None)
    assert [key for key in "abcd" if compiles.of(key).settled] == ["a", "c"]
