"""More images than the cache holds, on Firecracker, and the time from a cold image to its first command."""

import statistics
import time
from collections.abc import Callable, Sequence

from benchmarks.frame import Bench, Report, Table, Target
from sandboxd import Client
from sandboxd.model.units import format_duration, format_size
from tests.support.host_registry import ADDRESS, host_registry
from tests.support.images import marked
from tests.support.testhost import Host

_IMAGES = 5
_HELD = 2


def run(bench: Bench) -> Report:
    host = Host()
    push = bench.enter_context(host_registry(host))
    references = [push(f"cold:{number}", marked(str(number))) for number in range(_IMAGES)]
    bench.callback(host.configure, "")
    settings = f'[images]\nregistries = ["{ADDRESS}"]\nmemory = "128M"\ndisk = "64M"\n'
    return churn(
        bench,
        bench.client,
        references,
        _HELD,
        lambda more: host.configure(settings + more),
        lambda: int(bench.shell.run("du -sB1 /var/lib/sandboxd/images").split()[0]),
    )


def churn(
    bench: Bench,
    client: Client,
    references: Sequence[str],
    held: int,
    configure: Callable[[str], None],
    measure_disk: Callable[[], int],
) -> Report:
    """Image N must have N in /mark. The first is used again at the end, long after its eviction."""

    def first_command(number: int) -> float:
        began = time.monotonic()
        with client.create(image=references[number], timeout=3600) as box:
            said = box.exec(["cat", "/mark"]).stdout
            took = time.monotonic() - began
        if said != str(number).encode():
            raise AssertionError(f"image {number} has the mark {said!r}")
        return took

    configure("")
    before, budget, rows = client.status().cache_used, 0, []
    try:
        for number in (*range(len(references)), 0):
            was_cold = client.template(references[number]).state == "cold"
            cold, cached = (bench.retrying(first_command, number) for _ in range(2))
            if not budget:
                budget = before + int((held + 0.5) * (client.status().cache_used - before))
                configure(f"cache_size = {budget}")
            rows.append({"was_cold": was_cold, "cold": cold, "cached": cached, "disk": measure_disk()})
    finally:
        for reference in references:
            client.remove_template(reference)
    cold, cached = (statistics.median(row[key] for row in rows) for key in ("cold", "cached"))
    peak, builds = max(row["disk"] for row in rows), sum(row["was_cold"] for row in rows)
    times = map(format_duration, (cold, max(row["cold"] for row in rows), cached))
    return Report(
        [
            Table(
                ["BACKEND", "IMAGES", "HELD", "COLD", "SLOWEST", "CACHED", "RATIO"],
                [[client.status().backend, len(references), held, *times, f"{cold / cached:.1f}"]],
            )
        ],
        [
            Target(
                "every cold create gives the right files", f"{builds} of {len(rows)}", builds == len(rows)
            ),
            Target(f"du stays within {format_size(budget)}", format_size(peak), peak <= budget),
        ],
        rows,
    )
