"""What the checks share. A check returns what it found, or raises."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sandboxd.client.sync import Client, Sandbox
from sandboxd.config import Config

TEMPLATE = "python"
LABELS = {"sandboxd.selftest": "true"}
PATIENCE = 60.0


class Failed(Exception):
    pass


class Skipped(Exception):
    """The operator has turned off what the check is about."""


@dataclass
class Trial:
    client: Client
    config: Config
    samples: dict[str, list[float]] = field(default_factory=dict)

    def create(self) -> Sandbox:
        return self.client.create(TEMPLATE, labels=LABELS)


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


def says(box: Sandbox, command: str | list[str]) -> str:
    """The output of a command that must succeed."""
    result = box.exec(command, timeout=PATIENCE)
    expect(result.ok, f"{command!r} gave {result.exit_code}: {result.stderr[-300:]!r}")
    return result.stdout.decode(errors="replace").strip()


def wait_until(holds: Callable[[], object], otherwise: str) -> None:
    give_up = time.monotonic() + PATIENCE
    while not holds():
        expect(time.monotonic() < give_up, otherwise)
        time.sleep(0.2)


@contextmanager
def network_namespace() -> Iterator[Path]:
    """Its holder reads from this process, so the namespace and its links go even after a kill."""
    argv = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        expect(holder.stdout and holder.stdout.readline(), "cannot make a network namespace")
        yield Path(f"/proc/{holder.pid}/ns/net")
