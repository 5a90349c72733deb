"""What a benchmark is given, and what it hands back."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import click
from msgspec import Struct

from benchmarks.shell import Shell
from sandboxd import Client, HostError, SandboxLost
from sandboxd.model.status import Setting

T = TypeVar("T")
Row = dict[str, Any]

_OWNER = "benchmarks"
_ATTEMPTS = 4
_PATIENCE = 300.0


class Table(Struct):
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


class Target(Struct):
    goal: str
    measured: str
    met: bool


class Report(Struct):
    """`samples` are the raw figures, which go only to the JSON file."""

    tables: list[Table]
    targets: list[Target] = []
    samples: list[Row] = []


class OutOfTime(Exception):
    pass


class Bench(ExitStack):
    """What is entered into it is undone when the benchmark ends."""

    def __init__(
        self,
        client: Client,
        steps: Path | None = None,
        deadline: float = math.inf,
        options: Mapping[str, int] = {},
    ) -> None:
        super().__init__()
        self.client = client
        #: Guests that were lost, to the emulator as a rule, and whose work was done again.
        self.lost = 0
        #: The sizes and counts that the benchmark has asked for, as they were given or by default.
        self.used_options: dict[str, int] = {}
        self._options = options
        self._steps = steps
        self._deadline = deadline
        self._settings: dict[str, Setting] = {}

    @cached_property
    def shell(self) -> Shell:
        """Root's, where the daemon runs."""
        return self.enter_context(Shell())

    @cached_property
    def usable_cpus(self) -> int:
        return sum(len(node.cpus) for node in self.client.topology().usable())

    @cached_property
    def emulated(self) -> bool:
        return self.client.status().host.virtualisation == "emulated"

    def option(self, name: str, default: int) -> int:
        self.used_options[name] = self._options.get(name, default)
        return self.used_options[name]

    def steps(self, plan: Sequence[T], take: Callable[[T], Row]) -> list[Row]:
        """A row for each step of the plan. Each is saved, so that `--resume` can go on after it."""
        saved = self._steps.read_text().splitlines() if self._steps and self._steps.exists() else []
        rows = [json.loads(line) for line in saved]
        self.lost += sum(row["guests_lost"] for row in rows)
        for step in plan[len(rows) :]:
            if time.monotonic() > self._deadline:
                raise OutOfTime
            lost = self.lost
            rows.append({**self.retrying(take, step), "guests_lost": self.lost - lost})
            click.echo(f"step {len(rows)} of {len(plan)}", err=True)
            if self._steps:
                with self._steps.open("a") as file:
                    file.write(json.dumps(rows[-1]) + "\n")
        return rows

    def retrying(self, work: Callable[..., T], *arguments: object) -> T:
        for _ in range(_ATTEMPTS - 1):
            try:
                return work(*arguments)
            except SandboxLost:
                self.lost += 1
        return work(*arguments)

    @contextmanager
    def overriding(self, settings: Mapping[str, Setting]) -> Iterator[None]:
        """Lay config keys over the daemon's. These nest."""
        before = self._settings
        self._override({**before, **settings})
        try:
            yield
        finally:
            self._override(before)

    def _override(self, settings: dict[str, Setting]) -> None:
        if settings:
            self.client.override(_OWNER, settings, ttl=900, force=True)
        else:
            self.client.clear_overrides(_OWNER)
        self._settings = settings

    def wait_for_pool(self, template: str = "python") -> None:
        def full() -> bool:
            info = self.client.template(template)
            return info.state == "ready" and info.pooled >= info.pool_target

        wait_until(full, "the pool to fill")

    def python_layer(self) -> str:
        """The file of the python template's one layer, where the daemon runs."""
        images = "/var/lib/sandboxd/images"
        note = json.loads(self.shell.run(f"cat {images}/{self.client.template('python').key}/note.json"))
        (layer,) = note["layers"]
        return f"{images}/{layer}/files"

    def wait_for_probes(self) -> None:
        wait_until(lambda: self.client.status().probes.state == "on", "the probes; see `sandboxctl status`")


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise HostError(f"gave up waiting for {what}")
        # Each look costs the daemon's CPU, which the sandboxes share.
        time.sleep(0.2)
