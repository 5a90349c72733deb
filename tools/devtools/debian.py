"""Runs the recipes, which build from Debian's packages through this machine's own mirror."""

import os
import subprocess
import threading
from pathlib import Path

from .cache import cached, digest
from .errors import ToolError
from .paths import RECIPES
from .programs import run

SUITE = "bookworm"
#: What the test host can run. All else is built from the first.
RELEASES = (SUITE, "trixie")
PYTHON = "3.11"
#: Those of Debian 12, Ubuntu 24.04 and Debian 13.
DEB_PYTHONS = (PYTHON, "3.12", "3.13")
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# mmdebstrap ignores this machine's apt settings, but needs these to reach the mirror the same way.
INHERITED = ("Acquire::http", "Acquire::Check-")

_password_prompt = threading.Lock()


def sources(index_targets: str, release: str = SUITE) -> list[str]:
    """From apt's "URI LABEL" lines. Empty, which means mmdebstrap's default, without both archives."""
    uris = {label: uri for uri, _, label in (line.partition(" ") for line in index_targets.splitlines())}
    suites = {"Debian": release, "Debian-Security": f"{release}-security"}
    if not suites.keys() <= uris.keys():
        return []
    return [f"deb [signed-by={KEYRING}] {uris[label]} {suite} main" for label, suite in suites.items()]


def recipe_inputs(name: str, release: str = SUITE) -> list[str | Path]:
    return [release, RECIPES / "bootstrap.sh", RECIPES / f"{name}.sh"]


def run_recipe(name: str, out: Path, doing: str, release: str = SUITE) -> None:
    targets = run("apt-get", "indextargets", "--format", "$(REPO_URI) $(LABEL)", doing="list apt's sources")
    settings = run("apt-config", "dump", "--no-empty", doing="read apt's settings").splitlines()
    options = [f"--aptopt={line}" for line in settings if line.startswith(INHERITED)]
    script = RECIPES / f"{name}.sh"
    mirrors = sources(targets, release)
    run(*_as_root(), "bash", script, out, *options, release, out / "work/root", *mirrors, doing=doing)


def recipe_output(name: str, what: str) -> Path:
    return cached(
        name, digest(*recipe_inputs(name)), what, lambda out: run_recipe(name, out, f"build {what}")
    )


def _as_root() -> list[str]:
    if os.geteuid() == 0:
        return []
    with _password_prompt:
        prompt = "Building from Debian's packages needs root. Password for %p: "
        if subprocess.run(["sudo", "-p", prompt, "true"]).returncode:
            raise ToolError("building from Debian's packages needs root; allow sudo, or run as root")
    return ["sudo", "--preserve-env=http_proxy,https_proxy,no_proxy"]
