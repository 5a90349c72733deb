import asyncio
import time

import pytest

from sandboxd import AsyncClient, InvalidRequest, LimitExceeded, SandboxNotFound, TemplateNotFound
from tests.support.waiting import wait_for

IDENTITY = "hostname; head -c 16 /dev/urandom | od -An -x; cat /proc/sys/kernel/random/boot_id; date +%s.%N"


def test_each_lease_has_its_own_name_entropy_and_the_right_time(client):
    with client.create_group("python", 2) as group:
        before = time.time()
        seen = [box.exec(IDENTITY).stdout.decode().splitlines() for box in group]
        after = time.time()
    assert [lines[0] for lines in seen] == [box.id for box in group]
    assert seen[0][1] != seen[1][1] and seen[0][2] != seen[1][2]
    assert all(before - 5 < float(lines[3]) < after + 5 for lines in seen)


def test_nothing_reaches_the_next_sandbox_in_the_slot(client):
    look = "ls /workspace /dev/shm; cat /etc/motd; pgrep sleep; grep /mnt /proc/mounts"
    with client.create("python") as first:
        clean = first.exec(look).stdout
        mess = "touch mark /dev/shm/mark; echo mark >/etc/motd; mount -t tmpfs mark /mnt; sleep 9000 &"
        first.exec(f"{mess} while ! pgrep sleep; do :; done")
        assert first.exec(look).stdout.count(b"mark") >= 3
    others = []
    try:
        # Held, so that the pool has to turn to the slot that was freed.
        while (box := client.create("python", timeout=0)).info.slot != first.info.slot:
            others.append(box)
        with box:
            assert box.id != first.id
            assert box.exec(look).stdout == clean
    finally:
        for other in others:
            other.destroy()


def test_one_request_runs_a_command_in_a_sandbox_that_then_goes(client):
    labels = {"test": "one-shot"}
    result = client.run("cat; ls; touch mark; exit 3", stdin="in", labels=labels)
    assert (result.stdout, result.exit_code) == (b"in", 3)
    late = client.run("ls; sleep 600", timeout=1, labels=labels)
    assert (late.stdout, late.timed_out) == (b"", True)
    with pytest.raises(InvalidRequest, match="nobody-at-all"):
        client.run("true", user="nobody-at-all", labels=labels)
    assert not client.list(labels)


def test_labels_list_and_destroy(client):
    one = client.create("python", labels={"run": "a=b é", "part": "1"})
    two = client.create("python", labels={"run": "a=b é", "part": "2"})
    assert {box.id for box in client.list({"run": "a=b é"})} == {one.id, two.id}
    assert client.destroy_all({"run": "a=b é", "part": "2"}) == [two.id]
    assert [box.id for box in client.list({"run": "a=b é"})] == [one.id]
    client.get(one.id).destroy()
    client.destroy(one.id)
    with pytest.raises(SandboxNotFound, match="destroyed"):
        one.exec(["true"])


def test_a_lease_expires_unless_it_is_renewed(client):
    with client.create("python", ttl=6) as kept:
        dropped = client.create("python", ttl=7, labels={"test": "expiry"})
        wait_for(lambda: not client.list({"test": "expiry"}), step=0.3)
        assert kept.exec(["true"]).ok
    with pytest.raises(SandboxNotFound, match="expired"):
        dropped.exec(["true"])


def test_a_refused_create_leaves_nothing(client):
    leased = client.status().leased
    with pytest.raises(TemplateNotFound, match="did you mean 'python'"):
        client.create("pyton")
    with pytest.raises(LimitExceeded, match="at most"):
        client.create_group("python", 99_999)
    status = client.status()
    assert (status.leased, status.queued) == (leased, 0)


async def test_the_async_client_runs_a_rollout_and_a_cancel_kills_the_command(daemon):
    async with (
        AsyncClient(daemon.url, daemon.token) as client,
        client.create("python") as box,
    ):
        await box.write("solution.py", b"print(6 * 7)")
        assert (await box.exec(["python3", "solution.py"], timeout=60)).stdout == b"42\n"
        call = asyncio.create_task(box.exec(["sleep", "7004"]))
        while not (await box.exec(["pgrep", "-f", "^sleep 7004"])).ok:
            pass
        call.cancel()
        await asyncio.wait([call])
        while (await box.exec(["pgrep", "-f", "^sleep 7004"])).ok:
            pass
