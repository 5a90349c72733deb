"""Copy out of a sandbox. Everything arrives in a draft, and takes its place only once it is whole."""

import os
import secrets
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandboxd.client.copying.guest_files import LeftOut, Sandbox, check_ran, is_directory, own_name, until
from sandboxd.client.copying.unpack import unpack
from sandboxd.client.handles import Command
from sandboxd.errors import FileError

# Single files are read with root's rights too.
_ROOT = "root"


def copy_out(sandbox: Sandbox, source: str, target: str, stop: threading.Event) -> LeftOut:
    is_tree = is_directory(sandbox, source)
    # Links in what the user typed are followed. No other link is.
    path = Path(os.path.realpath(target))
    if target.endswith("/") or path.is_dir():
        path.mkdir(parents=True, exist_ok=True)
        path /= own_name(source)
    elif not is_tree and os.path.exists(target) and not os.path.isfile(target):  # /dev/stdout, a pipe
        with open(target, "wb") as device:
            device.writelines(until(stop, sandbox.read_chunks(source)))
        return []
    if not is_tree and _is_real_directory(path):
        next(sandbox.read_chunks(source), None)  # a missing source is the sandbox's doing, not a clash
    _check_replaceable(path, is_tree)
    if is_tree:
        return _tree(sandbox, source, path, stop)
    _file(sandbox, source, path, stop)
    return []


def _file(sandbox: Sandbox, source: str, target: Path, stop: threading.Event) -> None:
    draft = target.with_name(f".sandboxctl-{secrets.token_hex(8)}")
    replaces = target.is_file() and not target.is_symlink()
    mode = 0o600 if replaces else _mode_of(sandbox, source)
    with _blaming(target.parent):
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with _blaming(target), open(descriptor, "wb") as file:
            file.writelines(until(stop, sandbox.read_chunks(source)))
            if replaces:
                old = target.stat()
                with suppress(PermissionError):
                    os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, old.st_mode & 0o777)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _mode_of(sandbox: Sandbox, path: str) -> int:
    """Where the image has no stat, that of a plain file."""
    result = sandbox.exec(["stat", "-L", "-c", "%a", "--", path], user=_ROOT, timeout=10)
    with suppress(ValueError):
        return int(result.stdout[:8], 8) & 0o777
    return 0o666


def _tree(sandbox: Sandbox, source: str, target: Path, stop: threading.Event) -> LeftOut:
    # The draft must be on the target's file system, to be renamed into it.
    home = target if target.is_dir() else target.parent
    with _blaming(home):
        drafts = tempfile.TemporaryDirectory(prefix=".sandboxctl-", dir=home)
    with drafts:
        draft = Path(drafts.name, "tree")
        tar = sandbox.start(["tar", "-cf", "-", "."], cwd=source, user=_ROOT, lossless=True)
        with tar._killed_on_error():
            left_out = unpack(until(stop, _output_of(tar)), draft)
        for new, old in list(_moves(draft, target)):
            new.replace(old)
    return left_out


def _output_of(tar: Command) -> Iterator[bytes]:
    stderr = b""
    for piece in tar.output():
        stderr = (stderr + piece.stderr)[:4096]
        if piece.result:
            check_ran("tar", piece.result, stderr)
        yield piece.stdout


def _moves(new: Path, old: Path) -> Iterator[tuple[Path, Path]]:
    """The renames that merge `new` into `old`."""
    _check_replaceable(old, _is_real_directory(new))
    if _is_real_directory(old):
        for child in new.iterdir():
            yield from _moves(child, old / child.name)
    else:
        yield new, old


def _check_replaceable(old: Path, by_directory: bool) -> None:
    if os.path.lexists(old) and _is_real_directory(old) != by_directory:
        kind = "link" if old.is_symlink() else "file" if by_directory else "directory"
        raise FileError(
            f"cannot replace the {kind} {old} with a {'directory' if by_directory else 'file'}",
            "move it away, or choose another target",
            origin="request",
        )


def _is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """The user does not know the draft's name."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
