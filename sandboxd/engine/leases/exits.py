"""What became of the sandboxes that ended lately, so that a late call gets the true reason."""

from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from sandboxd.errors import SandboxdError, SandboxNotFound
from sandboxd.host.files import write_atomically
from sandboxd.model.status import ErrorBody

DESTROYED = SandboxNotFound("the sandbox was destroyed", "create a new one")
_REMEMBERED = 4096
# Of a line, after the id. The first release wrote three.
_FIELDS = ("code", "message", "hint", "retryable", "origin")


class ExitReasons:
    """Every reason but a destroy also goes to a file, for the next daemon."""

    def __init__(self, records: Path) -> None:
        self._path = path = records / ".fates"
        # Apart, so that a stream of destroys does not push the others out.
        self._destroyed: OrderedDict[str, SandboxdError] = OrderedDict()
        self._failed: OrderedDict[str, SandboxdError] = OrderedDict()
        lines = path.read_bytes().splitlines() if path.exists() else []
        self._lines = len(lines)
        for line in lines[-_REMEMBERED:]:
            with suppress(ValueError, msgspec.DecodeError):
                sandbox_id, *fields = msgspec.json.decode(line, type=list[Any])
                error = msgspec.convert(dict(zip(_FIELDS, fields, strict=False)), ErrorBody)
                self._failed[sandbox_id] = error.to_error()

    def failed(self) -> list[str]:
        return list(self._failed)

    def take_over(self, other: "ExitReasons") -> None:
        for sandbox_id, reason in other._failed.items():
            self.add(sandbox_id, reason)

    def get(self, sandbox_id: str) -> SandboxdError | None:
        return self._failed.get(sandbox_id) or self._destroyed.get(sandbox_id)

    def add(self, sandbox_id: str, reason: SandboxdError) -> None:
        reasons = self._destroyed if reason is DESTROYED else self._failed
        reasons[sandbox_id] = reason
        if len(reasons) > _REMEMBERED:
            reasons.popitem(last=False)
        if reason is DESTROYED:
            if self._failed.pop(sandbox_id, None):  # it had been exported, and came back
                self._rewrite()
        elif self._lines >= 2 * _REMEMBERED:
            self._rewrite()
        else:
            self._lines += 1
            with suppress(OSError), self._path.open("ab") as file:
                file.write(_line(sandbox_id, reason))

    def _rewrite(self) -> None:
        self._lines = len(self._failed)
        with suppress(OSError):
            write_atomically(self._path, b"".join(_line(*it) for it in self._failed.items()), durable=False)


def _line(sandbox_id: str, reason: SandboxdError) -> bytes:
    body = ErrorBody.of(reason)
    return msgspec.json.encode((sandbox_id, *(getattr(body, name) for name in _FIELDS))) + b"\n"
