import random
import time
from collections import Counter

import pytest

from sandboxd import InvalidRequest
from sandboxd.model.diagnosis import Selection
from sandboxd.trace import queries, slow_log
from sandboxd.trace.history import History
from tests.support.operations import operation

SIZE = 1 << 20


async def write(folder, operations, size=SIZE):
    history = History(folder, size)
    for each in operations:
        history.add(each)
    await history.flush()
    return history


async def read(folder, **selection):
    return (await queries.select(History(folder, SIZE), Selection(**selection))).operations


async def test_operations_are_selected_after_a_restart(tmp_path):
    now = time.time()
    old = operation({"guest": 100}, start=now - 1000, labels={"run": "é\n1", "step": "7"})
    new = operation({"guest": 1}, start=now - 10, labels={"run": "7"})
    await write(tmp_path, [old])
    await write(tmp_path, [new])
    assert await read(tmp_path) == [old, new]
    assert await read(tmp_path, since=-60) == [new]
    assert await read(tmp_path, since=now - 950, until=now - 940) == [old]
    assert await read(tmp_path, labels={"run": "é\n1"}) == [old]
    assert await read(tmp_path, labels={"run": "7"}) == [new]
    assert await read(tmp_path, sandbox=new.sandbox) == [new]
    with pytest.raises(InvalidRequest, match="later than"):
        await read(tmp_path, since=-5, until=-10)


async def test_the_oldest_go_when_the_size_is_reached(tmp_path):
    noise = random.Random(0)
    operations = [operation({"guest": 1}, program=noise.randbytes(32).hex()) for _ in range(6000)]
    for half in (operations[:3000], operations[3000:]):
        await write(tmp_path, half, 100_000)
        assert 70_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 100_000
    kept = await read(tmp_path)
    assert kept == operations[-len(kept) :]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-3], lambda b: b[:9], lambda b: b[:40] + bytes(9) + b[49:], lambda b: b"SBH9" + b[4:]],
)
async def test_a_damaged_file_costs_only_itself(tmp_path, damage):
    await write(tmp_path, [operation({"guest": 1})])
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    (tmp_path / "notes.txt").write_text("not ours")
    later = operation({"guest": 2})
    await write(tmp_path, [later])
    assert await read(tmp_path) == [later]


async def test_a_disk_that_refuses_is_counted_and_tried_again(tmp_path):
    folder = tmp_path / "history"
    folder.write_text("in the way")
    history = await write(folder, [operation({"guest": 1})])
    assert history.dropped == 1
    folder.unlink()
    history.add(later := operation({"guest": 2}))
    await history.flush()
    assert await read(folder) == [later]


async def test_a_sample_keeps_rollouts_whole(tmp_path):
    history = await write(tmp_path, [operation({"guest": 1}, sandbox=f"b{i // 3}") for i in range(3000)])
    found = await queries.select(history, Selection(), most=500)
    assert found.sampled == 8
    assert set(Counter(each.sandbox for each in found.operations).values()) == {3}


async def test_one_long_lived_sandbox_gives_its_latest(tmp_path):
    operations = [operation({"guest": 1}, sandbox="box") for _ in range(900)]
    found = await queries.select(await write(tmp_path, operations), Selection(), most=100)
    assert (found.operations, found.sampled) == (operations[-100:], 1)


async def test_others_are_those_of_the_hour_before(tmp_path):
    operations = [operation({"guest": 1}, start=start) for start in (1000, 5000, 6000, 7000)]
    assert await queries.others(await write(tmp_path, operations), operations[2:3]) == operations[1:2]


def test_slow_operations_are_logged_within_a_rate(monkeypatch):
    entries, clock = [], [0.0]
    monkeypatch.setattr(slow_log.journal, "log", lambda *_, **fields: entries.append(fields))
    monkeypatch.setattr(slow_log.time, "monotonic", lambda: clock[0])
    log = slow_log.SlowLog(1.0)
    log.add(operation({"guest": 60, "run_queue/process": 0.9}))
    assert not entries
    slow = operation({"guest": 1, "run_queue/process": 2}, process="backup")
    for _ in range(100):
        log.add(slow)
    clock[0] = 1.0
    log.add(slow)
    assert [entry["suppressed"] for entry in entries] == [None] * 10 + [90]
    assert (entries[0]["run_queue_usec"], entries[0]["culprit"]) == (2_000_000, "the host process backup")
