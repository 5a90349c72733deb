"""What the agent's own program does as a command, so that the image needs no `tar` and no `kill`."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandboxd.engine.commands.table import Commands
from sandboxd.engine.decompress import decompressed
from sandboxd.errors import FileError, FileNotFound, InvalidRequest, SandboxdError
from sandboxd.guestlink import PIECE
from sandboxd.model.command import ExecRequest, Output, StartRequest
from sandboxd.model.network import AGENT
from sandboxd.model.text import printable, shortened

# guest/archives.h has these too.
_NO_FILE, _BAD_ARCHIVE = 3, 4


async def pack(commands: Commands, path: str, name: str) -> AsyncGenerator[bytes, None]:
    async with _running(commands, path, "--pack", path, name) as command_id:
        piece, said = Output(), b""
        while not piece.result:
            piece = await commands.output(command_id, piece.stdout_offset, piece.stderr_offset)
            said = (said + piece.stderr)[:PIECE]
            if piece.stdout:
                yield piece.stdout
    _check(piece.result.exit_code, said, path)


async def unpack(
    commands: Commands, folder: str, data: AsyncIterable[bytes], owner: str | None, make: bool, strict: bool
) -> None:
    options = (owner or "", str(int(make)), str(int(strict)))
    async with _running(commands, folder, "--unpack", folder, *options) as command_id:
        async for piece in decompressed(data):
            await commands.write_stdin(command_id, piece, False)
        await commands.write_stdin(command_id, b"", True)
        result = await commands.wait(command_id)
    _check(result.exit_code, result.stderr, folder)


async def signal_all(commands: Commands, number: int) -> None:
    result = await commands.run(
        ExecRequest(command=[AGENT, "--signal-all", str(number)], user="root", cwd="/")
    )
    _check(result.exit_code, result.stderr, "/proc")


@asynccontextmanager
async def _running(commands: Commands, path: str, *arguments: str) -> AsyncIterator[str]:
    if not path.startswith("/") or any("\0" in it for it in arguments):
        raise InvalidRequest(f"{path!r} is not an absolute path")
    lossless = arguments[0] == "--pack"
    command_id = await commands.start(
        StartRequest(
            command=[AGENT, *arguments],
            user="root",
            cwd="/",
            keep_stdin=True,
            lossless=lossless,
            max_output=2 * PIECE,
        )
    )
    try:
        yield command_id
    except BaseException:
        await asyncio.shield(_end(commands, command_id))
        raise


async def _end(commands: Commands, command_id: str) -> None:
    with suppress(SandboxdError):
        await commands.kill(command_id)
        await commands.wait(command_id)


def _check(exit_code: int, stderr: bytes, path: str) -> None:
    said = stderr.decode(errors="replace").strip().removeprefix("sandboxd-agent: ")
    cause = printable(shortened(said, 1024)) or f"the sandbox's agent ended with status {exit_code}"
    if exit_code == _NO_FILE:
        raise FileNotFound(f"the sandbox has no file {path!r}", "check the path")
    if exit_code:
        raise InvalidRequest(cause) if exit_code == _BAD_ARCHIVE else FileError(cause)
