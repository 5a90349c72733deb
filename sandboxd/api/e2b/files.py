"""`envd`'s plain HTTP routes: file contents, and health."""

import posixpath
import re
import zlib
from collections.abc import AsyncIterable, AsyncIterator

from aiohttp import BodyPartReader, web

from sandboxd.api.bodies import file_response, json_response
from sandboxd.api.e2b.calls import Routes
from sandboxd.api.e2b.guest import resolve, sandbox_of, user_of
from sandboxd.errors import InvalidRequest
from sandboxd.model.units import KIB
from sandboxd.service import Sandbox, Sandboxes

routes = Routes()
_PIECE = 256 * KIB
_GZIP = zlib.MAX_WBITS | 16


@routes.add("GET", "/health", scope="own")
async def health(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    sandbox_of(sandboxes, request)
    return web.Response(status=204)


@routes.add("GET", "/files", scope="own")
async def download(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box = sandbox_of(sandboxes, request)
    path = await resolve(box, user_of(request, box), request.query.get("path"))
    return await file_response(request, box.read_file(path))


@routes.add("POST", "/files", scope="own")
async def upload(sandboxes: Sandboxes, request: web.Request) -> web.StreamResponse:
    box, path = sandbox_of(sandboxes, request), request.query.get("path")
    user = user_of(request, box)
    if request.content_type != "multipart/form-data":
        body: AsyncIterable[bytes] = request.content.iter_any()
        if request.headers.get("Content-Encoding") == "gzip":
            body = _inflate(body)
        return json_response([await _write(box, user, path, body)])
    written = []
    try:
        async for part in await request.multipart():
            if isinstance(part, BodyPartReader):
                written.append(await _write(box, user, path or _filename(part), _pieces(part)))
    except (ValueError, AssertionError) as error:
        raise InvalidRequest(f"the upload is broken: {error}") from None
    return json_response(written)


async def _write(box: Sandbox, user: str, path: str | None, data: AsyncIterable[bytes]) -> dict[str, str]:
    if not path:
        raise InvalidRequest("the path is empty", "name a file")
    path = await resolve(box, user, path)
    await box.write_file(path, data, user=user)
    return {"name": posixpath.basename(path), "type": "file", "path": path}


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
