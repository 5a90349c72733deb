"""Images on one base, on Firecracker: the disk that they take, and their times to a first result."""

from statistics import median

from benchmarks.frame import Bench, Report, Row, Table, Target
from benchmarks.images.tasks import READ_MARK, base_layer, store_target, task_image
from benchmarks.images.two_versions import FOLDER, RELEASE_STORE, TwoVersions
from benchmarks.recycle.ways import BARE, STORE, Script, Snapshot, spread
from sandboxd import Recipe
from sandboxd.model.recording import Turn
from tests.support.images import marked

_SETTINGS = 'images.memory = "256M"\nimages.disk = "2G"\n'
_NEW, _NEW_THEN, _THERE = "never used, base there", "never used, in the release", "all layers there"
_RESTORED = "its own snapshot, restored bare"


def run(bench: Bench) -> Report:
    base, count = base_layer(bench.option("base_mb", 150)), bench.option("images", 20)
    images = {f"task:{number}": task_image(base, str(number)) for number in range(count)}
    host = TwoVersions(bench, _SETTINGS, {"tiny:tiny": marked("tiny"), **images})

    def use(version: str, name: str) -> Row:
        if version == "sandboxd" and name not in used:
            used.add(name)
            bench.callback(bench.client.remove_template, f"{host.registry}/{name}")
        row = host.first_result(version, {"image": f"{host.registry}/{name}"}, READ_MARK)
        assert row["said"] == name.partition(":")[2], row
        return row

    def store() -> int:
        return int(bench.shell.run(f"du -sB1 --exclude=jails --exclude={FOLDER} {STORE}").split()[0])

    def restore_bare() -> Row:
        """The release's snapshot, which has the fewest devices. The first restore warms the caches."""
        image = bench.shell.run(f"ls -dt {RELEASE_STORE}/images/* | head -n 1")
        bench.shell.run(f"cd {image}; [ -e memory.node0 ] || ln memory memory.node0")
        snapshot = Snapshot(RELEASE_STORE, image, "root.ext4", f"{image}/root.ext4", Recipe(workdir="/"))
        rows = script.run(BARE, snapshot, [Turn(command=READ_MARK)] * 2, 1)
        return {"seconds": rows[-1]["result"]}

    def take(step: tuple[str, str]) -> Row:
        case, name = step
        row = (
            restore_bare() if case == _RESTORED else use("release" if case == _NEW_THEN else "sandboxd", name)
        )
        assert case != _THERE or "mount" in row["stages"], f"it has a snapshot of its own: {row}"
        return {"case": case, **row}

    used: set[str] = set()
    script = Script(bench)
    # This boots the one blank snapshot of the size, which no image pays for.
    use("sandboxd", "tiny:tiny")
    before, (first, *rest) = store(), images
    use("sandboxd", first)
    # The release takes minutes for each image, so its few are spread among today's.
    every, plan = max(1, len(rest) // bench.option("release_images", 3)), []
    for number, name in enumerate(rest, 1):
        plan += [(_NEW, name), *([(_NEW_THEN, name)] if number % every == 0 else [])]
    plan += [(case, name) for name in rest[: bench.option("rounds", 7)] for case in (_THERE, _RESTORED)]
    rows = bench.steps(plan, take)

    seconds = {
        it: [row["seconds"] for row in rows if row["case"] == it]
        for it in (_NEW, _NEW_THEN, _THERE, _RESTORED)
    }
    gain, lead = (
        median(seconds[a]) / median(seconds[b]) for a, b in ((_NEW_THEN, _NEW), (_RESTORED, _THERE))
    )
    targets = [
        store_target(store() - before, [*images.values()]),
        Target("a never-used image 10 times sooner than in the release", f"{gain:.1f} times", gain >= 10),
        Target("with its layers there, sooner than a bare restore", f"{lead:.2f} times", lead > 1),
    ]
    lines = [[case, len(values), spread(values)] for case, values in seconds.items()]
    return Report([Table(["IMAGE", "RUNS", "TO FIRST RESULT S"], lines)], targets, rows)
