"""Users and paths, as `envd` sees them."""

import base64
import posixpath
from contextlib import aclosing, suppress

from aiohttp import web

from sandboxd.api.e2b.calls import sandbox_id_of
from sandboxd.errors import FileError, InvalidRequest, SandboxPaused
from sandboxd.model.units import MIB
from sandboxd.service import Sandbox, Sandboxes

#: E2B's default template. Unless the host has one of that name, it is STAND_IN with these defaults.
BASE, STAND_IN = "base", "python"
USER, HOME = "user", "/home/user"
#: The template that the caller named. A variable, since forks and checkpoints inherit those.
TEMPLATE_VARIABLE = "E2B_TEMPLATE_ID"
_LONGEST_PATH = 4095


async def sandbox_of(sandboxes: Sandboxes, request: web.Request) -> Sandbox:
    """Raises unless the sandbox runs."""
    box = sandboxes.sandbox(sandbox_id_of(request))
    await box.wake()
    if box.info.state == "paused":
        raise SandboxPaused(f"sandbox {box.id} is paused", "resume it")
    return box


def _stands_in(box: Sandbox) -> bool:
    return box.env.get(TEMPLATE_VARIABLE) == BASE != box.info.template


def default_workdir(box: Sandbox) -> str:
    return HOME if _stands_in(box) else box.recipe.workdir


def user_of(request: web.Request, box: Sandbox) -> str:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    user = request.query.get("username", "")
    if scheme.lower() == "basic":
        try:
            user = base64.b64decode(credentials).decode().rpartition(":")[0]
        except ValueError:
            raise InvalidRequest("the user's name is not Basic authentication") from None
    return user or (USER if _stands_in(box) else box.recipe.user or "root")


async def _home_of(box: Sandbox, user: str) -> str:
    name, passwd = user.partition(":")[0], b""
    with suppress(FileError):
        async with aclosing(box.read_file("/etc/passwd")) as pieces:
            async for piece in pieces:
                if len(passwd := passwd + piece) > MIB:
                    break
    for line in passwd.decode(errors="replace").splitlines():
        if len(fields := line.split(":")) > 5 and name in (fields[0], fields[2]):
            return fields[5] or "/"
    if name == "root":
        return "/root"
    if name.isdigit():
        return "/"
    raise InvalidRequest(f"the sandbox has no user {name!r}", "name one from its /etc/passwd")


async def resolve(box: Sandbox, user: str, path: str | None) -> str:
    """A relative path starts at the user's home, and none at all is the workdir."""
    if not path:
        return default_workdir(box)
    if len(path) > _LONGEST_PATH:
        raise InvalidRequest(f"the path is longer than {_LONGEST_PATH} characters")
    if "\0" in path:
        raise InvalidRequest("the path contains a NUL byte")
    if not path.startswith("/"):
        rest = "" if path == "~" else path.removeprefix("~/")
        path = f"{await _home_of(box, user)}/{rest}"
    return posixpath.normpath("/" + path.lstrip("/"))
