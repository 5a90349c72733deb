"""The budget for request bodies, and the count of a body's values."""

import asyncio
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.api import budget as budgets
from sandboxd.api.budget import Budget
from sandboxd.api.intake import count_values
from sandboxd.errors import HostOverloaded

_text = st.text('\\",[{]}:aé')
_json = st.recursive(st.none() | st.integers() | _text, lambda it: st.lists(it) | st.dictionaries(_text, it))


def members(value):
    if not isinstance(value, list | dict):
        return 0
    return max(1, len(value)) + sum(map(members, value.values() if isinstance(value, dict) else value))


@given(_json, st.integers(65_500, 65_536))
def test_values_are_counted_whatever_the_strings_hold(value, padding):
    body = [" " * padding, value]
    assert count_values(json.dumps(body).encode(), 1 << 30) == members(body)


def test_counting_stops_soon_after_the_limit():
    assert 1000 < count_values(b"[" + b"0," * 1_000_000, 1000) < 40_000


async def take(share, size):
    if not share.budget.try_take(share, size):
        await share.budget.wait(share, size)


@pytest.mark.parametrize("seed", range(20))
def test_every_body_gets_through_and_together_they_keep_to_the_limit(seed):
    chance, budget, limit, peak = random.Random(seed), Budget(), 1000, 0
    largest = chance.choice([100, 500, 3000])

    async def request():
        nonlocal peak
        with budget.share(limit) as share:
            left = chance.randint(1, largest)
            while left:
                await take(share, piece := min(left, chance.randint(1, 60)))
                left, peak = left - piece, max(peak, budget.held)
                await asyncio.sleep(0)
            budget.settle(share, share.held)
            for _ in range(chance.randint(0, 30)):
                await asyncio.sleep(0)

    async def main():
        tasks = [asyncio.create_task(request()) for _ in range(80)]
        for task in chance.sample(tasks, 20):
            await asyncio.sleep(0)
            task.cancel()
        done, pending = await asyncio.wait(tasks, timeout=30)
        assert not pending and all(task.cancelled() or not task.exception() for task in done)

    asyncio.run(main())
    assert 0 < peak <= max(limit, limit // 2 + largest)
    assert (budget.held, budget.waiting) == (0, 0)


def test_the_line_has_an_end(monkeypatch):
    monkeypatch.setattr(budgets, "MOST_WAITING", 1)

    async def main():
        budget = Budget()
        with budget.share(10) as holder, budget.share(10) as second, budget.share(10) as third:
            budget.settle(holder, 10)
            waiting = asyncio.create_task(take(second, 5))
            await asyncio.sleep(0)
            with pytest.raises(HostOverloaded, match=r"limits\.request_memory"):
                await take(third, 5)
            budget.settle(holder, 0)
            await waiting

    asyncio.run(main())
