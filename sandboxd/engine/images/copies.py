"""COPY and ADD: which files are meant, and where they land. The image needs no program for it."""

import asyncio
import copy as copying
import hashlib
import io
import posixpath
import stat
import tarfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import IO

from sandboxd.dockerfile.patterns import has_wildcard, matches_part, parts_of
from sandboxd.dockerfile.settings import Copy, MakeFolders
from sandboxd.engine.images.archive import Archive, Selection, reading
from sandboxd.errors import FileError, InvalidRequest
from sandboxd.model.bounded_tar import BoundedTar
from sandboxd.model.files import Entry
from sandboxd.model.units import MIB
from sandboxd.service import Sandbox

#: A path in the destination, its header, and what opens its content.
_Item = tuple[str, tarfile.TarInfo, Callable[[tarfile.TarInfo], IO[bytes] | None]]
_Receive = Callable[[AsyncIterator[bytes]], Awaitable[Archive]]
_TOP = "top"
# What a sandbox has there is not among its files.
_MOUNTED = {"dev", "proc", "sys"}
_ZSTD = b"\x28\xb5\x2f\xfd"


def select_in_context(context: Archive, copy: Copy) -> list[Selection]:
    """Blocks."""
    selections = []
    for source in copy.sources:
        paths = {name: context.resolve(name) for name in context.matching(source)}
        if None in paths.values() or not (paths or has_wildcard(source)):
            raise InvalidRequest(f"the context has no file {source!r}", "check the path, and .dockerignore")
        selections += [Selection(context, path or "", name) for name, path in paths.items()]
    return selections


async def select_in_sandbox(box: Sandbox, copy: Copy, receive: _Receive) -> list[Selection]:
    selections = []
    for source in copy.sources:
        paths = ["/"]
        for part in parts_of(source):
            paths = [found for folder in paths for found in await _matching(box, folder, part)]
        targets = {path: entry.target or path for path in paths if (entry := await _stat(box, path))}
        if not (targets or has_wildcard(source)):
            raise InvalidRequest(f"{copy.origin} has no file {source!r}", "give its path from the root")
        for path, target in targets.items():
            async with aclosing(box.read_archive(target, _TOP)) as pieces:
                selections.append(Selection(await receive(pieces), _TOP, path))
    return selections


def fingerprint(selections: Iterable[Selection]) -> str:
    """Of all but times and owners, so that a fresh checkout is the same. Blocks."""
    digests = []
    with reading("the context"):
        for number, selection in enumerate(selections):
            for name, member, content in _entries(selection, posixpath.basename(selection.name)):
                file = content(member) if member.isreg() else None
                digest = hashlib.file_digest(file, "sha256").hexdigest() if file else ""  # type: ignore[call-overload]
                digests.append((number, name, member.type, member.mode, member.linkname, digest))
    return hashlib.sha256(repr(sorted(digests)).encode()).hexdigest()


async def make_folders(folders: MakeFolders, box: Sandbox) -> None:
    for path in folders.paths:
        await box.write_archive(path, _pieces(iter(())), owner=_with_group(folders.owner), make=True)


async def copy_in(copy: Copy, selections: list[Selection], box: Sandbox) -> None:
    write = partial(box.write_archive, owner=_with_group(copy.owner), make=True, strict=True)
    is_folder = copy.destination.endswith("/") or _is_folder(await _stat(box, copy.destination))
    if len(selections) + len(copy.texts) > 1 and not is_folder:
        raise InvalidRequest(f"several files cannot all become {copy.destination}", "end it with a slash")
    folder, new_name = (copy.destination, "") if is_folder else posixpath.split(copy.destination)
    files = [_text(new_name or name, text) for name, text in copy.texts.items()]
    for selection in selections:
        if selection.member.isdir():
            await write(folder, _pieces(_tar(files, copy)))  # a later source wins
            entries = await asyncio.to_thread(list, _entries(selection, ""))
            kept = await _linked_folders(box, copy.destination, entries)
            kept |= _MOUNTED if copy.destination == "/" else set()
            await write(copy.destination, _pieces(_tar((it for it in entries if it[0] not in kept), copy)))
            files = []
        elif copy.unpack and await asyncio.to_thread(_is_archive, selection):
            await write(folder, _pieces(_tar(files, copy)))
            await write(copy.destination, _pieces(_tar(_unpacked(selection), copy, keep_owners=True)))
            files = []
        else:
            files += _entries(selection, new_name or posixpath.basename(selection.name))
    if files:
        await write(folder, _pieces(_tar(files, copy)))


