"""`docker cp`: a container's files as tar archives, whether it runs or not."""

import base64
import posixpath
import stat

import msgspec
from aiohttp import web

from sandboxd.api.bodies import file_response
from sandboxd.api.docker.calls import Routes, flag, timestamp
from sandboxd.api.docker.container import Container
from sandboxd.api.docker.table import at_container, container_of
from sandboxd.errors import FileNotFound, InvalidRequest, NotFound
from sandboxd.service import Sandboxes

routes = Routes()
_PATH = "/containers/{container}/archive"
# Clients read the mode as Go's os.FileMode.
_GO_TYPES = {
    stat.S_IFDIR: 1 << 31,
    stat.S_IFLNK: 1 << 27,
    stat.S_IFBLK: 1 << 26,
    stat.S_IFIFO: 1 << 25,
    stat.S_IFSOCK: 1 << 24,
    stat.S_IFCHR: 1 << 26 | 1 << 21,
}
_GO_BITS = {stat.S_ISUID: 1 << 23, stat.S_ISGID: 1 << 22, stat.S_ISVTX: 1 << 20}


@routes.add("HEAD", _PATH, at=at_container)
async def describe(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    return web.Response(headers=await _status_header(container_of(request), _path(request)))


@routes.add("GET", _PATH, at=at_container)
async def read(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container, path = container_of(request), _path(request)
    headers = await _status_header(container, path) | {"Content-Type": "application/x-tar"}
    return await file_response(request, container.box.read_archive(path, _name(path) or "."), headers)


@routes.add("PUT", _PATH, at=at_container, waits_for="reader")
async def write(_: Sandboxes, request: web.Request) -> web.StreamResponse:
    container, path = container_of(request), _path(request)
    await container.make_folders()
    owner = container.record.config.user if flag(request, "copyUIDGID") else None
    try:
        await container.box.write_archive(
            path, request.content.iter_any(), owner=owner, strict=flag(request, "noOverwriteDirNonDir")
        )
    except FileNotFound:
        raise _missing(container, path) from None
    return web.Response()


def _path(request: web.Request) -> str:
    """From the root. A last "/" or "/." stays, since it means the folder that a link leads to."""
    if not (given := request.query.get("path", "")):
        raise InvalidRequest("bad parameter: path cannot be empty")
    end = "/." if posixpath.basename(given) == "." else "/" * given.endswith("/")
    return posixpath.normpath("/" + given.lstrip("/")).rstrip("/") + end or "/"


def _name(path: str) -> str:
    return posixpath.basename(path.rstrip("/"))


async def _status_header(container: Container, path: str) -> dict[str, str]:
    await container.make_folders()
    try:
        entry = await container.box.files.stat(path)
    except FileNotFound:
        raise _missing(container, path) from None
    bits = sum(go for ours, go in _GO_BITS.items() if entry.mode & ours)
    status = {
        "name": _name(path) or "/",
        "size": entry.size,
        "mode": entry.mode & 0o777 | bits | _GO_TYPES.get(stat.S_IFMT(entry.mode), 0),
        "mtime": timestamp(entry.modified_ns / 1e9),
        "linkTarget": entry.target or entry.link,
    }
    return {"X-Docker-Container-Path-Stat": base64.b64encode(msgspec.json.encode(status)).decode()}


def _missing(container: Container, path: str) -> NotFound:
    return NotFound(f"Could not find the file {path} in container {container.record.name}")
