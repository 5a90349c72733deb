"""Sandbox ids. In a fleet they are `sb-TAG-RANDOM`, where the tag stands for the host's name."""

import hashlib
import re
import secrets

_TAGGED = re.compile(r"sb-([0-9a-f]{8})-[0-9a-f]{16}")


def node_tag(name: str) -> str:
    """A hash of a host's name. The name itself may be too long for the guest's hostname."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]


def new_sandbox_id(tag: str | None = None) -> str:
    return f"sb-{tag}-{secrets.token_hex(8)}" if tag else f"sb-{secrets.token_hex(8)}"


def tag_of(sandbox_id: str) -> str | None:
    match = _TAGGED.fullmatch(sandbox_id)
    return match[1] if match else None
