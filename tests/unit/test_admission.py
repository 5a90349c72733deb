import asyncio

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.config import parse_config
from sandboxd.engine.admission.ledger import Capacity, Ledger, Left, Need, host_capacity
from sandboxd.engine.admission.queue import Admission
from sandboxd.errors import HostOverloaded, LimitExceeded
from sandboxd.model.topology import Node, Topology
from sandboxd.model.units import GIB, MIB, TIB

SMALL = Need("small", 1, 256 * MIB, GIB)
LARGE = Need("large", 8, 16 * GIB, 50 * GIB)


def capacity(nodes=3, cores=32, memory=128 * GIB, store=4 * TIB, reserves=None, **config):
    layout = [
        Node(
            id=node,
            cores=tuple((node * cores + core, 1000 + node * cores + core) for core in range(cores)),
            memory=memory,
            memory_node=node,
        )
        for node in range(nodes)
    ]
    made = host_capacity(parse_config(config), Topology(nodes=tuple(layout)), store)
    return Capacity(made.density, made.disk, made.nodes, reserves or {})


@pytest.mark.parametrize(
    ("host", "need", "expected"),
    [
        (capacity(memory=TIB), SMALL, (192 * 16, "density")),
        (capacity(density=100), SMALL, (100, "density")),
        (capacity(), SMALL, (3 * 768, "memory")),
        (capacity(memory=8 * TIB), LARGE, (192 * 2, "vcpus")),
        (capacity(store=10 * GIB), LARGE, (10, "disk")),
        (capacity(placement="core"), SMALL, (96, "seats")),
        (capacity(density=100, reserves={"large": 0.25}), SMALL, (75, "reserve")),
    ],
)
def test_the_ceiling_names_what_binds(host, need, expected):
    assert Ledger(host).ceiling(need) == expected


@given(
    st.lists(st.tuples(st.sampled_from([SMALL, LARGE]), st.integers(1, 40), st.integers(0, 30)), max_size=25)
)
def test_nothing_is_ever_overbooked_and_all_comes_back(steps):
    host = capacity(placement="two-per-core", memory=32 * GIB, density=150)
    ledger, held = Ledger(host), []
    for need, count, returns in steps:
        room, before = ledger.room(need)[0], ledger.leased()
        grants = ledger.take(need, count, {}) or []
        assert len(grants) == (count if count <= room else 0) == ledger.leased() - before
        held += grants
        seats = [(grant.node, seat) for grant in held for seat in grant.seats]
        assert len(set(seats)) == len(seats) == sum(grant.need.vcpus for grant in held)
        for node, limits in host.nodes.items():
            assert sum(grant.need.memory for grant in held if grant.node == node) <= limits.memory
        assert len(held) <= 150
        for _ in range(min(returns, len(held))):
            ledger.give_back(held.pop(0))
    for grant in held:
        ledger.give_back(grant)
    assert ledger.room(LARGE) == Ledger(host).room(LARGE) and ledger.leased() == 0


def test_warm_nodes_go_first_until_they_are_much_fuller():
    ledger = Ledger(capacity(nodes=2))
    nodes = [grant.node for grant in ledger.take(SMALL, 100, {1: 1000})]
    assert nodes[:32] == [1] * 32 and nodes.count(0) > 30


async def queued(admission, need, count=1, timeout=60):
    task = asyncio.create_task(admission.admit(need, count, timeout, 100))
    await asyncio.sleep(0)
    return task


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_a_group_keeps_its_place_and_gets_all_at_once():
    admission = Admission(capacity(density=4), lambda _: {})
    held = await admission.admit(SMALL, 3, 0, 100)
    group, single = await queued(admission, SMALL, 3), await queued(admission, SMALL)
    admission.release(held.pop())
    await settle()
    assert not group.done() and not single.done(), "there is room for the single one, but it is behind"
    assert (admission.queued, admission.ledger.leased()) == (4, 2)
    admission.release(held.pop())
    assert len(await group) == 3 and not single.done()
    admission.release(held.pop())
    assert len(await single) == 1


async def test_a_waiter_that_leaves_unblocks_the_rest():
    admission = Admission(capacity(density=2), lambda _: {})
    await admission.admit(SMALL, 1, 0, 100)
    timed_out, cancelled = await queued(admission, SMALL, 2, 0.01), await queued(admission, SMALL, 2)
    single = await queued(admission, SMALL)
    cancelled.cancel()
    with pytest.raises(HostOverloaded, match="no room within"):
        await timed_out
    await single
    assert (admission.queued, admission.ledger.leased()) == (0, 2)


async def test_a_grant_that_nobody_collects_is_given_back():
    admission = Admission(capacity(density=1), lambda _: {})
    (grant,) = await admission.admit(SMALL, 1, 0, 100)
    waiter = await queued(admission, SMALL)
    admission.release(grant)
    waiter.cancel()
    await settle()
    assert admission.ledger.leased() == 0


async def test_a_full_queue_and_an_impossible_group_are_refused_at_once():
    admission = Admission(capacity(density=2), lambda _: {})
    await admission.admit(SMALL, 2, 0, 100)
    with pytest.raises(HostOverloaded, match=r"limits\.queue"):
        await admission.admit(SMALL, 2, 3600, 1)
    with pytest.raises(LimitExceeded, match="at most 2"):
        await admission.admit(SMALL, 3, 3600, 100)
    waiter = await queued(admission, SMALL, 2)
    admission.resize(capacity(density=1))
    with pytest.raises(LimitExceeded):
        await waiter


async def test_a_reserve_is_there_for_its_template_past_the_queue():
    admission = Admission(capacity(density=8, reserves={"large": 0.25}), lambda _: {})
    await admission.admit(SMALL, 6, 0, 100)
    blocked = await queued(admission, SMALL)
    grants = await admission.admit(LARGE, 2, 0, 100)
    third = await queued(admission, LARGE)
    admission.release(grants[0])
    await third
    assert not blocked.done()
    blocked.cancel()


def test_under_moving_limits_a_group_is_spread_over_the_nodes_with_room():
    ledger = Ledger(capacity(density="auto"))
    ledger.limits = {0: 100, 1: 0, 2: 0}
    assert ledger.take(SMALL, 101, {}) is None and ledger.take(SMALL, 90, {})
    ledger.limits = {0: 100, 1: 50, 2: 2}
    assert sorted(grant.node for grant in ledger.take(SMALL, 10, {1: 32})) == [0] * 4 + [1] * 4 + [2] * 2
    assert ledger.ceiling(SMALL)[0] > ledger.density == 152


NEEDS = st.builds(
    Need, st.just("sized"), st.integers(1, 32), st.integers(MIB, 64 * GIB), st.integers(MIB, 200 * GIB)
)


@given(
    st.sampled_from([{}, {"density": 40}, {"placement": "core"}, {"reserves": {"large": 0.25}}]),
    st.sampled_from([{}, {0: 5, 1: 9, 2: 0}]),
    st.lists(st.tuples(st.sampled_from([SMALL, LARGE]) | NEEDS, st.integers(1, 9)), max_size=6),
    NEEDS,
)
def test_another_host_can_work_out_the_room_for_any_size(config, limits, leased, need):
    ledger = Ledger(capacity(store=100 * GIB, **config))
    ledger.limits = limits
    for earlier, count in leased:
        ledger.take(earlier, count, {})
    told = msgspec.json.decode(msgspec.json.encode(ledger.left()), type=Left)
    assert told.room(need) == ledger.room(need)[0]
