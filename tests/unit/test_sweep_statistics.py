import itertools
import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.sweep.analysis.statistics import doubt_factor, mean_slowest, percentiles, round_table
from sandboxd.sweep.analysis.step_model import predict_step, steps_of_parts
from sandboxd.sweep.plan import Training


def harmonic(n):
    return sum(1 / k for k in range(1, n + 1))


def exponentials(*shape):
    return np.random.default_rng(1).exponential(size=shape)


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=120), st.integers(1, 9), st.sampled_from([50, 99]))
def test_a_percentile_is_the_nearest_rank_and_within_its_interval(values, width, percent):
    rounds = np.arange(len(values)) // width
    (found,) = percentiles(np.array(values), rounds, rounds // 3, (percent,))
    assert found.value == min(v for v in values if 100 * sum(w <= v for w in values) >= percent * len(values))
    assert found.low <= found.value <= found.high


@pytest.mark.parametrize(("percent", "shared"), [(50, 0), (99, 0), (50, 0.8), (90, 0.8)])
def test_intervals_cover_the_truth_even_when_rounds_share_their_luck(percent, shared):
    random, rounds = np.random.default_rng(2), np.arange(800) // 16
    truth = {50: 0, 90: 1.2816, 99: 2.3263}[percent]
    covered = 0
    for _ in range(200):
        values = shared * random.normal(size=50)[rounds] + math.sqrt(1 - shared**2) * random.normal(size=800)
        (found,) = percentiles(values, rounds, rounds * 0, (percent,))
        covered += found.low <= truth <= found.high
        assert found.high - found.low < 3
    assert covered >= 180


def test_too_few_samples_do_not_bound_a_p99():
    assert percentiles(exponentials(50), np.arange(50), np.zeros(50, int), (99,))[0].high == math.inf


@pytest.mark.parametrize("group", range(1, 8))
def test_the_mean_slowest_equals_enumeration(group):
    table = np.sort(exponentials(4, 3), axis=1)
    whole, rest = divmod(group, 3)
    parts = [part for row in table for part in itertools.combinations(row, rest)]
    groups = itertools.product(*[table] * whole, parts)
    assert mean_slowest(table, group) == pytest.approx(np.mean([max(itertools.chain(*g)) for g in groups]))


def test_rounds_of_odd_sizes_keep_their_own_samples_and_their_slowest():
    values = np.array([3.0, 1, 2, 12, 11, 24, 21, 22, 23, 31, 33, 32])
    table = values[round_table(values, (values // 10).astype(int))]
    assert table.tolist() == [[1, 2, 3], [11, 12, 12], [22, 23, 24], [31, 32, 33]]


@pytest.mark.parametrize("density", [1, 24, 256, 1000])
def test_steps_match_the_mean_maximum_of_exponentials(density):
    rounds = exponentials(1_000_000 // density, density, 1)

    def seconds(**training):
        return predict_step(rounds, density, Training(batch_size=32, group_size=8, **training)).seconds

    assert seconds(trainer="sync") == pytest.approx(harmonic(256), rel=0.02)
    assert seconds(trainer="async") == pytest.approx(harmonic(8), rel=0.02)
    assert seconds(trainer="turn", turns=3) == pytest.approx(3 * harmonic(256), rel=0.02)
    # Two turns in a row are Erlang's distribution.
    x = np.arange(0, 40, 0.001)
    erlang = np.sum(1 - (1 - np.exp(-x) * (1 + x)) ** 256) * 0.001
    assert seconds(trainer="sync", turns=2) == pytest.approx(erlang, rel=0.02)


def test_slowness_that_a_round_shares_is_not_amplified():
    rounds = np.ones((100, 64, 1))
    rounds[0] = 11
    step = predict_step(rounds, 64, Training(batch_size=8, group_size=8))
    assert (step.seconds, step.amplification) == pytest.approx((1.1, 1))


def test_measured_turns_stay_with_their_rollout():
    rounds = np.array([[[1.0, 3], [3, 1]]])
    two = {"batch_size": 1, "group_size": 2}
    assert predict_step(rounds, 2, Training(trainer="sync", **two)).seconds == pytest.approx(4)
    assert predict_step(rounds, 2, Training(trainer="turn", **two)).seconds == pytest.approx(6)


def test_stragglers_speed_up_as_a_shared_host_empties():
    """Eight rollouts share one CPU, so a step lasts as long as their work adds up to."""
    work = exponentials(500, 8, 1)
    step = predict_step(work * 8, 8, Training(batch_size=1, group_size=8), lambda running: running / 8)
    assert step.seconds == pytest.approx(work.sum(axis=1).mean())


def test_a_step_costs_its_hosts_and_its_waiting_gpus():
    step = predict_step(np.full((3, 100, 1), 36.0), 100, Training(host_price=10, gpu_price=70))
    assert (step.hosts, step.steps_per_hour, step.cost) == pytest.approx((3, 100, 1))


@pytest.mark.parametrize("trainer", ["sync", "turn", "async"])
@pytest.mark.parametrize("pace", [None, np.ones_like])
@pytest.mark.parametrize(("hosts", "waves"), [(1, 64), (4, 16), (64, 1), (100, 1)])
def test_too_few_hosts_run_in_waves_and_all_are_paid_for(trainer, pace, hosts, waves):
    training = Training(trainer=trainer, hosts=hosts, host_price=3600)
    step = predict_step(np.ones((3, 4, 2)), 4, training, pace, effort=0.01)
    assert (step.hosts, step.seconds, step.cost) == pytest.approx((hosts, 2 * waves, 2 * waves * hosts))


def test_a_host_that_is_kept_full_starts_the_next_rollout_when_one_ends():
    rounds, training = exponentials(20_000, 8, 1), Training(batch_size=5, hosts=1)
    assert predict_step(rounds, 8, training).seconds == pytest.approx(5 * harmonic(8), rel=0.02)
    queued = predict_step(rounds, 8, training, np.ones_like).seconds
    assert queued == pytest.approx(32 / 8 + harmonic(8), rel=0.02)


def test_a_part_filled_barrier_host_is_as_quick_as_that_density_was():
    training = Training(batch_size=1, group_size=4, hosts=2)
    step = predict_step(np.full((3, 8, 1), 8.0), 8, training, lambda running: running / 8, kept_full=False)
    assert step.seconds == pytest.approx(2)


def test_a_steps_interval_covers_the_truth_when_repeats_drift():
    random, training = np.random.default_rng(3), Training(batch_size=1)
    predict, covered, doubts = partial(predict_step, density=8), 0, []
    for _ in range(60):
        rounds = random.exponential(size=(60, 8, 1)) * random.lognormal(0, 0.05, 3).repeat(20)[:, None, None]
        doubts.append(doubt_factor(steps_of_parts(predict, rounds, 3, training)))
        ratio = predict_step(rounds, 8, training, effort=0.01).seconds / harmonic(8)
        covered += 1 / doubts[-1] <= ratio <= doubts[-1]
    assert covered >= 54 and np.median(doubts) < 1.5
