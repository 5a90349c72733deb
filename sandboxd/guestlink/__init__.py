"""The host's side of the guest agent's protocol, which docs/guest-agent.md describes."""

from sandboxd.guestlink.changes import read_changes
from sandboxd.guestlink.channel import AgentSilent
from sandboxd.guestlink.commands import PIECE, Exit, Launch, Outcome
from sandboxd.guestlink.dial import dial_unix, dial_vsock
from sandboxd.guestlink.files import GuestFile
from sandboxd.guestlink.kept import KeptStream
from sandboxd.guestlink.link import GuestLink
from sandboxd.guestlink.refusals import OldAgent

__all__ = [
    "PIECE",
    "AgentSilent",
    "Exit",
    "GuestFile",
    "GuestLink",
    "KeptStream",
    "Launch",
    "OldAgent",
    "Outcome",
    "dial_unix",
    "dial_vsock",
    "read_changes",
]
