"""Puts the agent's refusals into words."""

import errno

from msgspec.structs import replace

from sandboxd.errors import (
    CommandNotFound,
    FileError,
    FileNotFound,
    InvalidRequest,
    LimitExceeded,
    Origin,
    PortClosed,
    SandboxdError,
    SandboxLost,
    TemplateError,
)
from sandboxd.guestlink.commands import Launch
from sandboxd.guestlink.wire import Reason, Refusal


class OldAgent(InvalidRequest):
    """The agent does not know this kind of request."""


def agent_too_old() -> OldAgent:
    return OldAgent(
        "the sandbox began under an older sandboxd, whose agent cannot do this", "use a new sandbox"
    )


def unexpected(refusal: Refusal) -> SandboxdError:
    if refusal == Refusal(Reason.MALFORMED, errno.ENOSYS):
        return agent_too_old()
    return SandboxLost(f"the sandbox's agent refused a request ({refusal.reason.name}: {refusal.cause})")


def about_mount(refusal: Refusal) -> SandboxdError:
    if refusal == Refusal(Reason.MOUNT_FAILED, errno.ENODEV):
        return TemplateError(
            "the guest's kernel has no EROFS, in which layers are stored",
            "upgrade sandboxd-guest too, or give `kernel` one with CONFIG_EROFS_FS and its xattrs",
        )
    return unexpected(refusal)


def about_user(refusal: Refusal, user: str) -> SandboxdError:
    name, _, group = user.partition(":")
    origin: Origin = "sandbox" if refusal.errno == errno.ESTALE else "request"
    match refusal.reason:
        case Reason.NO_USER:
            return InvalidRequest(
                f"the sandbox has no user {name!r}",
                "name one from its /etc/passwd, or give a uid",
                origin=origin,
            )
        case Reason.NO_GROUP:
            return InvalidRequest(
                f"the sandbox has no group {group!r}",
                "name one from its /etc/group, or give a gid",
                origin=origin,
            )
        case Reason.CANNOT_BECOME:
            return InvalidRequest(
                f"the sandbox cannot act as user {user!r}: {refusal.cause}",
                "under bubblewrap, ids end at 65535, and only root exists unless sandboxd runs as root",
            )
    return unexpected(refusal)


def about_directory(refusal: Refusal, directory: str) -> SandboxdError:
    if refusal.reason is not Reason.BAD_CWD:
        return unexpected(refusal)
    return InvalidRequest(
        f"cannot use {directory!r} as the working directory: {refusal.cause}",
        "create it first, or choose another",
    )


def about_command(refusal: Refusal, command_id: str) -> SandboxdError:
    # A command that was refused at its start does not exist either.
    if refusal.reason is Reason.MALFORMED:
        return unexpected(refusal)
    return CommandNotFound(f"the sandbox has no command {command_id!r}")


def failing_instead(refusal: Refusal, launch: Launch) -> Launch | None:
    """A command that fails, in place of one that was refused for what the sandbox's own code has ruined.

    The first release's agent refuses these, and gives no errno for a user. Later ones give a result.
    """
    if refusal.reason is Reason.BAD_CWD and launch.default_cwd:
        ruined = launch.cwd
    elif refusal.reason in (Reason.NO_USER, Reason.NO_GROUP) and not refusal.errno and launch.default_user:
        ruined = "/etc/passwd"
    else:
        return None
    # No path that ends in a slash can run, and the agent names it on stderr.
    return replace(launch, argv=[f"{ruined}/"], cwd="", user="", default_cwd=False, default_user=False)


def about_start(refusal: Refusal, command_id: str, user: str, cwd: str) -> SandboxdError:
    if refusal.reason is Reason.NO_COMMAND:
        return about_command(refusal, command_id)
    if refusal.reason is Reason.TOO_MUCH_MEMORY:
        return LimitExceeded(
            "the memory limit is more than the sandbox has for its commands", "use a larger template"
        )
    if refusal.reason is Reason.BAD_CWD:
        return about_directory(refusal, cwd)
    return about_user(refusal, user)


def about_file(refusal: Refusal, verb: str, path: str, user: str = "") -> SandboxdError:
    if refusal.reason is Reason.NOT_REGULAR:
        return FileError(f"cannot {verb} {path!r}: not a regular file", "use a command for pipes and devices")
    if refusal.reason is not Reason.FILE_FAILED:
        return about_user(refusal, user)
    if verb == "read" and refusal.errno in (errno.ENOENT, errno.ENOTDIR):
        return FileNotFound(f"the sandbox has no file {path!r}", "check the path")
    return FileError(f"cannot {verb} {path!r}: {refusal.cause}")


def about_port(refusal: Refusal, port: int) -> SandboxdError:
    if refusal.reason is not Reason.STREAM_FAILED:
        return unexpected(refusal)
    if refusal.errno == errno.ECONNREFUSED:
        return PortClosed(f"nothing listens on port {port} of the sandbox (Connection refused)")
    return PortClosed(f"cannot connect to port {port} of the sandbox: {refusal.cause}")


def about_tool(refusal: Refusal) -> SandboxdError:
    if refusal.reason is not Reason.STREAM_FAILED:
        return unexpected(refusal)
    return FileError(f"the sandbox's agent cannot start its tool: {refusal.cause}", "end some processes")
