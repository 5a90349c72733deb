"""`labsweep record`."""

import os
import secrets
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click
import msgspec

from sandboxd.cli import output
from sandboxd.cli.labsweep.trainer_options import whole
from sandboxd.client.sync import Client
from sandboxd.errors import InvalidRequest, SandboxdError
from sandboxd.sweep.report.wording import plural

_POLL = 0.5


@output.command(
    examples="""
    labsweep record --label run=r1 --episodes 200 --out episodes.jsonl
    labsweep run --auto --tasks episodes.jsonl
    """,
)
@click.option(
    "-l", "--label", "labels", type=output.PAIR, multiple=True, required=True, help="Which sandboxes."
)
@click.option("-o", "--out", type=click.Path(path_type=Path), default="episodes.jsonl", show_default=True)
@click.option("--episodes", type=whole(1, 10**9), help="Stop after this many.")
@click.option("--duration", type=output.DURATION, help="Stop after this long.")
@output.json_option
def record(
    labels: Sequence[tuple[str, str]], out: Path, episodes: int | None, duration: float | None, as_json: bool
) -> None:
    """Capture live episodes for `labsweep run --tasks`, until Ctrl-C.

    It covers sandboxes that are created with every label while it runs: their commands, environment, stdin,
    written files and think time. These may hold secrets, so only you can read the file.
    """
    selector = output.selector(labels)
    try:
        descriptor = os.open(out, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise InvalidRequest(f"{out} exists already", "choose another --out") from None
    name, count, stop = secrets.token_hex(12), 0, threading.Event()
    deadline = None if duration is None else time.monotonic() + duration
    try:
        with open(descriptor, "wb") as file, Client() as client:
            reply = client.record(name, selector)
            try:
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, lambda *_: stop.set())
                output.note(f"recording to {out}; Ctrl-C ends it")
                last = False
                while not (last or count == episodes):
                    last = stop.wait(_POLL) or (deadline is not None and time.monotonic() >= deadline)
                    reply = client.record(name, selector, received=count)
                    fresh = reply.episodes[: episodes - count if episodes else None]
                    file.writelines(msgspec.json.encode(episode) + b"\n" for episode in fresh)
                    file.flush()
                    count += len(fresh)
            finally:
                with suppress(SandboxdError):  # it lapses by itself
                    client.stop_recording(name)
    finally:
        if not count:
            out.unlink()
    left_out = f"{reply.unfinished} unfinished and {reply.too_large} too large were left out"
    if not count:
        raise InvalidRequest(f"no episode was recorded: {left_out}", "check the labels, or record for longer")
    summary = {"path": out, "episodes": count, "unfinished": reply.unfinished, "too_large": reply.too_large}
    said = f"Wrote {plural(count, 'episode')} to {out}; {left_out}."
    output.show(summary, as_json, lambda _: click.echo(said))
