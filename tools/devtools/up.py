"""From any state to a test host that runs this checkout."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import boot, deb, image, install, machine, service
from .cache import locked
from .errors import ToolError, say
from .paths import CHECKOUT, STATE
from .shape import Shape

# Beside the state, which is deleted whole.
LOCK = STATE.with_suffix(".lock")


def _deps(step: str) -> None:
    if subprocess.run([CHECKOUT / "tools/deps", step]).returncode:
        raise ToolError("tools/deps failed; fix the cause shown above and try again")


def _venv_then_firecracker() -> list[Path]:
    _deps("venv")
    return image.firecracker()


def up(shape_changes: dict[str, Any], with_sandboxd: bool, folder: Path = machine.FIRST) -> None:
    started = time.monotonic()
    # Files made here end up in packages, where everyone must be able to read them.
    os.umask(0o022)
    with locked(LOCK, "another `tools/testhost up` or `down`"), ThreadPoolExecutor() as pool:
        running = machine.recorded(folder)
        shape = replace(running.shape if running else Shape(), **shape_changes)
        _deps("system")

        # All that the host will be given is built while its image is built and booted.
        firecracker = pool.submit(_venv_then_firecracker)

        def daemon_package() -> deb.Package:
            firecracker.result()
            return deb.daemon_package()

        packages = [pool.submit(deb.guest_package), pool.submit(daemon_package)] if with_sandboxd else []
        host = boot.ensure_running(image.image(shape.release), shape, folder)
        install.firecracker(host, firecracker.result())
        if with_sandboxd:
            for package in packages:
                install.package(host, package.result())
            install.configuration(host)
            service.start(host)
    say(f"the test host is up ({host}) after {time.monotonic() - started:.0f} s")


def down(folder: Path) -> None:
    with locked(LOCK, "another `tools/testhost up` or `down`"):
        machine.stop(folder)
