"""Find and run the host's programs."""

import os
import shutil
from pathlib import Path

from sandboxd.errors import HostError, TemplateError
from sandboxd.host.launcher.client import Launcher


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
        raise TemplateError(f"{name} {ending}")
