"""The host's side of the guest agent's protocol, which docs/guest-agent.md describes."""

from sandboxd.guestlink.commands import Exit, Launch, Outcome
from sandboxd.guestlink.dial import dial_unix, dial_vsock
from sandboxd.guestlink.files import GuestFile
from sandboxd.guestlink.link import GuestLink

__all__ = ["Exit", "GuestFile", "GuestLink", "Launch", "Outcome", "dial_unix", "dial_vsock"]
