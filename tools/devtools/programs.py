"""The one way that build steps start programs."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

from .errors import ToolError, tail


def run(*argv: str | Path, doing: str, env: Mapping[str, str] | None = None) -> str:
    """Returns what the program printed. `doing` completes "could not ..."."""
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **(env or {})},
            text=True,
            errors="replace",
        )
    except FileNotFoundError:
        raise ToolError(f"could not {doing}: {argv[0]} is missing; run tools/deps") from None
    if done.returncode:
        raise ToolError(
            f"could not {doing} (exit status {done.returncode}); fix the cause shown above and try again",
            tail(done.stdout),
        )
    return done.stdout


def pip(python: Path, *args: str | Path, doing: str) -> None:
    run(python, "-m", "pip", "--disable-pip-version-check", *args, doing=doing)
