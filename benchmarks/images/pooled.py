"""The pooled python template on Firecracker, against the first release's."""

from collections.abc import Callable
from statistics import median

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.images.two_versions import TwoVersions
from benchmarks.recycle.ways import spread
from sandboxd.model.units import MIB

PYTHON = ["python3", "-c", "print(6 * 7)"]
VERSIONS = ("sandboxd", "release")
#: The noise between two daemons that are alike.
_NOISE = 1.05


def compare(bench: Bench, rounds: int, sample: Callable[[str], Row]) -> Report:
    def take(version: str) -> Row:
        row = sample(version)
        assert row["said"] == "42\n", row
        return {"version": version, **row}

    # The first of each waits for the build, and warms the caches.
    rows = bench.steps(VERSIONS * (1 + rounds), take)[len(VERSIONS) :]
    lines, targets = [], []
    for key, title, unit, goal in (
        ("seconds", "first Python, ms", 1e-3, "slower"),
        ("pss", "PSS, MiB", MIB, "larger"),
    ):
        ours, theirs = ([row[key] / unit for row in rows if row["version"] == it] for it in VERSIONS)
        ratios = [now / then for now, then in zip(ours, theirs, strict=True)]
        lines.append([title, spread(ours, 1), spread(theirs, 1)])
        targets.append(
            Target(f"no {goal} than the release", f"{spread(ratios)} times", median(ratios) <= _NOISE)
        )
    lines.append(
        ["pool misses", *(sum(not row["hit"] for row in rows if row["version"] == it) for it in VERSIONS)]
    )
    return Report([Table(["FIGURE", "SANDBOXD", "RELEASE"], lines)], targets, rows)


def run(bench: Bench) -> Report:
    host = TwoVersions(bench, "")
    return compare(bench, bench.option("rounds", 15), lambda version: host.first_result(version, {}, PYTHON))
