"""Grades HumanEval and sweeps densities, on the daemon that SANDBOXD_URL and SANDBOXD_TOKEN name."""

import csv
import json
import os
import shlex
import subprocess
import time
from pathlib import Path
from typing import IO

from .errors import ToolError, say
from .lockup import HostLost, check_alive
from .paths import CHECKOUT, VENV_PYTHON

BIN = VENV_PYTHON.parent
TESTHOST = CHECKOUT / "tools/testhost"
REBOOTS = 2
# Think time gives the cost a minimum. The densities lie far apart, so that a few samples find it, and
# --auto then takes enough there alone.
SWEEP = (
    "--auto --densities 1,2,8,20 --think 2s --mode barrier --samples 6 --rounds 1 --warmup 0 --repeats 1 "
    "--host-price 11 --gpu-price 98"
)


def _testhost_variables() -> dict[str, str]:
    exports = subprocess.run([TESTHOST, "env"], capture_output=True, text=True).stdout
    return dict(word.split("=", 1) for word in shlex.split(exports) if "=" in word)


class Stages:
    """The emulator can take the whole test host down. Then it is booted again, and the stage goes on."""

    def __init__(self) -> None:
        self.reboots = 0
        url = os.environ.get("SANDBOXD_URL")
        self._on_testhost = url is not None and url == _testhost_variables().get("SANDBOXD_URL")

    def run(self, title: str, *argv: str | Path, stdout: IO[str] | None = None) -> None:
        print(f"\n== {title}", flush=True)
        while True:
            try:
                if status := self._watch(argv, stdout):
                    raise ToolError(f"{Path(argv[0]).name} ended with status {status}; its message is above")
                return
            except HostLost:
                if self.reboots == REBOOTS:
                    raise
                self.reboots += 1
                say("the emulated test host has crashed; booting it again, to go on from here")
                if subprocess.run([TESTHOST, "up"]).returncode:
                    raise
                os.environ.update(_testhost_variables())

    def _watch(self, argv: tuple[str | Path, ...], stdout: IO[str] | None) -> int:
        with subprocess.Popen(argv, stdout=stdout) as process:
            try:
                while True:
                    ended = process.poll() is not None
                    if self._on_testhost and process.returncode != 0:
                        check_alive()
                    if ended:
                        return process.returncode
                    time.sleep(0.5)
            except HostLost:
                process.kill()
                raise


def _note_passes(out: Path) -> int:
    """The solutions that passed in the sweep need not be graded again."""
    with (out / "samples.csv").open(newline="") as samples:
        rows = list(csv.DictReader(samples))
    passed = {row["task"] for row in rows} - {row["task"] for row in rows if row["verdict"] != "pass"}
    lines = (json.dumps({"task_id": task, "verdict": "pass"}) + "\n" for task in sorted(passed))
    (out / "verdicts.jsonl").write_text("".join(lines))
    return len(passed)


def main() -> int:
    if not (BIN / "labsweep").exists():
        raise ToolError(f"there is no {BIN / 'labsweep'}; run `make demo`")
    fetched = subprocess.run([CHECKOUT / "tools/humaneval"], stdout=subprocess.PIPE, text=True)
    if fetched.returncode:
        raise ToolError("could not fetch HumanEval; its message is above")
    tasks, out = fetched.stdout.strip(), CHECKOUT / time.strftime("results/demo-%Y%m%d-%H%M%S")
    out.mkdir(parents=True)
    stages = Stages()

    with (out / "summary.txt").open("w") as summary:
        stages.run(
            "1/3 Running HumanEval's reference solutions as training steps, to find the cheapest density",
            BIN / "labsweep",
            *("run", "--tasks", tasks, *SWEEP.split(), "--out", str(out)),
            stdout=summary,
        )
    stages.run(
        f"2/3 {_note_passes(out)} of the 164 passed there. Grading the rest and 4 bad ones",
        *(VENV_PYTHON, CHECKOUT / "examples/grade_humaneval.py", tasks, out / "verdicts.jsonl"),
    )
    densest = max(json.loads((out / "run.json").read_text())["passes"], key=lambda done: done["density"])
    try:
        stages.run(
            f"3/3 Where the step of {densest['density']} rollouts spent its time",
            *(BIN / "sandboxctl", "why", "--rollouts", "--label", f"labsweep.cell={densest['label']}"),
            *("--label", "labsweep.round=1"),
        )
    except ToolError:
        if not stages.reboots:
            raise
        say("that step's history went with the test host")
    if stages.reboots:
        print(f"\nCrashes of the emulated test host: {stages.reboots}.")
    print("\n== The cost of a step at each density (the prices are examples)")
    print((out / "summary.txt").read_text(), end="")
    return 0
