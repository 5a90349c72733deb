"""As `pooled`, with bubblewrap daemons on this machine."""

import time

from benchmarks.frame import Bench, Report, Row
from benchmarks.images.first_result import first_result
from benchmarks.images.native import socket_of
from benchmarks.images.pooled import PYTHON, VERSIONS, compare
from tests.release.release import ReleaseDaemon
from tests.support.local import LocalDaemon

NATIVE = True

# Long enough for the other daemon's reaping and refill.
_REST = 0.4


def run(bench: Bench) -> Report:
    daemons = dict(zip(VERSIONS, map(bench.enter_context, (LocalDaemon(), ReleaseDaemon())), strict=True))

    def sample(version: str) -> Row:
        time.sleep(_REST)
        return first_result(socket_of(daemons[version]), {}, PYTHON)

    return compare(bench, bench.option("rounds", 40), sample)
