"""Where a program runs, and one attempt at it."""

from contextlib import suppress

from msgspec.structs import replace

from sandboxd.config.languages import Language, all_languages
from sandboxd.config.schema import RunCode
from sandboxd.engine.catalog.catalog import Catalog
from sandboxd.errors import (
    ConfigError,
    FileError,
    InvalidRequest,
    LimitExceeded,
    SandboxCrashed,
    TemplateNotFound,
)
from sandboxd.guestlink.files import in_one_piece
from sandboxd.model.command import ExecRequest, ExecResult
from sandboxd.model.program import Program, ProgramResult, StepResult
from sandboxd.model.text import suggest
from sandboxd.model.units import MIB, format_size
from sandboxd.service import Sandbox

_NOT_FOUND = 127
_MOST_FETCHED = 64 * MIB


def memory_for(limit: int) -> int:
    """A guest of this size has `limit` left after its kernel, page tables, watermarks and agent."""
    return limit + 5 * limit // 32 + 96 * MIB


def choose(catalog: Catalog, settings: RunCode, program: Program) -> tuple[Language, str]:
    """The program's language, and a template of it that has room for the program's memory limit."""
    languages = all_languages(settings.languages)
    if (language := languages.get(program.language)) is None:
        raise InvalidRequest(
            f"the language {program.language!r} is unsupported",
            f"{suggest(program.language, languages)}, or add it under [run_code.languages]",
        )
    try:
        recipe = catalog.find(language.template).recipe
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
    return language, _with_memory(catalog, language.template, memory)


def _with_memory(catalog: Catalog, name: str, memory: int) -> str:
    """The template that is `name` but for its memory. It is made if need be, and follows `name`'s changes."""
    recipe = replace(catalog.find(name).recipe, memory=memory, reserve=0.0)
    larger = f"{name}.{memory // MIB}MiB"
    with suppress(TemplateNotFound):
        known = catalog.find(larger).recipe
        if known == replace(recipe, digest=recipe.digest or known.digest):
            return larger
    catalog.put(larger, recipe)
    return larger


async def attempt(box: Sandbox, language: Language, program: Program) -> ProgramResult:
    for path, data in {**program.files, language.file: program.code.encode()}.items():
        if data is not None:
            await box.write_file(path, in_one_piece(data))
    reply = ProgramResult(status="Failed", executor_pod_name=box.id)
    if language.compile:
        timeout = program.compile_timeout or program.run_timeout
        result = await box.run(ExecRequest(command=language.compile, timeout=timeout))
        if result.exit_code == _NOT_FOUND and result.stderr.startswith(b"sandboxd: "):
            raise ConfigError(f"the template {language.template!r} has no compiler", "install it there")
        reply.compile_result, reply.message = _step(result), _remarks(result)
        if not result.ok:
            return reply
    request = ExecRequest(
        command=language.run,
        stdin=(program.stdin or "").encode(),
        timeout=program.run_timeout,
        memory_limit=program.memory_limit,
        stack_limit=program.memory_limit,  # as SandboxFusion does, for deep recursion
    )
    result = await box.run(request)
    reply.run_result, reply.message = _step(result), _remarks(result)
    if result.ok:
        reply.status = "Success"
    with suppress(SandboxCrashed):
        await _fetch(box, program.fetch_files, reply.files)
    return reply


async def _fetch(box: Sandbox, paths: list[str], files: dict[str, bytes]) -> None:
    room = _MOST_FETCHED
    for path in paths:
        data = bytearray()
        with suppress(FileError):  # what the program did not write is left out
            async for piece in box.read_file(path):
                data += piece
                if (room := room - len(piece)) < 0:
                    raise LimitExceeded(f"the files to fetch are over {format_size(_MOST_FETCHED)}")
            files[path] = bytes(data)


def _step(result: ExecResult) -> StepResult:
    return StepResult(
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
