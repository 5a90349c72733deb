"""The pinned wheels that the deb bundles, chosen and compiled for the target's Python."""

import json
import shutil
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from . import guest
from .cache import cached, digest
from .debian import PYTHON
from .errors import ToolError
from .paths import CHECKOUT, VENV_PYTHON
from .programs import pip, run

LOCK = CHECKOUT / "packaging/requirements.lock"
SITE = "usr/lib/sandboxd/site"
SYSTEM_PYTHON = Path(f"/usr/bin/python{PYTHON}")
TARGET = (
    "--only-binary=:all:",
    f"--python-version={PYTHON}",
    "--implementation=cp",
    *(f"--platform=manylinux{glibc}_x86_64" for glibc in ("_2_28", "_2_17", "2014")),
)


def project() -> dict[str, Any]:
    return dict(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"])


def _requirements() -> list[str]:
    return sorted(project()["dependencies"] + project()["optional-dependencies"]["daemon"])


def _lock_header() -> str:
    return "".join(f"# {line}\n" for line in ["Written by `make lock`, for:", *_requirements()]) + "\n"


def write_lock() -> None:
    # pip judges a dependency's conditions by the Python that runs it, whatever --python-version says.
    if not SYSTEM_PYTHON.exists():
        raise ToolError(f"choosing the pins needs {SYSTEM_PYTHON}; run `make lock` on Debian 12")
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        resolve = ("install", "--dry-run", "--ignore-installed", "--target", scratch, "--report", str(report))
        pip(
            VENV_PYTHON,
            "--python",
            SYSTEM_PYTHON,
            *resolve,
            *TARGET,
            *_requirements(),
            doing="choose the pins",
        )
        chosen = json.loads(report.read_text())["install"]
    pins = sorted(
        f"{wheel['metadata']['name'].lower()}=={wheel['metadata']['version']} "
        f"--hash=sha256:{wheel['download_info']['archive_info']['hashes']['sha256']}\n"
        for wheel in chosen
    )
    LOCK.write_text(_lock_header() + "".join(pins))


def _borrowed_python() -> list[str | Path]:
    """The target's Python from the guest's root files, for a machine whose own is another version."""
    archive = guest.rootfs() / "python.tar"

    def unpack(out: Path) -> None:
        run("tar", "--extract", "--no-same-owner", "--file", archive, "-C", out, doing="unpack Python")

    root = cached("python", archive.parent.name.rpartition("-")[2], f"Python {PYTHON}", unpack)
    libraries = root / "usr/lib/x86_64-linux-gnu"
    loader = libraries / "ld-linux-x86-64.so.2"
    return [loader, "--library-path", libraries, root / SYSTEM_PYTHON.relative_to("/")]


def compile_tree(directory: Path, installed_at: str, check_source: bool) -> None:
    """Byte code keyed by content, not by file times, which copying and packaging may change."""
    python: list[str | Path] = [SYSTEM_PYTHON] if SYSTEM_PYTHON.exists() else _borrowed_python()
    mode = "checked-hash" if check_source else "unchecked-hash"
    options = ("-q", "-f", "-d", installed_at, f"--invalidation-mode={mode}")
    run(*python, "-I", "-m", "compileall", *options, directory, doing=f"compile {installed_at}")


def _unpack_wheels(out: Path) -> None:
    exactly_the_lock = ("--no-deps", "--require-hashes", "--requirement", str(LOCK))
    options = ("--no-compile", "--target", str(out), *TARGET, *exactly_the_lock)
    pip(VENV_PYTHON, "install", *options, doing="fetch the pinned wheels")
    shutil.rmtree(out / "bin", ignore_errors=True)
    # What only a compiler or a debugger reads is over half of the bytes.
    for pattern in ("*.c", "*.h", "*.pyx", "*.pxd", "*.pxi", "*.pyi"):
        for source in out.rglob(pattern):
            source.unlink()
    run("strip", "--strip-debug", *out.rglob("*.so"), doing="strip the wheels' libraries")
    compile_tree(out, f"/{SITE}", check_source=False)


def wheel_tree() -> Path:
    if not LOCK.read_text().startswith(_lock_header()):
        raise ToolError(
            "pyproject.toml's dependencies differ from packaging/requirements.lock; run `make lock`"
        )
    return cached("wheels", digest(LOCK, Path(__file__), PYTHON), "the bundled wheels", _unpack_wheels)
