"""Why a call can fail. What a command does is a result, never one of these."""

from typing import ClassVar, Literal, Self

#: Whose doing an error is: the caller's, that of the sandbox's own code, or the infrastructure's.
Origin = Literal["request", "sandbox", "host"]


class SandboxdError(Exception):
    """A failure with its cause (`message`) and, where there is one, its fix (`hint`).

    A class gives the usual `origin` and `retryable`, and an instance may have its own.
    """

    code: ClassVar[str] = "internal"
    status: ClassVar[int] = 500
    #: Only an error from the "sandbox" may be scored.
    origin: Origin = "host"
    #: Whether running the rollout again, in a new sandbox, may succeed.
    retryable: bool = False

    def __init__(
        self,
        message: str,
        hint: str | None = None,
        *,
        origin: Origin | None = None,
        retryable: bool | None = None,
    ) -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint
        if origin and origin != self.origin:
            # Another try can avoid only a fault of the host.
            self.origin, self.retryable = origin, origin == "host"
        if retryable is not None:
            self.retryable = retryable

    def about(self, subject: str) -> Self:
        """A copy whose message starts with `subject`."""
        return type(self)(
            f"{subject}: {self.message}", self.hint, origin=self.origin, retryable=self.retryable
        )

    def __str__(self) -> str:
        return f"{self.message}; {self.hint}" if self.hint else self.message


class InvalidRequest(SandboxdError):
    """The call can never succeed as it was made."""

    code = "invalid_request"
    status = 400
    origin: Origin = "request"


class ConfigError(InvalidRequest):
    code = "config_error"


class Unauthorized(SandboxdError):
    code = "unauthorized"
    status = 401
    origin: Origin = "request"


class Forbidden(SandboxdError):
    code = "forbidden"
    status = 403
    origin: Origin = "request"


class NotFound(SandboxdError):
    code = "not_found"
    status = 404
    origin: Origin = "request"


class SandboxNotFound(NotFound):
    """The sandbox was destroyed, its lease expired, or it never existed."""

    code = "sandbox_not_found"


class TemplateNotFound(NotFound):
    code = "template_not_found"


class ImageNotFound(NotFound):
    code = "image_not_found"


class CheckpointNotFound(NotFound):
    code = "checkpoint_not_found"


class CommandNotFound(NotFound):
    """No command has this id. A missing program is a result instead, with exit code 127."""

    code = "command_not_found"


class FileError(SandboxdError):
    """The sandbox's file system refused a read or a write."""

    code = "file_error"
    status = 409
    origin: Origin = "sandbox"


class FileNotFound(FileError, NotFound):
    code = "file_not_found"
    status = 404


class Conflict(SandboxdError):
    """The call clashes with the present state."""

    code = "conflict"
    status = 409
    origin: Origin = "request"


class SandboxCrashed(Conflict):
    """The sandbox's own code brought it down. Commands report that as `crashed`; other calls raise this."""

    code = "sandbox_crashed"
    origin: Origin = "sandbox"


class SandboxPaused(Conflict):
    code = "sandbox_paused"


class PortClosed(Conflict):
    """No server in the sandbox took the connection."""

    code = "port_closed"
    origin: Origin = "sandbox"


class LimitExceeded(SandboxdError):
    """The request is over one of the stated limits."""

    code = "limit_exceeded"
    status = 413
    origin: Origin = "request"


class TemplateError(SandboxdError):
    """A template could not be built or restored."""

    code = "template_error"
    status = 422
    origin: Origin = "request"


class HostError(SandboxdError):
    """The host lacks something that sandboxd needs, or refused it."""

    code = "host_error"
    retryable = True


class SandboxLost(SandboxdError):
    """The sandbox died or stopped answering, and nothing shows that its own code did it."""

    code = "sandbox_lost"
    status = 502
    retryable = True


class NodeLost(SandboxLost):
    """The sandbox's node has been out of the fleet's reach for `fleet.lost_after`."""

    code = "node_lost"


class HostOverloaded(SandboxdError):
    """The host had no room before the deadline, or took too much time from a command."""

    code = "host_overloaded"
    status = 503
    retryable = True


class DaemonUnavailable(SandboxdError):
    """The daemon could not be reached, or the connection to it broke."""

    code = "daemon_unavailable"
    status = 503
    retryable = True


def error_from_code(
    code: str,
    message: str,
    hint: str | None = None,
    *,
    origin: Origin | None = None,
    retryable: bool | None = None,
) -> SandboxdError:
    """Rebuild an error from its wire form. A code from a newer daemon becomes the base class."""
    pending: list[type[SandboxdError]] = [SandboxdError]
    while pending:
        kind = pending.pop()
        if kind.code == code:
            return kind(message, hint, origin=origin, retryable=retryable)
        pending.extend(kind.__subclasses__())
    return SandboxdError(message, hint, origin=origin, retryable=retryable)
