"""Inspect's sandbox provider: `Task(sandbox="sandboxd")`. It needs the `inspect` extra."""

import errno
import os
import posixpath
import shlex
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Literal, Unpack, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUnavailableError,
    sandboxenv,
)
from pydantic import BaseModel

from sandboxd.client.aio import AsyncClient, AsyncCommand, AsyncSandbox
from sandboxd.client.calls import StartOptions, as_bytes
from sandboxd.errors import (
    FileError,
    FileNotFound,
    InvalidRequest,
    LimitExceeded,
    SandboxCrashed,
    SandboxdError,
)
from sandboxd.model import command as model
from sandboxd.model.units import MIB

_LABELS = {"inspect": "true"}
_STDIN_PIECE = 4 * MIB
_CANNOT_RUN = 126
_PATIENCE_OF_CLEANUP = 10.0
# The agent moves files as root, so other users go through the kernel's own checks.
_SYSTEM_ENV = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}
_WRITE = 'mkdir -p -- "$2" && exec cat >"$1"'
_ERRNOS = (errno.EACCES, errno.EISDIR, errno.ENOENT, errno.ENOTDIR, errno.ENOSPC, errno.EROFS, errno.EPERM)


class SandboxdConfig(BaseModel, frozen=True, extra="forbid"):
    """With a `user` and no `workdir`, commands start in that user's home."""

    template: str = "python"
    user: str | None = None
    workdir: str | None = None
    #: A tuple for an allow-list, since Inspect hashes its configs.
    network: Literal["none", "internet"] | tuple[str, ...] = "none"


