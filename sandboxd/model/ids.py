"""Sandbox ids. In a fleet they are `sb-TAG-RANDOM`, where the tag stands for the host's name.

The last two digits name the worker that made the sandbox. In the main process they are above `MOST_WORKERS`.
"""

import hashlib
import re
import secrets

MOST_WORKERS = 63
_WORKERS = {f"{number:02x}": number for number in range(1, MOST_WORKERS + 1)}
_TAGGED = re.compile(r"sb-([0-9a-f]{8})-[0-9a-f]{16}")


def node_tag(name: str) -> str:
    """A hash of a host's name. The name itself may be too long for the guest's hostname."""
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]


def new_sandbox_id(tag: str | None = None, worker: int = 0) -> str:
    digits = secrets.token_hex(8)
    if worker or digits[-2:] in _WORKERS:
        digits = f"{digits[:-2]}{worker or 255 - _WORKERS[digits[-2:]]:02x}"
    return f"sb-{tag}-{digits}" if tag else f"sb-{digits}"


def worker_of(sandbox_id: str) -> int:
    """0 if it names none."""
    return _WORKERS.get(sandbox_id[-2:], 0)


def tag_of(sandbox_id: str) -> str | None:
    match = _TAGGED.fullmatch(sandbox_id)
    return match[1] if match else None
