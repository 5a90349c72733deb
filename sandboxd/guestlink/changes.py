"""What a sandbox has changed in its files, as an OCI layer. guest/changes.c writes it."""

import secrets
import struct
from collections.abc import AsyncGenerator, Collection

from sandboxd.errors import FileError, SandboxdError
from sandboxd.guestlink import refusals
from sandboxd.guestlink.commands import PIECE, Exit, Launch
from sandboxd.guestlink.link import GuestLink
from sandboxd.model.network import AGENT

_UNREAD = 4 * PIECE
_COMPLAINT = 600
#: The agent's status for arguments that it does not know.
_USAGE = 2


async def read_changes(link: GuestLink, hiding: Collection[int] = ()) -> AsyncGenerator[bytes, None]:
    """`hiding` has the inodes of writable folders that hide the layers' own, if the guest cannot tell.

    The guest chooses every byte and the length, so the reader must check and bound them.
    """
    command_id, inodes = f"changes-{secrets.token_hex(8)}", struct.pack(f"<{len(hiding)}Q", *hiding)
    launch = Launch(
        [AGENT, "--changes"], {}, "/", stdin=inodes, max_output=_UNREAD, lossless=True, lend_overlay=True
    )
    offsets, complaint, ending = (0, 0), b"", None
    try:
        await link.start(command_id, launch)
        while ending is None:
            chunk = await link.read(command_id, *offsets)
            offsets, ending = (chunk.stdout_offset, chunk.stderr_offset), chunk.exit
            complaint = (complaint + chunk.stderr)[:_COMPLAINT]
            if chunk.stdout:
                yield chunk.stdout
    finally:
        link.release(command_id)
    if ending.exit_code:
        raise _failure(ending, complaint)


def _failure(ending: Exit, complaint: bytes) -> SandboxdError:
    if ending.exit_code == _USAGE:
        return refusals.agent_too_old()
    said = complaint.decode(errors="replace").removeprefix("sandboxd-agent: ").strip()
    cause = repr(said) if said else f"the agent's tool ended with status {ending.exit_code}"
    return FileError(f"cannot collect the sandbox's changes: {cause}")
