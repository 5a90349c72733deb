"""Group completion time with the gate and without, when several groups begin a turn at once."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from statistics import fmean, quantiles

from benchmarks.frame import Bench, Row
from sandboxd import AsyncClient, AsyncSandbox

_GROUPS, _MEMBERS = 3, 4
_RESAMPLES = 2000
Loop = Callable[[int], str]


def _uneven(chance: random.Random, loop: Loop, count: int, seconds: float) -> str:
    """Sizes with a long tail, and a third of the commands sleep first."""
    line = loop(round(count * min(5, chance.lognormvariate(-0.5, 1))))
    return f"sleep {2 * seconds:.3f}; {line}" if chance.random() < 1 / 3 else line


#: Each gives a command, from a loop's count and the seconds that it takes.
WORKLOADS: dict[str, Callable[[random.Random, Loop, int, float], str]] = {
    "equal": lambda chance, loop, count, seconds: loop(count),
    "uneven": _uneven,
}


async def _burst(turns: Sequence[tuple[int, AsyncSandbox, str]]) -> list[float]:
    """When each group's last result came."""
    began, ended = time.monotonic(), [0.0] * _GROUPS

    async def play(group: int, box: AsyncSandbox, command: str) -> None:
        assert (await box.exec(command)).ok
        ended[group] = time.monotonic() - began

    await asyncio.gather(*(play(*turn) for turn in turns))
    return ended


async def measure(
    bench: Bench, client: AsyncClient, loop: Loop, count: int, seconds: float, pairs: int
) -> Row:
    """Each burst runs twice, with the same commands in the same order. Which way goes first alternates."""
    chance, row = random.Random(0), {name: {"off": [], "on": []} for name in WORKLOADS}
    async with AsyncExitStack() as stack:
        stack.enter_context(bench.overriding({"pool.size": 0}))
        groups = [
            await stack.enter_async_context(client.create_group("python", _MEMBERS)) for _ in range(_GROUPS)
        ]
        boxes = [(number, box) for number, group in enumerate(groups) for box in group]
        await _burst([(*member, "sleep 0") for member in boxes])
        for pair in range(pairs):
            for name, command in WORKLOADS.items():
                turns = [
                    (*member, command(chance, loop, count, seconds))
                    for member in chance.sample(boxes, len(boxes))
                ]
                for way in ("off", "on") if pair % 2 else ("on", "off"):
                    with bench.overriding({"gate.enabled": way == "on"}):
                        row[name][way].append(await _burst(turns))
    return row


def table_rows(row: Row) -> Iterator[list[str]]:
    """Intervals are of 95%, from resampling the pairs."""
    for name in WORKLOADS:
        for what, of_burst in (("mean group", fmean), ("last group", max)):
            pairs = [
                (of_burst(off), of_burst(on))
                for off, on in zip(row[name]["off"], row[name]["on"], strict=True)
            ]
            chance = random.Random(0)
            means = [
                list(map(fmean, zip(*sample, strict=True)))
                for sample in (pairs, *(chance.choices(pairs, k=len(pairs)) for _ in range(_RESAMPLES)))
            ]
            cells = []
            for value, *resampled in zip(*((off, on, on / off) for off, on in means), strict=True):
                low, *_, high = quantiles(resampled, n=40)
                cells.append(f"{value:.2f} ({low:.2f} to {high:.2f})")
            yield [f"{name}, {what}", *cells]
