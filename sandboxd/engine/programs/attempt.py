"""The steps of one attempt at a program, in a sandbox. Whatever the program does there is a result."""

import re
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from sandboxd.config.languages import Language
from sandboxd.errors import FileError, InvalidRequest, SandboxCrashed
from sandboxd.guestlink.files import in_one_piece
from sandboxd.model.command import CommandLine, ExecRequest, ExecResult
from sandboxd.model.program import MOST_FETCHED, Source
from sandboxd.service import Sandbox

NOT_FOUND = 127
_CANNOT_START = 126


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run of a source. Its caller has waited since `arrived`, on the event loop's clock."""

    source: Source
    labels: dict[str, str]
    arrived: float
    stdin: bytes | str
    timeout: float
    memory_limit: int | None
    max_output: int | None = None
    fetch: Sequence[str] = ()


@dataclass(kw_only=True)
class Outcome:
    """There is no `run` after a compile that failed."""

    sandbox: str | None = None
    compile: ExecResult | None = None
    run: ExecResult | None = None
    files: dict[str, bytes] = field(default_factory=dict)
    #: Some files were left out, since together they were too large.
    files_cut: bool = False


async def write_source(box: Sandbox, language: Language, source: Source) -> None:
    for path, data in {**source.files, language.file: source.code.encode()}.items():
        if data is not None:
            await box.write_file(path, in_one_piece(data))


async def run_job(box: Sandbox, language: Language, job: Job, outcome: Outcome) -> None:
    request = ExecRequest(
        command=language.run,
        stdin=job.stdin.encode() if isinstance(job.stdin, str) else job.stdin,
        timeout=job.timeout,
        max_output=job.max_output,
        memory_limit=job.memory_limit,
        stack_limit=job.memory_limit,  # as SandboxFusion does, for deep recursion
    )
    try:
        outcome.run = await box.run(request)
    except InvalidRequest as error:
        if not outcome.compile or error.origin != "sandbox":
            raise
        # The compile step has removed something that a command needs, such as its user.
        outcome.run = ExecResult(exit_code=_CANNOT_START, stderr=f"sandboxd: {error.message}\n".encode())
    with suppress(SandboxCrashed):
        await _fetch(box, job.fetch, outcome)


async def _fetch(box: Sandbox, paths: Sequence[str], outcome: Outcome) -> None:
    room = MOST_FETCHED
    for path in paths:
        data = bytearray()
        try:
            async with aclosing(box.read_file(path)) as pieces:
                async for piece in pieces:
                    data += piece
                    if (room := room - len(piece)) < 0:
                        outcome.files_cut = True
                        return
        except FileError as error:  # what the program did not leave as a plain file is left out
            if error.origin == "host":
                raise
        else:
            outcome.files[path] = bytes(data)


def seems_missing(language: Language, outcome: Outcome) -> tuple[str, str] | None:
    """The role and the name of a program that the template may lack. The code can fake these signs."""
    if outcome.run is None:
        role, name = "compiler", _not_found(language.compile, outcome.compile)
    else:
        role, name = "interpreter", _not_found(language.run, outcome.run)
    # Other paths are what the request or its compile step was to supply.
    supplied = "/" in name and (not name.startswith("/") or (outcome.compile and outcome.run))
    return (role, name) if name and not supplied else None


def _not_found(command: CommandLine | None, result: ExecResult | None) -> str:
    if not (command and result and result.exit_code == NOT_FOUND):
        return ""
    name = command.strip().partition(" ")[0] if isinstance(command, str) else command[0]
    return name if re.fullmatch(r"[\w./+-]+", name) and name.encode() in result.stderr else ""