def _with_group(owner: str) -> str | None:
    """In a Dockerfile, a number alone is the group's too."""
    return f"{owner}:{owner}" if owner.isdigit() else owner or None


async def _stat(box: Sandbox, path: str) -> Entry | None:
    with suppress(FileError):
        return await box.files.stat(path)
    return None


def _is_folder(entry: Entry | None) -> bool:
    """Or a link to one."""
    return entry is not None and stat.S_ISDIR(entry.target_mode or entry.mode)


async def _matching(box: Sandbox, folder: str, part: str) -> list[str]:
    names = [part]
    if has_wildcard(part):
        entries = await box.files.entries(folder, 1) if _is_folder(await _stat(box, folder)) else []
        names = [name for it in entries if matches_part(part, name := posixpath.basename(it.path))]
    return [posixpath.join(folder, name) for name in names]


async def _linked_folders(box: Sandbox, destination: str, entries: Iterable[_Item]) -> set[str]:
    """The folders that are links to folders there, like /bin in Debian, and must not replace them."""
    existing, links = {""} if await _stat(box, destination) else set(), set()
    for name, member, _ in entries:
        may_exist = member.isdir() and posixpath.dirname(name) in existing
        if may_exist and (there := await _stat(box, posixpath.join(destination, name))) and _is_folder(there):
            existing.add(name)
            if there.link:
                links.add(name)
    return links


def _entries(selection: Selection, name: str) -> Iterator[_Item]:
    """A file under that name, or what a folder holds: folders first, then in the archive's order."""
    members = (
        selection.archive.below(selection.path) if selection.member.isdir() else [(name, selection.member)]
    )
    for path, member in sorted(members, key=lambda it: (0 if it[1].isdir() else 1 + it[1].offset, it[0])):
        yield path, member, selection.archive.open


def _text(name: str, text: str) -> _Item:
    member, data = tarfile.TarInfo(), text.encode()
    member.size, member.mtime = len(data), int(time.time())
    return name, member, lambda _: io.BytesIO(data)


def _is_archive(selection: Selection) -> bool:
    """By its content, as Docker tells."""
    if not selection.member.isreg():
        return False
    if (file := selection.archive.open(selection.member)).read(len(_ZSTD)) == _ZSTD:
        raise InvalidRequest(f"ADD cannot unpack zstd, as in {selection.name}", "use gzip or xz, or COPY it")
    file.seek(0)
    with suppress(InvalidRequest), reading(selection.name), BoundedTar.open(None, "r|*", file) as tar:
        return tar.next() is not None
    return False


def _unpacked(selection: Selection) -> Iterator[_Item]:
    with BoundedTar.open(None, "r|*", selection.archive.open(selection.member)) as tar:
        while member := tar.next():
            yield member.name, member, tar.extractfile
            tar.members.clear()  # type: ignore[attr-defined]


def _tar(entries: Iterable[_Item], copy: Copy, *, keep_owners: bool = False) -> Iterator[bytes]:
    first_names: dict[tarfile.TarInfo, str] = {}
    with reading("what is copied"):
        for name, member, content in entries:
            header = copying.copy(member)
            header.name, header.uname, header.gname = name, "", ""
            header.pax_headers = {
                k: v for k, v in member.pax_headers.items() if k.startswith("SCHILY.xattr.")
            }
            if not (keep_owners or copy.origin):
                header.uid = header.gid = 0
            if copy.mode is not None:
                header.mode = copy.mode
            if member.isreg():
                header.type = tarfile.REGTYPE
                if not keep_owners and first_names.setdefault(member, name) != name:
                    header.type, header.linkname = tarfile.LNKTYPE, first_names[member]
            header.size = member.size if header.isreg() else 0
            yield header.tobuf()
            if header.isreg() and (file := content(member)):
                yield from iter(partial(file.read, MIB), b"")
                yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


async def _pieces(parts: Iterator[bytes]) -> AsyncIterator[bytes]:
    def gather() -> bytes:
        piece = bytearray()
        for part in parts:
            piece += part
            if len(piece) >= MIB:
                break
        return bytes(piece)

    while piece := await asyncio.to_thread(gather):
        yield piece
