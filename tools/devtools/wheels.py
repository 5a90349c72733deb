"""The pinned wheels that the packages bundle, chosen and compiled for the target's Python."""

import json
import os
import shutil
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from . import guest
from .cache import cached, digest, files_under
from .debian import DEB_PYTHONS, PYTHON
from .errors import ToolError
from .paths import CHECKOUT, VENV_PYTHON
from .programs import pip, run

#: By extra. Debian has numpy for the target's Python, so only the rpm bundles the second.
LOCKS = {"daemon": CHECKOUT / "packaging/requirements.lock", "sweep": CHECKOUT / "packaging/sweep.lock"}
SITE = "usr/lib/sandboxd/site"
SYSTEM_PYTHON = Path(f"/usr/bin/python{PYTHON}")
#: By extra, the Pythons that its tree serves.
PYTHONS = {"daemon": DEB_PYTHONS, "sweep": (PYTHON,)}


def _target(python: str) -> list[str]:
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("_2_28", "_2_17", "2014")]
    return ["--only-binary=:all:", f"--python-version={python}", "--implementation=cp", *platforms]


def project() -> dict[str, Any]:
    return dict(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"])


def _requirements(extra: str) -> list[str]:
    base = project()["dependencies"] if extra == "daemon" else []
    return sorted(base + project()["optional-dependencies"][extra])


def _lock_header(extra: str) -> str:
    return "".join(f"# {line}\n" for line in ["Written by `make lock`, for:", *_requirements(extra)]) + "\n"


def write_locks() -> None:
    for extra in LOCKS:
        write_lock(extra)


def write_lock(extra: str) -> None:
    # pip judges a dependency's conditions by the Python that runs it, whatever --python-version says.
    if not SYSTEM_PYTHON.exists():
        raise ToolError(f"choosing the pins needs {SYSTEM_PYTHON}; run `make lock` on Debian 12")
    oldest, *later = PYTHONS[extra]
    hashes = {pin: {sha256} for pin, sha256 in _resolve(oldest, _requirements(extra)).items()}
    for python in later:  # the same versions, so that only their compiled modules differ
        for pin, sha256 in _resolve(python, ["--no-deps", *hashes]).items():
            hashes[pin].add(sha256)
    lines = [" --hash=sha256:".join((pin, *sorted(hashes[pin]))) + "\n" for pin in sorted(hashes)]
    LOCKS[extra].write_text(_lock_header(extra) + "".join(lines))


def _resolve(python: str, requirements: list[str]) -> dict[str, str]:
    """Each chosen wheel's SHA-256, by its pin."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.json")
        resolve = ("install", "--dry-run", "--ignore-installed", "--target", scratch, "--report", str(report))
        arguments = (*resolve, *_target(python), *requirements)
        pip(VENV_PYTHON, "--python", SYSTEM_PYTHON, *arguments, doing="choose the pins")
        chosen = json.loads(report.read_text())["install"]
    pins = (f"{wheel['metadata']['name'].lower()}=={wheel['metadata']['version']}" for wheel in chosen)
    hashes = (wheel["download_info"]["archive_info"]["hashes"]["sha256"] for wheel in chosen)
    return dict(zip(pins, hashes, strict=True))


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


def _unpack_wheels(extra: str, out: Path) -> None:
    exactly_the_lock = ("--no-deps", "--require-hashes", "--requirement", str(LOCKS[extra]))
    # A compiled module has its Python's version in its name, so all versions fit in one tree.
    for python in reversed(PYTHONS[extra]):
        with tempfile.TemporaryDirectory() as scratch:
            options = ("--no-compile", "--target", scratch, *_target(python), *exactly_the_lock)
            pip(VENV_PYTHON, "install", *options, doing="fetch the pinned wheels")
            os.chmod(scratch, 0o755)  # the tree's own mode is copied too
            shutil.copytree(scratch, out, dirs_exist_ok=True)
    shutil.rmtree(out / "bin", ignore_errors=True)
    # What only a compiler or a debugger reads is over half of the bytes.
    for pattern in ("*.c", "*.h", "*.pyx", "*.pxd", "*.pxi", "*.pyi", "*.a"):
        for source in out.rglob(pattern):
            source.unlink()
    # strip corrupts libraries whose paths were patched, as they are in a wheel that brings others along.
    if not any(out.glob("*.libs")):
        run("strip", "--strip-unneeded", *out.rglob("*.so"), doing="strip the wheels' libraries")
    for tests in list(out.glob("numpy/**/tests")):
        shutil.rmtree(tests)
    for file in files_under(out):
        file.chmod(0o644)
        # They are only imported, and linters would take them for programs.
        if file.suffix == ".py" and (text := file.read_bytes()).startswith(b"#!"):
            file.write_bytes(b"# " + text[2:])
    compile_tree(out, f"/{SITE}", check_source=False)


def wheel_tree(extra: str = "daemon") -> Path:
    lock = LOCKS[extra]
    if not lock.read_text().startswith(_lock_header(extra)):
        raise ToolError(f"pyproject.toml's dependencies differ from packaging/{lock.name}; run `make lock`")
    key = digest(lock, Path(__file__), *PYTHONS[extra])
    return cached("wheels", key, "the bundled wheels", lambda out: _unpack_wheels(extra, out))
