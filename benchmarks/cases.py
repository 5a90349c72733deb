"""A C++ problem's 50 cases through verl's client, against one compile and 50 runs in one sandbox.

It runs on a bubblewrap daemon of its own, whose template is the python one plus this machine's Debian g++.
"""

import os
import shutil
import subprocess
import tarfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from benchmarks.frame import Bench, Report, Table, Target
from sandboxd import Case, Recipe
from sandboxd.config.languages import all_languages
from tests.support.fronts import variables, verl_client
from tests.support.local import ROOTFS, LocalDaemon

NATIVE = True

_CASES = {f"{n} {n * n}": str(n + n * n) for n in range(50)}
_CODE = "#include <bits/stdc++.h>\nint main() { long a, b; std::cin >> a >> b; std::cout << a + b; }\n"
_ROUNDS = 3
_GOAL = 2.0
_ONLY_DEPENDS = [
    f"--no-{it}" for it in ("recommends", "suggests", "conflicts", "breaks", "replaces", "enhances")
]


def _root_with_compiler(folder: Path) -> Path:
    depends = ["apt-cache", "depends", "--recurse", "--installed", *_ONLY_DEPENDS, "g++"]
    packages = [it for it in subprocess.check_output(depends, text=True).splitlines() if it[0].isalnum()]
    listed = subprocess.run(["dpkg-query", "-L", *packages], capture_output=True, text=True).stdout
    paths = {Path(it).parent.resolve() / Path(it).name for it in listed.splitlines() if it.startswith("/")}
    root = Path(shutil.copy(ROOTFS, folder / "cpp.tar"))
    with tarfile.open(root, "a") as archive:
        present = {Path("/", name) for name in archive.getnames()}
        for path in sorted(paths - present):
            if (
                os.path.lexists(path)
                and path.is_relative_to("/usr")
                and not path.is_relative_to("/usr/share")
            ):
                archive.add(path, f".{path}", recursive=False)
    return root


def run(bench: Bench) -> Report:
    daemon = bench.enter_context(LocalDaemon())
    client, cpp = bench.enter_context(daemon.client()), all_languages({})["cpp"]
    with _root_with_compiler(daemon.folder).open("rb") as root:
        client.build_template("cpp", Recipe(rootfs=client.upload_root(root), memory=1280 << 20))
    check = import_module(f"{verl_client().__name__}.utils").check_correctness

    def in_one_sandbox(code: str) -> int:
        with client.create("cpp") as box:
            box.write(cpp.file, code)
            box.exec(cpp.compile)
            return sum(box.exec(cpp.run, stdin=it).stdout.decode() == _CASES[it] for it in _CASES)

    def through_verl(code: str) -> int:
        tests = {"inputs": [*_CASES], "outputs": [*_CASES.values()]}
        results, _ = check(variables(daemon)["SANDBOX_FUSION_URL"], tests, code, language="cpp")
        return sum(result is True for result in results)

    def through_run_cases(code: str) -> int:
        return client.run_cases(code, [Case(*it) for it in _CASES.items()], language="cpp").passed

    ways: dict[str, Callable[[str], int]] = {
        "one sandbox": in_one_sandbox,
        "verl's client": through_verl,
        "run_cases": through_run_cases,
    }
    in_one_sandbox(_CODE)  # so that no way pays for reading the compiler from disk
    samples = []
    for number in range(_ROUNDS):
        for name, way in ways.items():
            before, began = client.status().counters, time.monotonic()
            passed = way(f"{_CODE}// {name} {number}\n")  # a source that no cache has seen
            seconds, after = time.monotonic() - began, client.status().counters
            counts = {
                it: after[f"run_code_{it}"] - before[f"run_code_{it}"] for it in ("compiles", "deferred")
            }
            samples.append({"way": name, "seconds": seconds, "passed": passed, **counts})
    by_way = {name: [it for it in samples if it["way"] == name] for name in ways}
    median = {name: sorted(it["seconds"] for it in own)[_ROUNDS // 2] for name, own in by_way.items()}
    rows = [
        [
            name,
            f"{median[name]:.2f}",
            *(sum(it[key] for it in own) for key in ("passed", "compiles", "deferred")),
        ]
        for name, own in by_way.items()
    ]
    ratio = median["verl's client"] / median["one sandbox"]
    right = all(it["passed"] == len(_CASES) for it in samples)
    return Report(
        [Table(["way", "median seconds", "cases passed", "daemon's compiles", "504s"], rows)],
        [
            Target(
                f"verl's client within {_GOAL:g} times one sandbox",
                f"{ratio:.2f} times",
                right and ratio <= _GOAL,
            )
        ],
        samples,
    )
