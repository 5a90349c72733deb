"""The program that makes layers. `workers` starts it in the launcher, with the daemon's user.

A decompressor is C code that reads hostile bytes, so it has a process to itself, which can open nothing.
The tar is hashed after that process: whatever comes out of it is stored under its true digest. The process
that reads the tar has no privilege either. Only the last step of the folder form has any.
"""

import errno
import fcntl
import marshal
import os
import resource
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NamedTuple, NoReturn

from sandboxd.templates.layers import decompress, erofs, folder, limits, tar
from sandboxd.templates.layers.apply import UNKNOWN, Applier
from sandboxd.templates.layers.assumptions import Assumptions, patch
from sandboxd.templates.layers.form import FILES, INDEX, SPARE
from sandboxd.templates.layers.index import Index, Summary, write_index
from sandboxd.templates.layers.limits import DiskFull, Failure, Misplaced, Refused
from sandboxd.templates.layers.tree import PLAIN, Entry, File, Folder, merge, paths_of_files

LONGEST_REPLY = 4096
_PIPE_SIZE = 1 << 20
_SIGKILL = 9


class Output(NamedTuple):
    writer: erofs.ErofsWriter | folder.FolderWriter
    index_file: BinaryIO


def serve(requests: str, replies: str) -> None:
    """Run each request in a child. The reply is "0", or the first line that a failed child wrote."""
    decompress.choose(decompress.GZIP)  # imported once for all
    with open(requests, "rb") as asked, open(replies, "wb", buffering=0) as out:
        while asked.peek():
            said, errors = os.pipe2(os.O_NONBLOCK)
            job = _fork(partial(_in_child, errors, marshal.load(asked)))
            os.close(errors)
            status = os.waitpid(job, 0)[1]
            with open(said, "rb", buffering=0) as lines:
                line = (lines.read(LONGEST_REPLY) or b"").partition(b"\n")[0]
            out.write((line or _killed(status)) if status else b"0")


def _in_child(errors: int, arguments: list[str]) -> None:
    os.dup2(errors, 2)
    os.closerange(3, errors + 1)
    for limit, most in (
        (resource.RLIMIT_AS, limits.MOST_MEMORY),
        (resource.RLIMIT_CPU, limits.MOST_CPU_SECONDS),
        (resource.RLIMIT_CORE, 0),
    ):
        allowed = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if allowed < 0 else min(most, allowed),) * 2)
    os.umask(0o022)
    main(*arguments)


def main(job: str, into: str, kind: str, first_id: str, user: str, *arguments: str) -> None:
    """`into` is an empty folder. Root works under the id `user`, and the one before it."""
    os.chdir(into)
    if job == "convert":
        _convert(kind, int(user), arguments[0], int(arguments[1]))
    else:
        _derive(kind, int(user), job, arguments[0], arguments[1:])
    if kind == "folder":
        index = Index(os.open(INDEX, os.O_RDONLY))
        if not os.geteuid():
            os.chown(SPARE, 0, 0)
            os.chroot(".")
        folder.arrange(index.root, int(first_id) if first_id else None, keep_unused=index.summary.depends)


def widen(pipe: int) -> None:
    with suppress(PermissionError):  # an ordinary user has only so much memory for pipes
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)


def _convert(kind: str, user: int, path: str, most: int) -> None:
    source, start = os.open(path, os.O_RDONLY), b""
    while len(start) < decompress.MAGIC and (more := os.read(source, decompress.MAGIC - len(start))):
        start += more
    children = []
    if new := decompress.choose(start):
        plain, sink = os.pipe()
        widen(sink)

        def unpack() -> None:
            os.close(plain)
            _confine(user - 1, opens_files=False)
            # The pipe stays open until the exit, so that a failure here is told before the reader's.
            with open(sink, "wb", closefd=False) as out:
                decompress.decompress(new, start, source, out)

        children.append(_fork(unpack))
        os.close(sink)
        source, start = plain, b""

    def parse() -> None:
        output = _open_output(kind, user)
        _confine(user, opens_files=kind == "folder")
        _read_tar(tar.Stream(source, start, most), output)

    children.append(_fork(parse))
    os.close(source)
    _wait(children)


