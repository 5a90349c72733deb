"""Find and run the host's programs."""

import os
import re
import shutil
from pathlib import Path

from sandboxd.errors import HostError, TemplateError
from sandboxd.host.launcher.client import Launcher

_NOT_STARTED = 127
_NO_ROOM = re.compile("No space left on device|Disk quota exceeded|Cannot allocate memory|Input/output error")


def find_program(name: str, fix: str) -> str:
    # mke2fs lives in sbin, which an ordinary user's PATH leaves out.
    search = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/local/bin", "/usr/sbin", "/sbin"])
    if path := shutil.which(name, path=search):
        return os.path.abspath(path)
    raise HostError(f"{name} was not found", fix)


async def run_program(launcher: Launcher, package: str, name: str, *arguments: str | Path) -> None:
    """Run one step of a template's build. `package` is what to install if the program is missing."""
    ending = await launcher.run([find_program(name, f"install {package}"), *map(str, arguments)])
    if ending.code:
        # A signal, a failure to start and a lack of room are the host's doing, whatever the recipe says.
        by_host = ending.code < 0 or ending.code == _NOT_STARTED or _NO_ROOM.search(ending.console)
        raise (HostError if by_host else TemplateError)(f"{name} {ending}")
