"""Carry what a compile step changed to another sandbox, with the image's own GNU `find` and `tar`."""

from contextlib import suppress
from dataclasses import dataclass

from sandboxd.errors import InvalidRequest
from sandboxd.model.command import MAX_OUTPUT_LIMIT, ExecRequest, ExecResult
from sandboxd.model.units import KIB, MIB
from sandboxd.service import Sandbox

# The agent holds the archive in the guest's memory while the program runs.
_LARGEST = 16 * MIB
# The removed paths are arguments of one command.
_LONGEST_REMOVED = 64 * KIB
_TIMEOUT = 30.0
_PROCESS = b"P"
# Each entry is `KIND CTIME SIZE PATH`. A kernel thread has no `exe`.
_LIST = r"""
for process in /proc/[0-9]*; do
    [ "$process" = /proc/$$ ] || [ ! -e "$process/exe" ] || printf 'P 0 0 %s\0' "$process"
done
exec find "$1" \( -path /proc -o -path /sys \) -prune -o ! -type b ! -type c -printf '%y %C@ %s %p\0'
"""
_PACK = "exec tar --format=posix --numeric-owner --no-recursion --null -T - -cPf -"
_UNPACK = '{ [ $# = 0 ] || rm -rf -- "$@"; } && exec tar --numeric-owner -xpPf -'


@dataclass(frozen=True)
class Changes:
    removed: list[str]
    archive: bytes


async def list_state(box: Sandbox, root: str) -> bytes | None:
    """The processes, and the files under `root`. None if the image cannot say."""
    return await _run(box, _LIST, [root], max_output=MAX_OUTPUT_LIMIT)


async def changes_since(box: Sandbox, root: str, before: bytes) -> Changes | None:
    """None if they cannot be carried whole: a process runs on, they are too large, or a tool fails."""
    if (after := await list_state(box, root)) is None:
        return None
    old, new = set(before.split(b"\0")), set(after.split(b"\0"))
    changed = {entry.split(b" ", 3)[-1]: entry[:1] for entry in new - old}
    replaced = {entry.split(b" ", 3)[-1]: entry[:1] for entry in old - new if entry[:1] != _PROCESS}
    removed = [path for path, kind in replaced.items() if changed.get(path) != kind]
    if _PROCESS in changed.values() or sum(map(len, removed)) > _LONGEST_REMOVED:
        return None
    # Sorted, so that a folder comes before what is in it.
    archive = await _run(box, _PACK, [], b"".join(path + b"\0" for path in sorted(changed)), _LARGEST)
    with suppress(UnicodeError):
        return None if archive is None else Changes([path.decode() for path in removed], archive)
    return None


async def apply(box: Sandbox, changes: Changes) -> bool:
    return await _run(box, _UNPACK, changes.removed, changes.archive) is not None


async def _run(
    box: Sandbox, script: str, arguments: list[str], stdin: bytes = b"", max_output: int = KIB
) -> bytes | None:
    request = ExecRequest(
        command=["/bin/sh", "-c", script, "sh", *arguments],
        env={"PATH": "/usr/bin:/bin", "LC_ALL": "C", "TAR_OPTIONS": "--warning=no-timestamp"},
        cwd="/",
        user="root",
        stdin=stdin,
        timeout=_TIMEOUT,
        max_output=max_output,
    )
    result: ExecResult | None = None
    with suppress(InvalidRequest):  # the compile step may have broken the sandbox
        result = await box.run(request)
    return result.stdout if result and result.ok and not (result.truncated or result.stderr) else None
