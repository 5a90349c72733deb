"""What copies in both directions need to know of a sandbox's files."""

import posixpath

from sandboxd.client.sync import Sandbox
from sandboxd.errors import FileError, FileNotFound
from sandboxd.model.command import ExecResult

_NO_SUCH_PROGRAM = 127


def is_directory(sandbox: Sandbox, path: str) -> bool:
    """Asks no program of the image: behind a slash, anything but a directory is not found."""
    try:
        next(sandbox.read_chunks(path + "/"), None)
    except FileError as error:
        return not isinstance(error, FileNotFound)
    return False


def own_name(path: str) -> str:
    """What `path` is called inside a target directory. Empty for `dir/.`, which means its contents."""
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


def check_ran(program: str, result: ExecResult, stderr: bytes) -> None:
    if result.exit_code == _NO_SUCH_PROGRAM:
        raise FileError(
            f"this copy needs {program} in the sandbox", "add it to the image, or copy single files"
        )
    if not result.ok:
        cause = stderr.decode(errors="replace").strip().partition("\n")[0][:300]
        raise FileError(f"{program} failed in the sandbox: {cause or f'exit status {result.exit_code}'}")
