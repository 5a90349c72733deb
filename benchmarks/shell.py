"""A root shell that stays open in the test host: a new one for each command would disturb the measurement."""

import secrets
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Self

from sandboxd import HostError

_TESTHOST = Path(__file__).parents[1] / "tools/testhost"


class Shell:
    def __init__(self) -> None:
        self._end = secrets.token_hex(8)
        # In its own session it outlives Ctrl-C, and can still undo an injection.
        self._process = subprocess.Popen(
            [_TESTHOST, "run", "--", "sh"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError):
            self._process.communicate()

    def run(self, script: str) -> str:
        """Its output. The first command that fails raises."""
        assert self._process.stdin and self._process.stdout
        self._process.stdin.write(f"(set -e\n{script}\n) </dev/null 2>&1; echo {self._end} $?\n")
        self._process.stdin.flush()
        text = ""
        for line in self._process.stdout:
            last, ended, status = line.partition(self._end)
            text += last
            if ended and int(status) == 0:
                return text.strip()
            if ended:
                raise HostError(f"`{script}` failed in the test host: {text.strip()}")
        raise HostError("the test host's shell has ended", "run `tools/testhost up`")
