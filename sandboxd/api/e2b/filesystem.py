"""`filesystem.Filesystem`, through the image's own tools: those of GNU or of BusyBox. They run as root."""

import posixpath
import secrets
import stat
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from sandboxd.api.bodies import json_response
from sandboxd.api.e2b import connect
from sandboxd.api.e2b.calls import Refusal, Routes, timestamp, unsupported
from sandboxd.api.e2b.guest import account_of, resolve, sandbox_of, user_of
from sandboxd.errors import FileError, FileNotFound, LimitExceeded
from sandboxd.model.command import MAX_OUTPUT_LIMIT, ExecRequest
from sandboxd.service import Sandbox, Sandboxes

routes = Routes()
_MISSING, _EXISTS = 44, 45
# MARK ends each field, since a name may hold anything else. A link is followed by a record of its own.
_DESCRIBE = """
stat -c "%n$MARK%f$MARK%s$MARK%U$MARK%G$MARK%Y$MARK$MARK" -- "$@"
for path; do
    [ -L "$path" ] || continue
    printf "%s$MARK%s$MARK%s$MARK$MARK\\n" "$path" "$(readlink -- "$path")" \\
        "$(stat -L -c %f -- "$path" 2>/dev/null || echo 0)"
done
"""
_REQUIRE = f'[ -e "$1" ] || [ -L "$1" ] || exit {_MISSING}\n'
_STAT = _REQUIRE + _DESCRIBE
_LIST = f"""{_REQUIRE}
[ -d "$1" ] || {{ echo "$1 is not a directory" >&2; exit 1; }}
find "${{1%/}}/" -mindepth 1 -maxdepth "$2" -exec sh -c "$3" sh {{}} +
"""
# make_owned DIR OWNER: the folders that it makes belong to OWNER.
_MAKE_OWNED = """
make_owned() {
    [ -d "$1/" ] && return
    make_owned "${1%/*}" "$2" && mkdir -- "$1" && chown -- "$2" "$1" || [ -d "$1" ]
}
"""
_MAKE_DIR = f"""{_MAKE_OWNED}
[ -d "$1" ] && exit {_EXISTS}
make_owned "$1" "$2" || exit
set -- "$1"
{_DESCRIBE}"""
_MOVE = f"""{_MAKE_OWNED}{_REQUIRE}
make_owned "${{2%/*}}" "$3" && mv -fT -- "$1" "$2" || exit
set -- "$2"
{_DESCRIBE}"""
_ENV = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}


class Paths(Struct):
    path: str = ""
    source: str = ""
    destination: str = ""
    depth: Annotated[int, Meta(ge=0, le=4096)] = 0


async def _read(sandboxes: Sandboxes, request: web.Request) -> tuple[Sandbox, str, Paths, str]:
    body, box = await connect.read_unary(request, Paths), sandbox_of(sandboxes, request)
    user = user_of(request, box)
    return box, user, body, await resolve(box, user, body.path or body.source)


@routes.add("POST", "/filesystem.Filesystem/Stat", scope="own")
async def describe(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, _, _, path = await _read(sandboxes, request)
    return _one(await _run(box, _STAT, path), path)


@routes.add("POST", "/filesystem.Filesystem/ListDir", scope="own")
async def list_dir(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, _, body, path = await _read(sandboxes, request)
    return json_response({"entries": await _run(box, _LIST, path, str(body.depth or 1), _DESCRIBE)})


@routes.add("POST", "/filesystem.Filesystem/MakeDir", scope="own")
async def make_dir(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, user, _, path = await _read(sandboxes, request)
    return _one(await _run(box, _MAKE_DIR, path, (await account_of(box, user)).owner), path)


@routes.add("POST", "/filesystem.Filesystem/Move", scope="own")
async def move(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, user, body, source = await _read(sandboxes, request)
    destination = await resolve(box, user, body.destination)
    return _one(await _run(box, _MOVE, source, destination, (await account_of(box, user)).owner), source)


@routes.add("POST", "/filesystem.Filesystem/Remove", scope="own")
async def remove(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, _, body, path = await _read(sandboxes, request)
    if not body.path:
        raise Refusal(400, "the path is empty; name a file or a folder")
    await _run(box, 'rm -rf -- "$1"', path)
    return json_response({})


@routes.add("POST", "/filesystem.Filesystem/WatchDir", "/filesystem.Filesystem/CreateWatcher", scope="own")
async def watch(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    raise unsupported("watching a directory", "poll it with files.list")


def _one(entries: list[dict[str, object]], path: str) -> web.Response:
    if not entries:
        raise FileNotFound(f"the sandbox has no file {path!r}")
    return json_response({"entry": entries[0]})


async def _run(box: Sandbox, script: str, path: str, *more: str) -> list[dict[str, object]]:
    mark = secrets.token_hex(6)
    command = ["/bin/sh", "-c", script, "sh", path, *more]
    env = _ENV | {"MARK": f"<{mark}>"}
    result = await box.run(
        ExecRequest(command=command, env=env, cwd="/", user="root", max_output=MAX_OUTPUT_LIMIT)
    )
    if result.exit_code == _MISSING:
        raise FileNotFound(f"the sandbox has no file {path!r}")
    if result.exit_code == _EXISTS:
        raise Refusal(409, f"the directory {path!r} exists")
    if result.truncated:
        raise LimitExceeded(f"the listing of {path!r} is too long", "ask for less depth")
    if not result.ok or b"not found" in result.stderr:
        raise FileError(f"cannot use {path!r}: {result.stderr[-300:].decode(errors='replace').strip()}")
    try:
        return parse_entries(result.stdout.decode(errors="replace"), env["MARK"])
    except (ValueError, OverflowError, OSError):
        raise FileError(f"cannot describe {path!r}: the image's `stat` prints something else") from None


def parse_entries(text: str, mark: str) -> list[dict[str, object]]:
    entries: dict[str, dict[str, object]] = {}
    for record in text.split(f"{mark}{mark}\n")[:-1]:
        path, *fields = record.split(mark)
        if len(fields) == 2:
            link = {"symlinkTarget": fields[0], "isSymlink": True, "type": _type(int(fields[1], 16))}
            entries.get(path, {}).update(link)
            continue
        raw_mode, size, owner, group, modified = fields
        mode = int(raw_mode, 16)
        entries[path] = {
            "name": posixpath.basename(path) or path,
            "path": path,
            "type": _type(mode),
            "size": int(size),
            "mode": mode & 0o777,
            "permissions": stat.filemode(mode),
            "owner": owner,
            "group": group,
            "modifiedTime": timestamp(int(modified)),
        }
    return [entries[path] for path in sorted(entries)]


def _type(mode: int) -> str:
    """Zero is a link that leads nowhere."""
    return "FILE_TYPE_" + ("DIRECTORY" if stat.S_ISDIR(mode) else "FILE" if mode else "SYMLINK")
