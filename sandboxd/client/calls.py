"""An API request as data, and those that several callers make."""

import math
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Generic, TypedDict, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from sandboxd.errors import DaemonUnavailable, InvalidRequest, SandboxdError, TemplateError
from sandboxd.model.checkpoint import CheckpointList, Exported, ExportRequest
from sandboxd.model.command import CommandStarted, ExecResult, TerminalSize
from sandboxd.model.fleet import FIRST_TRY_HEADER
from sandboxd.model.sandbox import Destroyed, SandboxInfo, SandboxList
from sandboxd.model.status import ErrorBody, Status
from sandboxd.model.template import TemplateInfo, TemplateList

CHUNK = 1 << 18
#: For `Call.overdue_after`. Hanging up on a SLOW call loses its place in a queue, or its work.
PROMPT, SLOW = 20.0, 3600.0
T = TypeVar("T")
PathLike = str | os.PathLike[str]
CommandLine = str | Sequence[PathLike]
Labels = Mapping[str, str]
#: "none", "internet", or an allow-list such as ["192.0.2.7:443", "198.51.100.0/24", "dns"].
Policy = str | Sequence[str]
BYTES = "application/octet-stream"


class SizeOptions(TypedDict, total=False):
    """In place of the template's. `memory` and `disk` are bytes."""

    vcpus: int | None
    memory: int | None
    disk: int | None


class CreateOptions(SizeOptions, total=False):
    #: Seconds that the lease lasts without renewal.
    ttl: float | None
    labels: Labels | None
    #: Laid over the template's environment, for every command.
    env: Mapping[str, str] | None
    #: Seconds to wait for room on a full host, before HostOverloaded.
    timeout: float | None
    network: Policy | None
    #: Start from this checkpoint, in place of the template.
    checkpoint: str | None
    #: Start from this image, in place of the template, where the host allows its registry.
    image: str | None
    #: In a fleet, creates with the same key go to the same host.
    group: str | None
    #: What becomes of the sandbox when its lease runs out: "destroy", "pause" or "pause_without_memory".
    on_expiry: str | None
    #: Whether traffic to a paused sandbox's ports resumes it.
    auto_resume: bool | None


class ForkOptions(TypedDict, total=False):
    """As for a create. Labels and environment are laid over the parent's; the rest replace its."""

    ttl: float | None
    labels: Labels | None
    env: Mapping[str, str] | None
    network: Policy | None
    timeout: float | None


class ExecOptions(TypedDict, total=False):
    stdin: bytes | str | None
    env: Mapping[str, str] | None
    cwd: PathLike | None
    user: str | None
    #: Seconds, not counting time that the host takes, unless `wall_clock` is set.
    timeout: float | None
    wall_clock: bool
    #: Bytes kept of each stream.
    max_output: int | None
    #: Bytes for the command and its children. Over it, the result is `oom_killed`.
    memory_limit: int | None
    #: Bytes for the stack of each of its processes. The usual is 8 MiB.
    stack_limit: int | None


class RunOptions(ExecOptions, SizeOptions, total=False):
    template: str | None
    image: str | None
    labels: Labels | None


class StartOptions(ExecOptions, total=False):
    #: Leave stdin open for `write_stdin`.
    keep_stdin: bool
    #: Cut no output; the command blocks until `output` has read it.
    lossless: bool
    #: Rows and columns of a terminal to run in. All output is then stdout, and stdin stays open.
    terminal: tuple[int, int] | None


class Select(TypedDict, total=False):
    #: Unix time, or if negative, that many seconds ago. Without them, the whole history is searched.
    since: float | None
    until: float | None
    labels: Labels | None
    sandbox: str | None


@dataclass(frozen=True, slots=True)
class Call(Generic[T]):
    """`target` is the path with its query. A `repeatable` call is sent again if the connection breaks.

    A `patient` one waits for a restarting daemon to accept its connection, which is safe for any call.
    """

    method: str
    target: str
    reply: type[T]
    body: bytes | None = None
    repeatable: bool = True
    content_type: str = "application/json"
    patient: bool = True
    #: A create that has not been sent before.
    first_try: bool = False
    #: Seconds without a byte, while the daemon answers other calls, after which the reply may have been lost.
    overdue_after: float = PROMPT
    #: Sent when the reply breaks off, which is how the daemon fails midway. One of them raises the cause.
    checks: tuple["Call[Any]", ...] = ()

    @property
    def headers(self) -> dict[str, str]:
        return {"Content-Type": self.content_type, **({FIRST_TRY_HEADER: "1"} if self.first_try else {})}

    def decode(self, status: int, data: bytes) -> T:
        if status >= 300:
            raise error_in(status, data)
        if self.reply is bytes:
            return self.reply(data)  # type: ignore[call-arg]
        try:
            return msgspec.json.decode(data or b"null", type=self.reply)
        except msgspec.DecodeError as error:
            raise SandboxdError(f"the reply is not sandboxd's: {error}", "check SANDBOXD_URL") from None


