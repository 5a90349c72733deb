"""`envd`'s plain HTTP routes: file contents, and health."""

import posixpath
import re
import zlib
from collections.abc import AsyncIterable, AsyncIterator
from functools import partial

from aiohttp import BodyPartReader, web

from sandboxd.api.bodies import file_response, json_response
from sandboxd.api.e2b.calls import Routes
from sandboxd.api.e2b.filesystem import METADATA, metadata_of
from sandboxd.api.e2b.guest import resolve, sandbox_of, user_of
from sandboxd.errors import InvalidRequest
from sandboxd.model.units import KIB
from sandboxd.service import Sandbox, Sandboxes

routes = Routes()
_PIECE = 256 * KIB
# Linux's limit on an attribute's name, and ext4's on all of a file's.
_LONGEST_NAME, _MOST_METADATA = 255, 4096
_GZIP = zlib.MAX_WBITS | 16


@routes.add("GET", "/health", scope="own")
async def health(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    await sandbox_of(sandboxes, request)
    return web.Response(status=204)


@routes.add("GET", "/files", scope="own")
async def download(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box = await sandbox_of(sandboxes, request)
    path = await resolve(box, user_of(request, box), request.query.get("path"))
    return await file_response(request, box.read_file(path))


@routes.add("POST", "/files", scope="own")
async def upload(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, path = await sandbox_of(sandboxes, request), request.query.get("path")
    write = partial(_write, box, user_of(request, box), _attributes(request))
    if request.content_type != "multipart/form-data":
        body: AsyncIterable[bytes] = request.content.iter_any()
        if request.headers.get("Content-Encoding") == "gzip":
            body = _inflate(body)
        return json_response([await write(path, body)])
    written = []
    try:
        async for part in await request.multipart():
            if isinstance(part, BodyPartReader):
                written.append(await write(path or _filename(part), _pieces(part)))
    except (ValueError, AssertionError) as error:
        raise InvalidRequest(f"the upload is broken: {error}") from None
    return json_response(written)


def _attributes(request: web.Request) -> dict[str, str]:
    attributes: dict[str, str] = {}
    for header, value in request.headers.items():
        if match := re.fullmatch("x-metadata-(.+)", header.lower()):
            if (
                not (value.isascii() and value.isprintable())
                or len(name := METADATA + match[1]) > _LONGEST_NAME
            ):
                raise InvalidRequest("a key of the metadata is too long, or a value is not printable ASCII")
            attributes.setdefault(name, value)
    if sum(map(len, (*attributes, *attributes.values()))) > _MOST_METADATA:
        raise InvalidRequest(f"the metadata take over {_MOST_METADATA} bytes")
    return attributes


async def _write(
    box: Sandbox, user: str, attributes: dict[str, str], path: str | None, data: AsyncIterable[bytes]
) -> dict[str, object]:
    if not path:
        raise InvalidRequest("the path is empty", "name a file")
    path = await resolve(box, user, path)
    await box.write_file(path, data, user=user)
    written: dict[str, object] = {"name": posixpath.basename(path), "type": "file", "path": path}
    if attributes:
        written["metadata"] = metadata_of((await box.files.set_attributes(path, attributes)).attributes)
    return written


def _filename(part: BodyPartReader) -> str:
    """aiohttp's own reading would drop a leading slash."""
    match = re.search(r'filename="([^"]*)"', part.headers.get("Content-Disposition", ""))
    escapes = r"\\\\|%(22|[01][0-9A-F])"  # those of HTML forms
    return re.sub(escapes, lambda m: chr(int(m[1], 16)) if m[1] else "\\", match[1]) if match else ""


async def _pieces(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await part.read_chunk(_PIECE)


async def _inflate(compressed: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(_GZIP)
    try:
        async for data in compressed:
            while piece := inflater.decompress(data, _PIECE):
                yield piece
                data = inflater.unconsumed_tail
    except zlib.error as error:
        raise InvalidRequest(f"the upload is not gzip: {error}") from None
    if not inflater.eof or inflater.unused_data:
        raise InvalidRequest("the upload is not one whole gzip stream")