def _read_tar(stream: tar.Stream, output: Output) -> None:
    applier, entries, alone = Applier([UNKNOWN]), list[Entry](), True
    for path, link, meta, content in tar.members(stream):
        if len(entries) == limits.MOST_ENTRIES:
            raise Refused(f"has over {limits.MOST_ENTRIES:,} entries")
        place = output.writer.add(meta, content) if stat.S_ISREG(meta.mode) else ()
        entries.append(entry := Entry(path, link, File(meta, place)))
        try:
            if alone:
                applier.add(entry)
        except Misplaced:
            alone = False
    assumptions = applier.assumptions() if alone else None
    diff_id = stream.digest()
    _finish(output, applier.root, diff_id, diff_id, assumptions, entries)


def _derive(kind: str, user: int, job: str, key: str, layers: tuple[str, ...]) -> None:
    """`merge` makes one layer of all. The other jobs are a `Remedy` for the last one."""
    indexes = [Index(os.open(f"{layer}/{INDEX}", os.O_RDONLY)) for layer in layers]
    readers: dict[Folder | None, Callable[[File], tar.Pieces]] = {
        index.root: folder.FolderReader(layer, index.root)
        if kind == "folder"
        else partial(erofs.read_content, os.open(f"{layer}/{FILES}", os.O_RDONLY))
        for layer, index in zip(layers, indexes, strict=True)
    }
    output = _open_output(kind, user)
    if kind == "erofs":  # a folder's files have many owners
        _confine(user, opens_files=False)
    if job == "merge":
        root = Folder(PLAIN, indexes[0].root.opaque)
        for index in indexes:
            merge(root, index.root)
    else:
        applier = Applier(below := [index.root for index in reversed(indexes[:-1])])
        for entry in indexes[-1].entries():
            applier.add(entry)
        root = patch(indexes[-1].root, [applier.root, *below]) if job == "patch" else applier.root
    for file in paths_of_files(root):
        if file.place:
            file.place = output.writer.add(file.meta, readers[file.origin](file))
    _finish(output, root, "", key, {}, [])


def _open_output(kind: str, user: int) -> Output:
    index = open(INDEX, "xb")  # noqa: SIM115
    if kind == "erofs":
        return Output(erofs.ErofsWriter(os.open(FILES, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444)), index)
    os.mkdir(SPARE, 0o700)
    if not os.geteuid():
        os.chown(SPARE, user, user)
    return Output(folder.FolderWriter(os.open(SPARE, os.O_RDONLY)), index)


def _finish(
    output: Output, root: Folder, diff_id: str, name: str, assumed: Assumptions | None, entries: list[Entry]
) -> None:
    """`name` ends in a hash."""
    size, depends = output.writer.finish(root, bytes.fromhex(name[-32:])), assumed != {}
    summary = Summary(diff_id, size, not (root.children or root.opaque or depends), root.opaque, depends)
    write_index(output.index_file, summary, root, assumed, entries if depends else [])


def _confine(user: int, *, opens_files: bool) -> None:
    if not os.geteuid():
        os.chroot(".")
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
    if not opens_files:  # nor sockets
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))


def _fork(work: Callable[[], None]) -> int:
    return os.fork() or _exit_after(work)


def _wait(children: list[int]) -> None:
    """Ends this process if one has failed. The first line that they wrote has the cause."""
    while children:
        pid, status = os.wait()
        children.remove(pid)
        if status:
            if os.WIFSIGNALED(status):
                os.write(2, _killed(status) + b"\n")
            for other in children:
                os.kill(other, _SIGKILL)
                os.waitpid(other, 0)
            os._exit(1)


def _killed(status: int) -> bytes:
    return b"%d it was killed by signal %d" % (Failure.status, os.WTERMSIG(status))


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """A failure is one line: its status and its text."""
    try:
        work()
        os._exit(0)
    except BrokenPipeError:  # the reader has failed, and says why
        os._exit(0)
    except MemoryError:
        failure: Failure = Refused(f"needs over {limits.MOST_MEMORY >> 30} GiB of memory to convert")
    except Failure as error:
        failure = error
    except BaseException as error:
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        failure = DiskFull() if full else Failure(ascii(error)[:300])
    os.write(2, f"{failure.status} {failure}\n".encode())
    os._exit(1)
