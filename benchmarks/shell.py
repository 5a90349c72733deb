"""A root shell that stays open on the host under test: a new one for each command would disturb it."""

import os
import secrets
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Self

from sandboxd import HostError

_TESTHOST = Path(__file__).parents[1] / "tools/testhost"


def _root_shell() -> list[str | Path]:
    if os.environ.get("SANDBOXD_URL", "").startswith("http"):
        return [_TESTHOST, "run", "--", "sh"]
    if os.geteuid():
        raise HostError("benchmarks of this machine's own daemon need root", "run `sudo make bench`")
    return ["sh"]


class Shell:
    def __init__(self) -> None:
        self._end = secrets.token_hex(8)
        # In its own session it outlives Ctrl-C, and can still undo an injection.
        self._process = subprocess.Popen(
            _root_shell(),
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

    def write(self, path: str, text: str) -> None:
        # Not through this shell, which reads its input a byte at a time.
        subprocess.run([*_root_shell(), "-c", 'cat >"$0"', path], input=text.encode(), check=True)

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
                raise HostError(f"`{script}` failed on the host: {text.strip()}")
        raise HostError("the host's shell has ended", "run `tools/testhost up`")
