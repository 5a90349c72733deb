"""Structured logging and service notification: to systemd where it runs this process, else to stderr."""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sandboxd.errors import HostError
from sandboxd.model.text import printable, shortened

try:
    from systemd import daemon as _daemon
    from systemd import journal as _journal
except ImportError:
    _daemon = _journal = None

_PRIORITIES = {"error": 3, "warning": 4, "info": 6, "debug": 7}
_threshold = _PRIORITIES["info"]
# Room for a traceback.
_LONGEST_MESSAGE = 16_384


def _stderr_is_journal() -> bool:
    # Children inherit JOURNAL_STREAM even if their stderr goes elsewhere, so compare it with stderr.
    stat = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stat.st_dev}:{stat.st_ino}"


_native = _journal is not None and _stderr_is_journal()


def set_level(level: str) -> None:
    global _threshold
    _threshold = _PRIORITIES[level]


def keeps(level: str) -> bool:
    return _PRIORITIES[level] <= _threshold


def log(
    level: str, event: str, message: str, labels: Mapping[str, str] | None = None, **fields: object
) -> None:
    """Write one entry. `sandbox_id="x"` becomes the field `SANDBOX_ID=x`; None is left out.

    `labels` are the caller's. A warning's text ends with them, since most readers see no fields.
    """
    priority = _PRIORITIES[level]
    if priority > _threshold:
        return
    message = shortened(message, _LONGEST_MESSAGE)
    if labels is not None:
        fields["labels"] = json.dumps(labels, ensure_ascii=False, separators=(",", ":")) if labels else "{}"
        if labels and priority <= _PRIORITIES["warning"]:
            message += f" {fields['labels']}"
    # A full or absent log must not fail the operation that it describes.
    with suppress(OSError):
        if _native:
            fields.update(message=message, priority=priority, syslog_identifier="sandboxd", event=event)
            _journal.sendv(*[f"{k.upper()}={printable(str(v))}" for k, v in fields.items() if v is not None])
        else:
            subject = f" {fields['sandbox_id']}:" if fields.get("sandbox_id") else ""
            sys.stderr.write(f"{time.strftime('%H:%M:%S')} {level}:{subject} {printable(message)}\n")


def notify(state: str, descriptors: Sequence[int] = ()) -> None:
    """Tell systemd `READY=1`, `WATCHDOG=1` and the like, if it is listening."""
    if "NOTIFY_SOCKET" not in os.environ:
        return
    if _daemon is None:
        raise HostError(
            "systemd's Python binding is missing", "install python3-systemd, or sandboxd[systemd]"
        )
    _daemon.notify(state, **({"fds": list(descriptors)} if descriptors else {}))


def inherited_descriptors() -> list[int]:
    """What systemd has passed on, from a socket unit or from the service's descriptor store."""
    return list(_daemon.listen_fds()) if _daemon else []