@sandboxenv(name="sandboxd")
class SandboxdEnvironment(SandboxEnvironment):
    """A fault of the infrastructure raises SandboxdError, so that it fails the sample and scores nothing."""

    def __init__(
        self, client: AsyncClient, sandbox: AsyncSandbox, user: str | None, is_root: bool, workdir: str
    ) -> None:
        """A `user` of None is the template's."""
        super().__init__()
        self._is_root = is_root
        self._client, self._sandbox, self._user, self._workdir = client, sandbox, user, workdir

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SandboxdConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        async with AsyncClient(retry_for=5) as client:
            await client.template(_settings(config).template)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings, client, sandbox = _settings(config), AsyncClient(), None
        try:
            labels = _LABELS | {"task": task_name[:1024]}
            network = settings.network if isinstance(settings.network, str) else list(settings.network)
            sandbox = await client.create(settings.template, labels=labels, network=network)
            await sandbox.__aenter__()
            # The image may have chosen the user and the folder, so the sandbox is asked.
            script = 'printf "%s\\0" "$(id -u)" "$HOME" "$PWD"'
            said = await sandbox.exec(script, user=settings.user)
            if not said.ok:
                raise InvalidRequest(
                    f"the template {settings.template!r} has no /bin/sh", "Inspect needs one"
                )
            uid, home, workdir, _ = said.stdout.decode().split("\0")
            if settings.workdir or settings.user:
                workdir = posixpath.join(workdir, settings.workdir or home)
        except BaseException:
            await _release(client, sandbox)
            raise
        return {"default": cls(client, sandbox, settings.user, uid == "0", workdir)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            ours = environment.as_type(cls)
            await _release(ours._client, ours._sandbox)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient(retry_for=5) as client:
            await (client.destroy(id) if id else client.destroy_all(_LABELS))

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        line = ["sandboxctl", "shell", self._sandbox.id, "-w", self._workdir]
        if user := user or self._user:
            line += ["-u", user]
        return SandboxConnection(type="sandboxd", command=shlex.join(line), container=self._sandbox.id)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        options = StartOptions(
            cwd=self._path(cwd) if cwd else self._workdir,
            env=env,
            user=user or self._user,
            timeout=timeout or None,
            max_output=max(2, min(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, model.MAX_OUTPUT_LIMIT)),
        )
        try:
            result = await self._run(cmd, as_bytes(input or b""), **options)
        except (InvalidRequest, LimitExceeded) as error:  # such as no such folder, a NUL or too long a line
            return ExecResult(False, _CANNOT_RUN, "", str(error))
        stdout, stderr = result.stdout.decode(errors="replace"), result.stderr.decode(errors="replace")
        if result.timed_out:
            raise TimeoutError(f"the command timed out after {timeout} seconds")
        if result.truncated:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if result.exit_code == _CANNOT_RUN and stderr.startswith(f"sandboxd: {cmd[0]}: not executable"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.ok, result.exit_code, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        path, user = self._path(file), user or self._user
        if self._acts_as_root(user):
            with _as_inspect_errors(file):
                await self._sandbox.write(path, contents, user=user)
            return
        argv = ["/bin/sh", "-c", _WRITE, "sh", path, posixpath.dirname(path)]
        result = await self._run(argv, as_bytes(contents), user=user, cwd="/", env=_SYSTEM_ENV)
        if not result.ok:
            raise _os_error(result.stderr.decode(errors="replace"), file)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        path, user, data = self._path(file), user or self._user, bytearray()

        def keep(piece: bytes) -> None:
            data.extend(piece)
            if len(data) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)

        with _as_inspect_errors(file):
            if self._acts_as_root(user):
                async for piece in self._sandbox.read_chunks(path):
                    keep(piece)
            else:
                await self._cat(file, user, keep)
        return data.decode() if text else bytes(data)

    def _acts_as_root(self, user: str | None) -> bool:
        return self._is_root if user == self._user else user == "root"

    def _path(self, path: str) -> str:
        return posixpath.join(self._workdir, path)

    async def _cat(self, file: str, user: str | None, keep: Callable[[bytes], None]) -> None:
        argv, said = ["cat", "--", self._path(file)], b""
        async with self._started(argv, user=user, cwd="/", env=_SYSTEM_ENV, lossless=True) as command:
            async for piece in command.output():
                keep(piece.stdout)
                said += piece.stderr
        if not (piece.result and piece.result.ok):
            raise _os_error(said.decode(errors="replace"), file)

    async def _run(self, argv: list[str], data: bytes, **options: Unpack[StartOptions]) -> model.ExecResult:
        options["stdin"], options["keep_stdin"] = data[:_STDIN_PIECE], len(data) > _STDIN_PIECE
        async with self._started(argv, **options) as command:
            for start in range(_STDIN_PIECE, len(data), _STDIN_PIECE):
                end = start + _STDIN_PIECE
                await command.write_stdin(data[start:end], close=end >= len(data))
            return await command.wait()

    @asynccontextmanager
    async def _started(self, argv: list[str], **options: Unpack[StartOptions]) -> AsyncIterator[AsyncCommand]:
        with _as_inspect_errors(argv[0] if argv else ""):
            command = await self._sandbox.start(argv, **options)
            try:
                yield command
            except BaseException:
                with anyio.move_on_after(_PATIENCE_OF_CLEANUP, shield=True), suppress(SandboxdError):
                    await command.kill()
                raise


def _settings(config: SandboxEnvironmentConfigType | None) -> SandboxdConfig:
    if config is None or isinstance(config, str):
        return SandboxdConfig(template=config or "python")
    if not isinstance(config, SandboxdConfig):
        raise TypeError(f"sandboxd takes a template's name or a SandboxdConfig, not {type(config).__name__}")
    return config


async def _release(client: AsyncClient, sandbox: AsyncSandbox | None) -> None:
    """Also in a task that is being cancelled. If the daemon is gone, the lease expires by itself."""
    with anyio.CancelScope(shield=True):
        with anyio.move_on_after(_PATIENCE_OF_CLEANUP):
            if sandbox:
                await sandbox.__aexit__()
        await client.close()


@contextmanager
def _as_inspect_errors(file: str) -> Iterator[None]:
    try:
        yield
    except FileNotFound:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), file) from None
    except FileError as error:
        raise _os_error(error.message, file) from None
    except SandboxCrashed as error:
        raise SandboxUnavailableError(str(error)) from None


def _os_error(message: str, file: str) -> OSError:
    for number in _ERRNOS:
        if message.strip().lower().endswith(os.strerror(number).lower()):
            return OSError(number, os.strerror(number), file)
    return OSError(message.strip() or f"cannot use {file!r}")
