"""One request, and one attempt at it."""

import json
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from sandboxd.api.routes import MAX_BODY, in_one_piece
from sandboxd.config.languages import Language, all_languages
from sandboxd.engine import Engine
from sandboxd.engine.commands.command import crashed_result
from sandboxd.engine.leases.lease import Lease
from sandboxd.errors import (
    ConfigError,
    FileError,
    InvalidRequest,
    LimitExceeded,
    SandboxCrashed,
    TemplateNotFound,
)
from sandboxd.model.command import ExecRequest, ExecResult
from sandboxd.model.sandbox import CreateRequest
from sandboxd.model.text import Argument, suggest
from sandboxd.model.units import MIB, format_size

_Timeout = Annotated[float, Meta(ge=0, le=86400)]
_NOT_FOUND = 127


class Program(Struct, kw_only=True):
    """Unknown fields are ignored, as SandboxFusion does."""

    code: str
    language: str
    stdin: str | None = None
    compile_timeout: _Timeout = 10.0
    run_timeout: Annotated[float, Meta(gt=0, le=86400)] = 10.0
    #: None, or below 1, is no limit but the template's memory.
    memory_limit_MB: int | None = None
    files: dict[Argument, bytes | None] = {}
    fetch_files: list[Argument] = []

    @property
    def memory_limit(self) -> int | None:
        return max(self.memory_limit_MB or 0, 0) * MIB or None


class Step(Struct, kw_only=True):
    status: Literal["Finished", "Error", "TimeLimitExceeded"]
    execution_time: float
    return_code: int | None
    stdout: str
    stderr: str


class Reply(Struct, kw_only=True):
    status: Literal["Success", "Failed", "SandboxError"]
    message: str = ""
    compile_result: Step | None = None
    run_result: Step | None = None
    executor_pod_name: str | None = None
    files: dict[str, bytes] = {}


def read_program(body: bytes) -> Program:
    try:
        # Not msgspec's parser, which refuses the lone surrogates that a model's text may hold.
        return msgspec.convert(json.loads(body), Program, strict=False)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"bad request: {str(error)[:500]}") from None


def memory_for(limit: int) -> int:
    """A guest of this size has `limit` left after its kernel, page tables, watermarks and agent."""
    return limit + 5 * limit // 32 + 96 * MIB


def choose(engine: Engine, program: Program) -> tuple[Language, str]:
    """The program's language, and a template of it that has room for the program's memory limit."""
    settings = engine.config.run_code
    languages = all_languages(settings.languages)
    if (language := languages.get(program.language)) is None:
        raise InvalidRequest(
            f"the language {program.language!r} is unsupported",
            f"{suggest(program.language, languages)}, or add it under [run_code.languages]",
        )
    try:
        recipe = engine.catalog.find(language.template).recipe
    except TemplateNotFound:
        raise ConfigError(
            f"{program.language} runs in the template {language.template!r}, which does not exist",
            f"build it, or set run_code.languages.{program.language}.template",
        ) from None
    limit = program.memory_limit or 0
    if limit > settings.max_memory:
        raise LimitExceeded(
            f"memory_limit_MB is {program.memory_limit_MB}, over {format_size(settings.max_memory)}",
            "ask for less, or raise run_code.max_memory",
        )
    if not limit or memory_for(limit) <= recipe.memory:
        return language, language.template
    # Powers of two, so that callers cannot make more than a few templates.
    memory = memory_for(max(1 << (limit - 1).bit_length(), 16 * MIB))
    return language, _with_memory(engine, language.template, memory)


def _with_memory(engine: Engine, name: str, memory: int) -> str:
    """The template that is `name` but for its memory. It is made if need be, and follows `name`'s changes."""
    recipe = replace(engine.catalog.find(name).recipe, memory=memory, reserve=0.0)
    larger = f"{name}.{memory // MIB}MiB"
    with suppress(TemplateNotFound):
        known = engine.catalog.find(larger).recipe
        if known == replace(recipe, digest=recipe.digest or known.digest):
            return larger
    engine.catalog.put(larger, recipe)
    return larger


async def attempt(engine: Engine, program: Program, labels: dict[str, str], ttl: float) -> Reply:
    language, template = choose(engine, program)
    (lease,) = await engine.branching.create(CreateRequest(template=template, labels=labels, ttl=ttl), 1)
    try:
        return await _run(lease, language, program)
    finally:
        engine.leases.destroy(lease.id)


async def _run(lease: Lease, language: Language, program: Program) -> Reply:
    for path, data in {**program.files, language.file: program.code.encode(errors="replace")}.items():
        if data is not None:
            await lease.write_file(path, in_one_piece(data), None, None)
    reply = Reply(status="Failed", executor_pod_name=lease.id)
    if language.compile:
        timeout = program.compile_timeout or program.run_timeout
        result = await _execute(lease, ExecRequest(command=language.compile, timeout=timeout))
        if result.exit_code == _NOT_FOUND and result.stderr.startswith(b"sandboxd: "):
            raise ConfigError(f"the template {language.template!r} has no compiler", "install it there")
        reply.compile_result, reply.message = _step(result), _remarks(result)
        if not result.ok:
            return reply
    request = ExecRequest(
        command=language.run,
        stdin=(program.stdin or "").encode(errors="replace"),
        timeout=program.run_timeout,
        memory_limit=program.memory_limit,
    )
    result = await _execute(lease, request)
    reply.run_result, reply.message = _step(result), _remarks(result)
    if result.ok:
        reply.status = "Success"
    with suppress(SandboxCrashed):
        await _fetch(lease, program.fetch_files, reply.files)
    return reply


async def _execute(lease: Lease, request: ExecRequest) -> ExecResult:
    try:
        return await lease.commands.run(request)
    except SandboxCrashed:
        return crashed_result()


async def _fetch(lease: Lease, paths: list[str], files: dict[str, bytes]) -> None:
    room = MAX_BODY
    for path in paths:
        data = bytearray()
        with suppress(FileError):  # what the program did not write is left out
            async for piece in lease.read_file(path):
                data += piece
                if (room := room - len(piece)) < 0:
                    raise LimitExceeded(f"the files to fetch are over {format_size(MAX_BODY)}")
            files[path] = bytes(data)


def _step(result: ExecResult) -> Step:
    return Step(
        status="TimeLimitExceeded" if result.timed_out else "Error" if result.crashed else "Finished",
        execution_time=result.duration,
        return_code=None if result.timed_out else result.exit_code,
        stdout=result.stdout.decode(errors="replace"),
        stderr=result.stderr.decode(errors="replace"),
    )


def _remarks(result: ExecResult) -> str:
    remarks = {
        "the program ran out of memory": result.oom_killed,
        "the program crashed its sandbox": result.crashed,
        "the middle of the output was cut (commands.max_output)": result.truncated,
    }
    return "; ".join(remark for remark, holds in remarks.items() if holds)