def error_in(status: int, data: bytes) -> SandboxdError:
    try:
        body = msgspec.json.decode(data, type=ErrorBody)
    except msgspec.DecodeError:
        kind = DaemonUnavailable if status in (502, 503, 504) else SandboxdError
        return kind(f"HTTP {status} from something other than sandboxd: {data[:80]!r}", "check SANDBOXD_URL")
    return body.to_error()


def target(path: str, labels: Labels | None = None, /, **query: object) -> str:
    pairs = [(key, str(value)) for key, value in query.items() if value is not None]
    pairs += [("label", f"{key}={value}") for key, value in (labels or {}).items()]
    try:
        return f"{path}?{urlencode(pairs)}" if pairs else path
    except UnicodeError as error:
        raise InvalidRequest(f"the request is not valid text: {error}") from None


def as_bytes(data: bytes | bytearray | memoryview | str) -> bytes:
    try:
        return data.encode() if isinstance(data, str) else bytes(memoryview(data))
    except UnicodeError as error:
        raise InvalidRequest(f"the text has no UTF-8 form: {error}", "pass bytes") from None


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str(value)
    if hasattr(value, "item"):  # a numpy scalar
        return value.item()
    raise TypeError(f"{type(value).__name__} cannot be sent")


_encoder = msgspec.json.Encoder(enc_hook=_plain)


def encode(body: object) -> bytes:
    try:
        return _encoder.encode(body)
    except UnicodeEncodeError as error:
        # Not the text itself, which may be a secret.
        raise InvalidRequest(
            f"an argument, label or variable holds {error.object[error.start]!r}, which is not UTF-8",
            "pass bytes through stdin or a file",
        ) from None
    except TypeError as error:
        raise InvalidRequest(f"the request cannot be encoded: {error}") from None


def _fields(options: Mapping[str, Any], known: type) -> dict[str, Any]:
    for key, value in options.items():
        if key not in known.__annotations__:
            raise TypeError(f"unexpected keyword argument {key!r}")
        # JSON would turn it into null, which means the default.
        if isinstance(value, float) and not math.isfinite(value):
            raise InvalidRequest(f"{key} cannot be {value}", "give a number of seconds, up to a year")
    return {key: value for key, value in options.items() if value is not None}


def _segment(name: str) -> str:
    if name in ("", ".", ".."):
        raise InvalidRequest(f"{name!r} is not an id or a name")
    return quote(name, safe="", errors="replace")


def _sandbox(sandbox_id: str) -> str:
    return f"/v1/sandboxes/{_segment(sandbox_id)}"


def _command(sandbox_id: str, command_id: str) -> str:
    return f"{_sandbox(sandbox_id)}/commands/{_segment(command_id)}"


def new_id() -> str:
    return secrets.token_hex(12)


def _seconds(options: Mapping[str, Any], default: float) -> float:
    """A call's `timeout`. One that is no number is for the daemon to refuse."""
    return float(timeout) if isinstance(timeout := options.get("timeout"), Real) else default


def leasing(path: str, reply: type[T], body: Mapping[str, Any], *, first_try: bool = False) -> Call[T]:
    """A create or a fork. After its wait for room, its sandboxes have minutes to be restored."""
    data = encode({"idempotency_key": new_id(), **body})
    return Call("POST", path, reply, data, first_try=first_try, overdue_after=_seconds(body, SLOW) + 600)


def look_up(leasing: Call[T]) -> Call[T]:
    """Gets the sandboxes that `leasing` made. If it made none, this waits for no room, and soon expires."""
    body = msgspec.json.decode(leasing.body or b"") | {"timeout": 0, "ttl": 5}
    return replace(leasing, body=encode(body), first_try=False)


def create(template: str, options: CreateOptions) -> Call[SandboxInfo]:
    body = {"template": template, **_fields(options, CreateOptions)}
    return leasing("/v1/sandboxes", SandboxInfo, body, first_try=True)


def create_group(template: str, count: int, options: CreateOptions) -> Call[SandboxList]:
    body = {"template": template, "count": count, **_fields(options, CreateOptions)}
    return leasing("/v1/groups", SandboxList, body, first_try=True)


def list_sandboxes(labels: Labels | None) -> Call[SandboxList]:
    return Call("GET", target("/v1/sandboxes", labels), SandboxList)


