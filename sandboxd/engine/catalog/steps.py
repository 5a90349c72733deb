"""Run one set-up step in a sandbox."""

import asyncio
import gzip
import secrets
import shlex
import zlib
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from sandboxd.engine.launches import argv_of, environment, guest_user
from sandboxd.errors import InvalidRequest, TemplateError
from sandboxd.guestlink import GuestLink, Launch
from sandboxd.model.template import Recipe, Step
from sandboxd.model.units import MIB
from sandboxd.templates.store import Store

_OUTPUT = 8192
_LINES_IN_ERROR = 5
_UNPACK = ["tar", "-x", "-o", "-f", "-"]


def title_of(step: Step, number: int, count: int) -> str:
    line = step.run if isinstance(step.run, str) else shlex.join(step.run or ["copy", "files"])
    return f"step {number} of {count} ({_short(line, 60)})"


async def run_setup_step(
    link: GuestLink, step: Step, store: Store, title: str, progress: Callable[[str], None]
) -> None:
    """`step` is from `plan`, with all its settings."""
    try:
        await link.prepare("template", step.workdir)
        await _run(link, step, store, title, progress)
    except InvalidRequest as error:
        raise TemplateError(f"set-up {title} cannot start: {error.message}", error.hint) from None


async def _run(
    link: GuestLink, step: Step, store: Store, title: str, progress: Callable[[str], None]
) -> None:
    command_id, settings = f"setup-{secrets.token_hex(8)}", Recipe(env=step.env, user=step.user)
    launch = Launch(
        argv_of(step.run or _UNPACK),
        environment(settings),
        step.workdir,
        guest_user(settings, None),
        max_output=_OUTPUT,
    )
    await link.start(command_id, replace(launch, keep_stdin=bool(step.copy)))
    if step.copy:
        await _feed(link, command_id, store.root(step.copy))
    offsets = 0, 0
    while (chunk := await link.read(command_id, *offsets)).exit is None:
        offsets = chunk.stdout_offset, chunk.stderr_offset
        if lines := _lines(chunk.stdout or chunk.stderr):
            progress(f"set-up {title}: {_short(lines[-1], 120)}")
        await asyncio.sleep(0.05)
    outcome = await link.wait(command_id)
    # Whatever it left running could still be writing when the files are taken.
    await link.kill(command_id)
    link.release(command_id)
    if outcome.exit.exit_code:
        said = " | ".join(_lines(outcome.stderr or outcome.stdout)[-_LINES_IN_ERROR:])[-1000:]
        how, fix = f"exited with {outcome.exit.exit_code}", "correct the step"
        if outcome.exit.oom_killed:
            how, fix = "ran out of memory", "give the template more"
        raise TemplateError(f"set-up {title} {how}" + (f": {said}" if said else ""), fix)


async def _feed(link: GuestLink, command_id: str, archive: Path) -> None:
    try:
        with archive.open("rb") as raw:
            source = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            while data := await asyncio.to_thread(source.read, MIB):
                await link.write_stdin(command_id, data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TemplateError(f"the archive to copy is damaged: {error}", "upload it again") from None
    await link.write_stdin(command_id, b"", close=True)


def _lines(output: bytes) -> list[str]:
    return [line.strip() for line in output.decode(errors="replace").splitlines() if line.strip()]


def _short(text: str, most: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 3] + "..."
