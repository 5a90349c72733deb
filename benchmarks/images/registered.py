"""Start-up, a create and `status`, with 100 registered images and with 100,000."""

import time
from collections.abc import Callable
from statistics import median

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.images.first_result import first_result
from benchmarks.images.native import image_daemon, socket_of
from benchmarks.images.tasks import READ_MARK
from benchmarks.recycle.ways import spread
from sandboxd import Recipe
from sandboxd.model.template import MAX_BATCH
from tests.support.images import marked
from tests.support.local import LocalDaemon
from tests.support.registry import Registry

NATIVE = True

_FEW, _REPEATS = 100, 15
#: Above the noise between two daemons that are alike.
_AS_QUICK = 1.25
_FIGURES = ("start-up", "first create", "create", "status")


def _timed(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def run(bench: Bench) -> Report:
    registry, counts = bench.enter_context(Registry()), (_FEW, bench.option("images", 100_000))
    rounds = min(bench.option("rounds", 9), _FEW)
    for number in range(rounds):
        registry.push(f"task:{number}", marked(str(number)))
    daemons = [bench.enter_context(image_daemon(registry)) for _ in counts]
    clients = {daemon: bench.enter_context(daemon.client()) for daemon in daemons}
    for count, client in zip(counts, clients.values(), strict=True):
        for first in range(0, count, MAX_BATCH):
            numbers = range(first, min(first + MAX_BATCH, count))
            client.import_templates(
                {f"task-{it}": Recipe(image=f"{registry.address}/task:{it}", pool=0) for it in numbers}
            )

    def take(number: int) -> Row:
        """The two daemons take turns, request by request."""

        def start(daemon: LocalDaemon) -> float:
            daemon.stop()
            return _timed(lambda: daemon.start(wait_for_template=False))

        def create(daemon: LocalDaemon) -> float:
            row = first_result(socket_of(daemon), {"template": f"task-{number}"}, READ_MARK)
            assert row["said"] == str(number)
            return float(row["seconds"])

        def in_turns(measure: Callable[[LocalDaemon], float], repeats: int) -> list[float]:
            order = daemons[:: -1 if number % 2 else 1]
            turns = [{daemon: measure(daemon) for daemon in order} for _ in range(repeats)]
            return [1e3 * median(turn[daemon] for turn in turns) for daemon in daemons]

        return {
            "start-up": in_turns(start, 1),
            "first create": in_turns(create, 1),
            "create": in_turns(create, _REPEATS),
            "status": in_turns(lambda daemon: _timed(clients[daemon].status), 4 * _REPEATS),
        }

    rows = bench.steps(range(rounds), take)
    lines, targets = [], []
    for figure in _FIGURES:
        few, many = zip(*(row[figure] for row in rows), strict=True)
        ratios = [more / less for less, more in zip(few, many, strict=True)]
        lines.append([figure, spread(few, 1), spread(many, 1)])
        targets.append(
            Target(f"{figure} is as quick", f"{spread(ratios)} times", median(ratios) <= _AS_QUICK)
        )
    return Report([Table(["MS", *(f"{count:,} IMAGES" for count in counts)], lines)], targets, rows)
