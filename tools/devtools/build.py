"""Builds what the Makefile asks for."""

import argparse
import os

from . import deb, guest, wheels
from .errors import say
from .paths import CHECKOUT


def _debs() -> None:
    for package in (deb.daemon_package(), deb.guest_package()):
        built = deb.build(package, CHECKOUT / "dist", zstd_level=9)
        say(f"built {built.relative_to(CHECKOUT)}")


def main() -> int:
    targets = {"guest-assets": guest.assets, "deb": _debs, "lock": wheels.write_lock}
    parser = argparse.ArgumentParser(prog="tools/build", description=__doc__)
    parser.add_argument("target", choices=targets)
    target = parser.parse_args().target
    # These files end up in packages, where everyone must be able to read them.
    os.umask(0o022)
    targets[target]()
    return 0
