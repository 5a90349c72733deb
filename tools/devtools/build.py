"""Builds what the Makefile asks for."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from . import container, deb, documents, guest, rpm, wheels
from .debian import recipe_output
from .errors import say
from .paths import CHECKOUT

DIST = CHECKOUT / "dist"


def _built(path: Path) -> None:
    say(f"built {path.relative_to(CHECKOUT)}")


def _debs() -> None:
    for package in (deb.daemon_package(), deb.guest_package()):
        # Debian's archive tools take no zstd.
        _built(deb.build(package, DIST, "xz", finish=documents.add_to_deb))


def _rpms() -> None:
    for path in rpm.build(DIST):
        _built(path)


def main() -> int:
    targets: dict[str, Callable[[], object]] = {
        "guest-assets": guest.assets,
        "deb": _debs,
        "rpm": _rpms,
        "image": lambda: _built(container.build(DIST)),
        "lock": wheels.write_locks,
        "rpm-test-root": lambda: print(recipe_output("rpm-test-root", "a root for the rpms") / "root.tar"),
    }
    parser = argparse.ArgumentParser(prog="tools/build", description=__doc__)
    parser.add_argument("target", choices=targets)
    target = parser.parse_args().target
    # These files end up in packages, where everyone must be able to read them.
    os.umask(0o022)
    targets[target]()
    return 0