def destroy_labelled(labels: Labels) -> Call[Destroyed]:
    if not labels:
        raise InvalidRequest("no label says which sandboxes to destroy", "give at least one")
    return Call("DELETE", target("/v1/sandboxes", labels), Destroyed)


def get(sandbox_id: str) -> Call[SandboxInfo]:
    return Call("GET", _sandbox(sandbox_id), SandboxInfo)


def renew(sandbox_id: str, ttl: float | None) -> Call[SandboxInfo]:
    return Call(
        "POST", f"{_sandbox(sandbox_id)}/renew", SandboxInfo, encode(_fields({"ttl": ttl}, CreateOptions))
    )


def destroy(sandbox_id: str) -> Call[None]:
    return Call("DELETE", _sandbox(sandbox_id), type(None))


def _command_body(command_id: str, command: CommandLine, options: ExecOptions, known: type) -> bytes:
    fields = _fields(options, known)
    if "stdin" in fields:
        fields["stdin"] = as_bytes(fields["stdin"])
    if "terminal" in fields:
        fields["terminal"] = TerminalSize(*fields["terminal"])
    words = [command] if isinstance(command, str | bytes) else list(command)
    if any(isinstance(word, bytes) for word in words):  # JSON would turn them into base64
        raise InvalidRequest("a command is text, not bytes", "decode it first")
    return encode({"id": command_id, "command": command if isinstance(command, str) else words, **fields})


def execute(sandbox_id: str, command_id: str, command: CommandLine, options: ExecOptions) -> Call[ExecResult]:
    body = _command_body(command_id, command, options, ExecOptions)
    return Call(
        "POST",
        f"{_sandbox(sandbox_id)}/exec",
        ExecResult,
        body,
        overdue_after=_seconds(options, PROMPT) + PROMPT,
    )


def run(command: CommandLine, options: RunOptions) -> Call[ExecResult]:
    body = _command_body(new_id(), command, options, RunOptions)
    return Call(
        "POST", "/v1/run", ExecResult, body, first_try=True, overdue_after=_seconds(options, 0) + SLOW
    )


def start(
    sandbox_id: str, command: CommandLine, options: StartOptions, command_id: str = ""
) -> Call[CommandStarted]:
    body = _command_body(command_id or new_id(), command, options, StartOptions)
    return Call("POST", f"{_sandbox(sandbox_id)}/commands", CommandStarted, body)


def read(sandbox_id: str, path: PathLike) -> Call[bytes]:
    where = target(f"{_sandbox(sandbox_id)}/files", path=os.fspath(path))
    return Call("GET", where, bytes, checks=(get(sandbox_id), Call("GET", f"{where}&check=true", bytes)))


def changes(sandbox_id: str) -> Call[bytes]:
    where = f"{_sandbox(sandbox_id)}/changes"
    return Call("GET", where, bytes, checks=(get(sandbox_id), Call("GET", f"{where}?check=true", bytes)))


def fork(sandbox_id: str, count: int, options: ForkOptions) -> Call[SandboxList]:
    body = {"count": count, **_fields(options, ForkOptions)}
    return leasing(f"{_sandbox(sandbox_id)}/fork", SandboxList, body)


def checkpoints() -> Call[CheckpointList]:
    return Call("GET", "/v1/checkpoints", CheckpointList)


def remove_checkpoint(name: str) -> Call[None]:
    return Call(
        "DELETE", f"/v1/checkpoints/{_segment(name)}", type(None), repeatable=False, overdue_after=SLOW
    )


def export_checkpoint(name: str, request: ExportRequest) -> Call[Exported]:
    return export(f"/v1/checkpoints/{_segment(name)}", request)


def export(path: str, request: ExportRequest) -> Call[Exported]:
    body, repeatable = encode(request), not request.remove
    return Call("POST", f"{path}/export", Exported, body, repeatable, overdue_after=SLOW)


def status() -> Call[Status]:
    return Call("GET", "/v1/status", Status)


def templates() -> Call[TemplateList]:
    return Call("GET", "/v1/templates", TemplateList)


def template(name: str, wait: float | None = None) -> Call[TemplateInfo]:
    return Call("GET", target(f"/v1/templates/{_segment(name)}", wait=wait), TemplateInfo)


def built(info: TemplateInfo) -> bool:
    if info.state == "failed":
        raise TemplateError(f"template {info.name!r} failed: {info.error}")
    return info.state != "building"


def remove_template(name: str) -> Call[None]:
    return Call("DELETE", f"/v1/templates/{_segment(name)}", type(None), repeatable=False, overdue_after=SLOW)
