"""A Dockerfile's build: its context as a stream for the daemon, and the daemon's reply."""

import os
import stat
import tarfile
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing
from functools import partial
from pathlib import Path

import msgspec

from sandboxd.client.calls import BYTES, CHUNK, SLOW, Call, PathLike, encode, target
from sandboxd.client.transport import Transport
from sandboxd.dockerfile.patterns import Ignored
from sandboxd.dockerfile.stages import read_dockerfile
from sandboxd.errors import DaemonUnavailable, InvalidRequest
from sandboxd.model.image import BESIDE_CONTEXT, BuildRequest
from sandboxd.model.status import BuildEvent
from sandboxd.model.template import Recipe

_KINDS = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}


async def build(
    transport: Transport,
    dockerfile: PathLike,
    context: PathLike | None,
    log: Callable[[str], object],
    options: Mapping[str, object],
) -> Recipe:
    try:
        request = msgspec.convert({**options, "dockerfile": BESIDE_CONTEXT}, BuildRequest)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"bad build option: {error}") from None
    archive = _context(Path(dockerfile), Path(context or Path(dockerfile).parent), request.target)
    where = target("/v1/builds", options=encode(request).decode())
    call = Call("POST", where, bytes, None, False, BYTES, overdue_after=SLOW)
    return await _read_reply(transport.receive(call, archive), log)


def _context(dockerfile: Path, folder: Path, stage: str) -> Iterator[bytes]:
    """A tar archive. A Dockerfile that could never build is refused before the first piece."""
    ignore_files = (Path(f"{dockerfile}.dockerignore"), folder / ".dockerignore")
    try:
        read_dockerfile(text := dockerfile.read_bytes()).target(stage)
        ignored = Ignored(next((it.read_bytes() for it in ignore_files if it.exists()), b""))
        names = list(_names(folder, ignored))
    except OSError as error:
        raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}", "check the path") from None
    return _tar(text, folder, names)


async def _read_reply(reply: AsyncGenerator[bytes, None], log: Callable[[str], object]) -> Recipe:
    pending, last = b"", BuildEvent()
    async with aclosing(reply):
        async for piece in reply:
            *lines, pending = (pending + piece).split(b"\n")
            for line in lines:
                if (last := msgspec.json.decode(line, type=BuildEvent)).log:
                    log(last.log)
    if last.recipe is None:
        raise last.error.to_error() if last.error else DaemonUnavailable("the build was cut", "run it again")
    return last.recipe


def _names(root: Path, ignored: Ignored) -> Iterator[str]:
    pending = [""]
    while pending:
        above = pending.pop()
        for entry in sorted(os.scandir(root / above), key=lambda it: it.name):
            if wanted := (name := above + entry.name) not in ignored:
                yield name
            if entry.is_dir(follow_symlinks=False) and (wanted or ignored.may_keep_inside(name)):
                pending.append(name + "/")


def _tar(dockerfile: bytes, root: Path, names: list[str]) -> Iterator[bytes]:
    header = tarfile.TarInfo(BESIDE_CONTEXT)
    header.size = len(dockerfile)
    yield header.tobuf() + dockerfile + bytes(-header.size % tarfile.BLOCKSIZE)
    for name in names:
        try:
            yield from _entry(root / name, name)
        except OSError as error:
            raise InvalidRequest(
                f"cannot read {root / name}: {error.strerror}", "list it in .dockerignore"
            ) from None
    yield bytes(2 * tarfile.BLOCKSIZE)


def _entry(path: Path, name: str) -> Iterator[bytes]:
    """A socket, pipe or device has none."""
    status, header = path.lstat(), tarfile.TarInfo(name)
    if kind := _KINDS.get(stat.S_IFMT(status.st_mode)):
        header.type, header.mode, header.mtime = kind, stat.S_IMODE(status.st_mode), int(status.st_mtime)
        header.size = status.st_size if header.isreg() else 0
        header.linkname = os.readlink(path) if header.issym() else ""
        yield header.tobuf()
    if left := header.size:
        with path.open("rb") as file:
            for piece in iter(partial(file.read, CHUNK), b""):
                if (left := left - len(piece)) >= 0:
                    yield piece
        if left:
            raise InvalidRequest(
                f"{path} changed while it was read", "build again, or list it in .dockerignore"
            )
        yield bytes(-header.size % tarfile.BLOCKSIZE)
