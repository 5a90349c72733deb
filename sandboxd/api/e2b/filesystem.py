"""`filesystem.Filesystem`: entries, and watching directories."""

import asyncio
import posixpath
import secrets
import stat
from collections.abc import Mapping
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from sandboxd.api.bodies import json_response
from sandboxd.api.e2b import connect
from sandboxd.api.e2b.calls import Refusal, Routes
from sandboxd.api.e2b.guest import resolve, sandbox_of, user_of
from sandboxd.errors import Conflict, NotFound
from sandboxd.model.files import Change, ChangeKind, Entry
from sandboxd.service import Sandbox, Sandboxes, Watch

routes = Routes()
#: A file's metadata are its extended attributes under this.
METADATA = "user.e2b."
_SERVICE = "/filesystem.Filesystem/"
_EVENTS: dict[ChangeKind, str] = {
    "created": "CREATE",
    "written": "WRITE",
    "removed": "REMOVE",
    "renamed": "RENAME",
    "attributes": "CHMOD",
}
_TYPES = {stat.S_IFREG: "FILE", stat.S_IFDIR: "DIRECTORY"}
# Go's letters for the kind of file, with those for set-user-id, set-group-id and sticky among them.
_KINDS = {stat.S_IFDIR: "d", stat.S_IFLNK: "L", stat.S_IFBLK: "D", stat.S_IFCHR: "D", stat.S_IFIFO: "p"}
_KINDS[stat.S_IFSOCK] = "S"
_EPOCH = datetime.fromtimestamp(0, UTC)
# Protobuf's times end with the year 9999.
_FIRST_SECOND, _LAST_SECOND = -62135596800, 253402300799


class Call(Struct, rename="camel"):
    path: str = ""
    source: str = ""
    destination: str = ""
    depth: Annotated[int, Meta(ge=0, le=4096)] = 0
    recursive: bool = False
    include_entry: bool = False
    watcher_id: str = ""


class Watchers(dict[str, tuple[Watch, str, Call]]):
    """Those that the blocking SDK polls."""

    def __init__(self, _: Sandbox) -> None:
        super().__init__()

    def __missing__(self, watcher_id: str) -> tuple[Watch, str, Call]:
        raise NotFound(
            f"the sandbox has no watcher {watcher_id!r}", "a pause or a restart of sandboxd ends them"
        )


async def _read(sandboxes: Sandboxes, request: web.Request) -> tuple[Sandbox, str, Call, str]:
    body, box = await connect.read_unary(request, Call), await sandbox_of(sandboxes, request)
    user = user_of(request, box)
    return box, user, body, await resolve(box, user, body.path or body.source)


@routes.add("POST", _SERVICE + "Stat", scope="own")
async def describe(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, _, _, path = await _read(sandboxes, request)
    return json_response({"entry": entry_info(await box.files.stat(path))})


@routes.add("POST", _SERVICE + "ListDir", scope="own")
async def list_dir(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, _, body, path = await _read(sandboxes, request)
    entries = []
    for entry in await box.files.entries(path, body.depth or 1):
        entries.append(entry_info(entry))
        if len(entries) % 1000 == 0:
            await asyncio.sleep(0)  # commands are waiting
    return json_response({"entries": entries})


@routes.add("POST", _SERVICE + "MakeDir", scope="own")
async def make_dir(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, user, _, path = await _read(sandboxes, request)
    try:
        return json_response({"entry": entry_info(await box.files.make_folder(path, user))})
    except Conflict as error:
        raise Refusal(409, error.message) if type(error) is Conflict else error from None


@routes.add("POST", _SERVICE + "Move", scope="own")
async def move(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, user, body, source = await _read(sandboxes, request)
    moved = await box.files.move(source, await resolve(box, user, body.destination), user)
    return json_response({"entry": entry_info(moved)})


@routes.add("POST", _SERVICE + "Remove", scope="own")
async def remove(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, _, body, path = await _read(sandboxes, request)
    if not body.path:
        raise Refusal(400, "the path is empty; name a file or a folder")
    await box.files.remove(path)
    return json_response({})


@routes.add("POST", _SERVICE + "WatchDir", scope="own")
async def watch_dir(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    body, box = await connect.read_one(request, Call), await sandbox_of(sandboxes, request)
    path = await resolve(box, user_of(request, box), body.path)
    with closing(await box.files.watch(path, body.recursive)) as watch:
        await connect.send(request, {"start": {}})
        while True:
            try:
                async with asyncio.timeout(connect.KEEPALIVE):
                    message = {"filesystem": _event(await watch.next(), path, body)}
            except TimeoutError:
                message = {"keepalive": {}}
            await connect.send(request, message)


@routes.add("POST", _SERVICE + "CreateWatcher", scope="own")
async def create_watcher(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, _, body, path = await _read(sandboxes, request)
    watchers, watcher_id = box.state(Watchers), f"w{secrets.token_hex(10)}"
    watchers[watcher_id] = await box.files.watch(path, body.recursive), path, body
    return json_response({"watcherId": watcher_id})


@routes.add("POST", _SERVICE + "GetWatcherEvents", scope="own")
async def get_watcher_events(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, _, body, _ = await _read(sandboxes, request)
    watch, path, options = box.state(Watchers)[body.watcher_id]
    return json_response({"events": [_event(change, path, options) for change in await watch.so_far()]})


@routes.add("POST", _SERVICE + "RemoveWatcher", scope="own")
async def remove_watcher(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, _, body, _ = await _read(sandboxes, request)
    box.state(Watchers)[body.watcher_id][0].close()
    del box.state(Watchers)[body.watcher_id]
    return json_response({})


def _event(change: Change, folder: str, options: Call) -> dict[str, object]:
    entry = {"entry": entry_info(change.entry)} if options.include_entry and change.entry else {}
    name = change.path.removeprefix(folder).lstrip("/") or "."
    return {"name": name, "type": f"EVENT_TYPE_{_EVENTS[change.kind]}", **entry}


def entry_info(entry: Entry) -> dict[str, object]:
    """A link has its target's type and mode. If it has no target, it names itself as that."""
    is_link = stat.S_ISLNK(entry.mode)
    mode = entry.target_mode if is_link else entry.mode
    seconds, nanoseconds = divmod(entry.modified_ns, 10**9)
    modified = _EPOCH + timedelta(seconds=min(max(seconds, _FIRST_SECOND), _LAST_SECOND))
    return {
        "name": posixpath.basename(entry.path) or entry.path,
        "path": entry.path,
        "type": f"FILE_TYPE_{_TYPES.get(stat.S_IFMT(mode), 'FILE' if mode else 'SYMLINK')}",
        "size": entry.size,
        "mode": mode & 0o777,
        "permissions": _permissions(entry.mode),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": modified.isoformat().replace("+00:00", f".{nanoseconds:09}Z"),
        "metadata": metadata_of(entry.attributes),
        **({"isSymlink": True, "symlinkTarget": entry.target or entry.path} if is_link else {}),
    }


def metadata_of(attributes: Mapping[str, str]) -> dict[str, str]:
    return {name.removeprefix(METADATA): it for name, it in attributes.items() if name.startswith(METADATA)}


def _permissions(mode: int) -> str:
    marks = {
        "u": mode & stat.S_ISUID,
        "g": mode & stat.S_ISGID,
        "c": stat.S_ISCHR(mode),
        "t": mode & stat.S_ISVTX,
    }
    kind = _KINDS.get(stat.S_IFMT(mode), "") + "".join(letter for letter, is_set in marks.items() if is_set)
    return (kind or "-") + stat.filemode(mode & 0o777)[1:]
