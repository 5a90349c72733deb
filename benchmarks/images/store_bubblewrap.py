"""Many images on one base, each used twice: the disk that they take, and their times to a first result."""

import subprocess

from benchmarks.frame import Bench, Report, Table
from benchmarks.images.native import image_daemon, use_image
from benchmarks.images.tasks import base_layer, store_target, task_image
from benchmarks.recycle.ways import spread
from tests.support.registry import Registry

NATIVE = True


def run(bench: Bench) -> Report:
    base, registry = base_layer(bench.option("base_mb", 150)), bench.enter_context(Registry())
    images = [task_image(base, str(number)) for number in range(bench.option("images", 200))]
    references = [registry.push(f"task:{number}", image) for number, image in enumerate(images)]
    daemon = bench.enter_context(image_daemon(registry))

    def used() -> int:
        return int(subprocess.check_output(["du", "-sB1", "--exclude=jails", daemon.store]).split()[0])

    before = used()
    first, again = ([use_image(daemon, reference) for reference in references] for _ in range(2))
    cases = {"never used, base there": first[1:], "all layers there": again}
    lines = [[case, spread([1e3 * row["seconds"] for row in rows], 0)] for case, rows in cases.items()]
    return Report(
        [Table(["IMAGE", "TO FIRST RESULT MS"], lines)],
        [store_target(used() - before, images)],
        first + again,
    )
