"""A progress bar on a terminal, and a line now and then anywhere else."""

import time
from typing import Self

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_QUIET_SECONDS = 15


class ProgressBar:
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._plain = not console.is_terminal
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=300,
            disable=self._plain,
        )
        self._task = self._bar.add_task("", total=None)
        self._title, self._done, self._total, self._said = "", 0, 0, 0.0

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._plain:
            self._bar.stop()

    def begin(self, title: str, rollouts_left: int) -> None:
        self._title, self._total = title, self._done + rollouts_left
        self._bar.update(self._task, description=title, total=self._total)
        self._say()

    def tick(self) -> None:
        self._done += 1
        self._bar.advance(self._task)
        if time.monotonic() - self._said > _QUIET_SECONDS:
            self._say()

    def _say(self) -> None:
        self._said = time.monotonic()
        if self._plain:
            click.echo(f"[{self._done}/{self._total}] {self._title}", err=True)
