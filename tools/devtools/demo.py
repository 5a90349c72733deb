"""Grades HumanEval and sweeps densities, on the daemon that SANDBOXD_URL and SANDBOXD_TOKEN name."""

import json
import os
import re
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
SWEEP = "--densities 1,2,4,8 --mode barrier --samples 8 --rounds 1 --repeats 1 --host-price 1 --gpu-price 100"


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


def main() -> int:
    if not (BIN / "labsweep").exists():
        raise ToolError(f"there is no {BIN / 'labsweep'}; run `make demo`")
    fetched = subprocess.run([CHECKOUT / "tools/humaneval"], stdout=subprocess.PIPE, text=True)
    if fetched.returncode:
        raise ToolError("could not fetch HumanEval; its message is above")
    tasks, out = fetched.stdout.strip(), CHECKOUT / time.strftime("results/demo-%Y%m%d-%H%M%S")
    out.mkdir(parents=True)
    stages = Stages()

    stages.run(
        "1/3 Grading 164 reference solutions and 4 bad ones, each in a fresh sandbox",
        *(VENV_PYTHON, CHECKOUT / "examples/grade_humaneval.py", tasks, out / "verdicts.jsonl"),
    )
    with (out / "summary.txt").open("w") as summary:
        stages.run(
            "2/3 Running some of them as training steps, at four densities (the prices are examples)",
            BIN / "labsweep",
            *("run", "--tasks", tasks, *SWEEP.split(), "--out", str(out)),
            stdout=summary,
        )
    table, advice = re.split(r"(?m)^(?=Recommended:|No density)", (out / "summary.txt").read_text())
    print(table, end="")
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
    print(f"\n{advice}", end="")
    return 0
