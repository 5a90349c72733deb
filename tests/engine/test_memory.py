"""When sandboxes are parked, admitted, held and ended. tests/host/test_parking.py has the kernel's part."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from sandboxd.engine.memory import idle
from sandboxd.engine.wiring import watch_memory
from sandboxd.errors import HostError, HostOverloaded, SandboxLost
from sandboxd.host.memory import Room
from sandboxd.model.command import StartRequest
from sandboxd.model.diagnosis import Selection
from sandboxd.model.units import GIB, MIB


class Kernel:
    """Stands for the cgroup files and the swap."""

    def __init__(self, host):
        self.host, self.free, self.has_swap = host, 1.0, True
        self.held, self.on_disk, self.busy = Counter(), Counter(), set()

    async def create(self, held=200 * MIB, **request):
        box = await self.host.create(ttl=86400, **request)
        slot = self.host.engine.leases.live[box.id].clone.slot
        slot.cgroup = SimpleNamespace(pid=box.info.pid, path=self.host.folder)
        self.host.engine.leases.ending.add(lambda lease: setattr(lease.clone.slot, "cgroup", None))
        self.held[box.info.pid] = held
        return box

    def rooms(self, mems):
        return {node: Room(((100 * GIB, int(self.free * 100 * GIB)),)) for node in mems}

    def brake(self, node, growth):
        pass

    def check_swap(self):
        pass

    def slot_sizes(self, nodes):
        return list(self.held.values())

    def resident(self, pid):
        return self.held[pid]

    def swapped(self, cgroup=None):
        return self.on_disk[cgroup.pid] if cgroup else self.on_disk.total()

    def stalled(self, cgroup):
        return time.monotonic() if self.free < 0.09 else 0.0

    def push_out(self, cgroup, size):
        size = min(size, self.held[cgroup.pid])
        self.held[cgroup.pid] -= size
        self.on_disk[cgroup.pid] += size
        return size

    async def require(self, size, limit):
        if not self.has_swap:
            raise HostError("no swap")

    async def remove(self, all_of_them):
        pass


@pytest.fixture
async def kernel(memory, monkeypatch):
    kernel, before = Kernel(memory), asyncio.all_tasks()
    monkeypatch.setattr(idle, "_ran", lambda lease: time.monotonic() * (lease.id in kernel.busy))
    watch_memory(memory.engine, memory.engine.supply, kernel, kernel)
    chores = asyncio.all_tasks() - before
    yield kernel
    kernel.free = 1.0
    await asyncio.sleep(1)
    for task in chores:
        task.cancel()


def parked(memory):
    return memory.engine.host.status().parked


async def test_an_idle_sandbox_is_parked_after_the_time_and_woken_by_a_call(memory, kernel):
    box = await kernel.create()
    await box.start(StartRequest(command="sleep 1000"))
    await asyncio.sleep(29)
    box.renew(None)
    assert not parked(memory)
    await asyncio.sleep(3)
    assert (parked(memory), kernel.on_disk.total()) == (1, 200 * MIB)
    assert (await memory.exec(box.id, "true")).ok and not parked(memory)


async def test_work_a_timed_command_and_a_small_size_keep_a_sandbox_in_memory(memory, kernel):
    working, waiting = await kernel.create(), await kernel.create()
    await kernel.create(held=10 * MIB)
    kernel.busy.add(working.id)
    await memory.exec(waiting.id, "sleep 100", timeout=200)
    assert not kernel.on_disk


async def test_never_means_never_even_under_pressure(memory, kernel):
    memory.configure('leases.park_after = "never"')
    await kernel.create()
    kernel.free = 0.2
    await asyncio.sleep(100)
    assert not kernel.on_disk


async def test_a_guest_that_reads_its_memory_back_by_itself_is_parked_ever_more_seldom(memory, kernel):
    box = await kernel.create()
    for _ in range(110):
        kernel.held[box.info.pid] = 200 * MIB
        await asyncio.sleep(5)
    assert memory.counters["parks"] == 4  # after 30, 60, 120 and 240 s


@pytest.mark.parametrize("left", [168 * MIB, 8 * MIB, 0])
async def test_a_parking_that_was_disturbed_is_finished_however_little_is_left(memory, kernel, left):
    def push_out(cgroup, size):
        freed = Kernel.push_out(kernel, cgroup, size)
        if kernel.held[cgroup.pid] == left:
            del kernel.push_out
            lease.ballooning = SimpleNamespace(locked=lambda: True)
        return freed

    box, kernel.push_out = await kernel.create(), push_out
    lease = memory.engine.leases.live[box.id]
    await asyncio.sleep(35)
    assert (kernel.held.total(), memory.counters["parks"]) == (left, 0)
    lease.ballooning = asyncio.Lock()
    await asyncio.sleep(35)
    assert (kernel.held.total(), memory.counters["parks"]) == (0, 1)


async def test_pressure_parks_at_once(memory, kernel):
    await kernel.create()
    kernel.free = 0.2
    await asyncio.sleep(4)
    assert parked(memory) == 1


async def test_a_lack_of_swap_is_logged_once_and_costs_nothing(memory, kernel):
    box, kernel.has_swap = await kernel.create(), False
    await asyncio.sleep(200)
    assert [event for event, _ in memory.log].count("not_parked") == 1
    assert (await memory.exec(box.id, "true")).ok
    kernel.has_swap = True
    await asyncio.sleep(70)
    assert parked(memory) == 1


@pytest.mark.parametrize(("limit", "admitted"), [("", True), ("host.memory_overcommit = 1.5", False)])
async def test_idle_sandboxes_count_by_their_use_unless_the_operator_has_set_a_limit(
    memory, kernel, limit, admitted
):
    memory.configure(limit)
    size = int(next(iter(memory.engine.admission.ledger.capacity.nodes.values())).memory / 1.9 // GIB * GIB)
    boxes = [await kernel.create(memory=size) for _ in range(3)]
    with pytest.raises(HostOverloaded):
        await memory.create(memory=size, timeout=0)
    one_more = asyncio.create_task(memory.create(memory=size, timeout=10))
    await asyncio.wait([one_more])
    assert (one_more.exception() is None) == admitted
    for box in boxes:
        box.destroy()
    assert memory.engine.admission.ledger.unused.total() == 0, "their discount ends with them"


async def test_while_memory_is_short_creates_and_commands_wait_and_say_why(memory, kernel):
    first, second = [await kernel.create(held=0) for _ in range(4)][::3]
    assert first.info.node == second.info.node
    kernel.free = 0.1
    await asyncio.sleep(1)
    with pytest.raises(HostOverloaded, match="no free memory"):
        await memory.create(timeout=5)
    assert (await memory.engine.host.why(Selection())).causes[0].cause == "memory_pressure"
    ahead = asyncio.create_task(first.start(StartRequest(command="sleep 3")))
    await asyncio.sleep(0.1)
    result = await memory.exec(second.id, "true", timeout=1)
    assert result.ok and result.timing["memory_pressure"] == pytest.approx(2.9, abs=0.2)
    assert sum(result.timing.values()) == pytest.approx(result.duration)
    await ahead
    create = asyncio.create_task(memory.create())
    await asyncio.sleep(3)
    kernel.free = 0.5
    assert (await create).info.stages["memory_pressure"] > 3


async def test_the_kernels_stalls_on_a_short_host_do_not_count_against_a_time_out(memory, kernel):
    box, kernel.free = await kernel.create(held=0), 0.08
    await asyncio.sleep(1)
    assert (await memory.exec(box.id, "sleep 10", timeout=2)).ok
    kernel.free = 1.0
    await asyncio.sleep(1)
    assert (await memory.exec(box.id, "sleep 10", timeout=2)).timed_out


@pytest.mark.parametrize("small_calls", [0, 1])
async def test_wakes_that_would_not_fit_together_take_turns(memory, kernel, small_calls):
    boxes = [await kernel.create(held=2 * GIB) for _ in range(7)][::3]
    await asyncio.sleep(40)
    for box in boxes * small_calls:
        await memory.exec(box.id, "true")
    kernel.free = 0.17  # five GiB above the level at which all wait
    await asyncio.sleep(1)
    results = await asyncio.gather(*(memory.exec(box.id, "sleep 40") for box in boxes))
    assert [result.duration for result in results] == pytest.approx([40, 40, 80], abs=0.2)


@pytest.fixture
async def parked_pair(kernel):
    """On one NUMA node, which has room to wake either but not both."""
    pair = [await kernel.create(held=2 * GIB) for _ in range(4)][::3]
    await asyncio.sleep(40)
    kernel.free = 0.15  # three GiB above the level at which all wait
    await asyncio.sleep(1)
    return pair


async def read_back(kernel, box, each, times):
    for _ in range(times):
        await asyncio.sleep(10)
        kernel.on_disk[box.info.pid] -= each


async def wait_of(memory, box):
    return (await memory.exec(box.id, "true")).timing.get("memory_pressure", 0)


@pytest.mark.parametrize(("each", "waited"), [(MIB, 60), (2 * MIB, 240), (110 * MIB, 120)])
async def test_a_slow_wake_keeps_room_for_what_it_has_yet_to_read(memory, kernel, parked_pair, each, waited):
    slow, other = parked_pair
    await slow.start(StartRequest(command="sleep 1000"))
    waits = await asyncio.gather(
        wait_of(memory, slow), wait_of(memory, other), read_back(kernel, slow, each, 17)
    )
    assert waits[:2] == pytest.approx([0, waited], abs=0.2)


async def test_a_trickle_does_not_keep_a_turn_for_ever(memory, kernel, parked_pair):
    slow, other = parked_pair
    await slow.start(StartRequest(command="sleep 1000"))
    await read_back(kernel, slow, 2 * MIB, 31)
    assert await wait_of(memory, other) == 0


async def test_a_start_that_fails_gives_its_turn_up(memory, parked_pair):
    first, other = parked_pair
    starting = asyncio.create_task(first.start(StartRequest(command="sleep 1000")))
    await asyncio.sleep(0)
    starting.cancel()
    await asyncio.wait([starting])
    assert starting.cancelled() and await wait_of(memory, other) == 0


async def test_out_of_memory_the_largest_is_lost_and_no_result_says_oom(memory, kernel):
    small, large = await kernel.create(held=GIB), await kernel.create(held=2 * GIB)
    runs = [asyncio.create_task(memory.exec(box.id, "sleep 10")) for box in (small, large)]
    await asyncio.sleep(1)
    memory.engine.leases.ending.add(lambda _: setattr(kernel, "free", 0.5))
    kernel.free = 0.05
    with pytest.raises(SandboxLost, match="ran out of memory") as caught:
        await runs[1]
    assert (caught.value.retryable, caught.value.origin) == (True, "host")
    assert (await runs[0]).ok and memory.counters["lost_for_memory"] == 1


async def test_no_sandbox_is_ended_for_a_shortage_that_it_could_not_mend(memory, kernel):
    box, kernel.free = await kernel.create(held=100 * MIB), 0.02
    assert (await memory.exec(box.id, "sleep 10")).ok
