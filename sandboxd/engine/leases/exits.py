"""What became of the sandboxes that ended lately, so that a late call gets the true reason."""

from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import msgspec

from sandboxd.errors import SandboxdError, SandboxNotFound, error_from_code
from sandboxd.host.files import write_atomically

DESTROYED = SandboxNotFound("the sandbox was destroyed", "create a new one")
_REMEMBERED = 4096
_Line = tuple[str, str, str, str | None]


class Fates:
    """Those that their holders have yet to hear of also go to a file, for the next daemon."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Apart, so that a stream of destroys does not push the others out.
        self._destroyed: OrderedDict[str, SandboxdError] = OrderedDict()
        self._fallen: OrderedDict[str, SandboxdError] = OrderedDict()
        lines = path.read_bytes().splitlines() if path.exists() else []
        self._lines = len(lines)
        for line in lines[-_REMEMBERED:]:
            with suppress(msgspec.DecodeError):
                sandbox_id, *error = msgspec.json.decode(line, type=_Line)
                self._fallen[sandbox_id] = error_from_code(*error)  # type: ignore[arg-type]

    def get(self, sandbox_id: str) -> SandboxdError | None:
        return self._fallen.get(sandbox_id) or self._destroyed.get(sandbox_id)

    def add(self, sandbox_id: str, fate: SandboxdError) -> None:
        fates = self._destroyed if fate is DESTROYED else self._fallen
        fates[sandbox_id] = fate
        if len(fates) > _REMEMBERED:
            fates.popitem(last=False)
        if fate is DESTROYED:
            return
        self._lines += 1
        with suppress(OSError):
            if self._lines > 2 * _REMEMBERED:
                self._lines = len(fates)
                write_atomically(self._path, b"".join(_line(*item) for item in fates.items()), durable=False)
            else:
                with self._path.open("ab") as file:
                    file.write(_line(sandbox_id, fate))


def _line(sandbox_id: str, fate: SandboxdError) -> bytes:
    return msgspec.json.encode((sandbox_id, fate.code, fate.message, fate.hint)) + b"\n"
