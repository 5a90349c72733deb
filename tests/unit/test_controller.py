"""The controller alone, and in a simulated host of 192 CPUs. Its benchmark tries more workloads."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.config import parse_config
from sandboxd.engine.density.controller import Goal, Reading, State, slowdown_of, step, tally
from sandboxd.errors import ConfigError
from tests.support.simulated_host import SimulatedHost, Work

GOAL = Goal(slowdown=2.0, cpus=64, floor=16, ceiling=4096)
IDLE, HEAVY = Work(cpu=3, think=20), Work(cpu=4, think=1)


def reading(leased=100, slowdown=1.0, commands=200, **more):
    fields = {"seconds": 1.0, "wanted": True, "busy": 0.3, **more}
    return Reading(leased=leased, slowdowns=tally([slowdown] * commands), **fields)


def after(seconds, one, limit=100):
    state = State(limit)
    for _ in range(seconds):
        state = step(state, one, GOAL)
    return state


def test_it_settles_close_under_the_cliff_amid_bursts_barriers_and_sleepers():
    work = Work(cpu=3, think=15, sleep=2, tail=0.8, group=8, barrier=True, bunched=0.2, period=30)
    host = SimulatedHost(work).run(700)
    limits = [limit for at, limit in host.limits if at >= 400]
    assert host.p99(400) <= 1.2 * 2
    assert max(limits) <= 1.25 * min(limits), "it oscillates"
    assert SimulatedHost(work, density=round(1.25 * min(limits))).run(250).p99(100) > 2


def test_it_follows_a_workload_there_and_back():
    host = SimulatedHost(lambda now: HEAVY if 300 <= now < 800 else IDLE).run(1200)
    for since, until, work in ((200, 300, IDLE), (700, 800, HEAVY), (1100, 1200, IDLE)):
        assert host.p99(since, until) <= 1.2 * 2
        assert host.rate(since, until) >= 0.85 * 192 / work.cpu, "the CPUs could do no more than this"


def test_a_group_far_above_the_limit_gets_in_and_so_do_those_behind_it():
    host = SimulatedHost(HEAVY).run(60)
    assert host.limits[-1][1] < 400
    host.ask(1000)
    sizes = [size for at, (size, _) in host.run(600).admitted if at > 60]
    assert len(list(itertools.dropwhile(lambda size: size != 1000, sizes))) > 100


def test_sandboxes_that_wait_for_unadmitted_ones_are_let_out():
    state = State(100, wary=True)
    for _ in range(200):
        state = step(state, reading(state.limit, commands=0, busy=0.01), GOAL)
    assert state.limit > 1000


def test_time_that_a_command_spends_itself_is_no_slowdown():
    assert slowdown_of(600, 0) == 1
    assert slowdown_of(3, 2) == 3
    assert slowdown_of(0.004, 0.003) < 1.1


def test_it_rises_only_for_creates_that_wait():
    assert after(30, reading(wanted=False)).limit == 100 < after(30, reading()).limit


def test_cuts_do_not_pile_up_while_leases_last():
    crowded = reading(200, slowdown=3, busy=1.0, lost=128)
    assert GOAL.floor < after(100, crowded, 200).limit == after(1, crowded, 200).limit < 200


def test_a_small_node_just_over_its_target_gives_up_one_sandbox():
    state, goal = State(5), Goal(slowdown=3.0, cpus=2, floor=1, ceiling=128)
    for _ in range(10):
        state = step(state, reading(5, slowdown=3.1, busy=1.0, lost=2.5), goal)
    assert state.limit == 4


def test_one_unlucky_command_changes_nothing():
    assert after(1, reading(slowdown=50, commands=1)).limit == 100


def test_memory_pressure_holds_the_limit_and_then_lowers_it():
    assert after(30, reading(memory_stall=0.05)).limit == after(30, reading(memory_spare=0.01)).limit == 100
    cut = after(30, reading(memory_stall=0.3))
    assert (cut.limit, cut.reason) == (90, "tasks waited for memory 30% of the time")


readings = st.builds(
    Reading,
    seconds=st.floats(0.5, 100),
    leased=st.integers(0, 10_000),
    wanted=st.booleans(),
    busy=st.floats(0, 1),
    slowdowns=st.lists(st.floats(1, 1e6), max_size=40).map(tally),
    lost=st.floats(0, 1e6),
    memory_stall=st.sampled_from([0, 0, 0.5]),
)


@given(st.integers(1, 10_000), st.lists(readings, min_size=1, max_size=12))
def test_any_readings_keep_it_between_floor_and_ceiling(start, history):
    state = State(start)
    for one in history:
        state = step(state, one, GOAL)
        assert GOAL.floor <= state.limit <= GOAL.ceiling and state.reason


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"density": "Auto"}, '"auto"'),
        ({"density": True}, "whole number"),
        ({"auto_density": {"slowdown": 1}}, "from 1.05"),
        ({"auto_density": {"floor": 9, "ceiling": 8}}, "above its ceiling"),
    ],
)
def test_bad_settings_are_named(table, words):
    with pytest.raises(ConfigError, match=words):
        parse_config(table)
