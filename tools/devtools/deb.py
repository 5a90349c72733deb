"""The two Debian packages: what goes where, and how they are put together."""

import os
import runpy
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from . import guest
from .cache import digest, files_under
from .debian import DEB_PYTHONS, PYTHON
from .paths import CACHE, CHECKOUT
from .programs import run
from .wheels import SITE, compile_tree, project, wheel_tree

PACKAGING = CHECKOUT / "packaging/deb"
LIB = "usr/lib/sandboxd"
HOLDER = "sandboxd.host.launcher.server:main"
MAINTAINER = "The sandboxd project <maintainers@sandboxd.example>"
UNITS = ("sandboxd.service", "sandboxd-holder.service", "sandboxd.slice")


@dataclass(frozen=True)
class Package:
    """Keys are paths in the package."""

    name: str
    # Files and directories of the checkout.
    copied: dict[str, Path] = field(default_factory=dict)
    # Directories of the cache, whose names stand for their contents.
    linked: dict[str, Path] = field(default_factory=dict)
    # Text; it is executable if it starts with "#!".
    written: dict[str, str] = field(default_factory=dict)
    empty_directories: tuple[str, ...] = ()

    def key(self) -> str:
        return digest(
            Path(__file__),
            *(part for item in self.copied.items() for part in item),
            *(f"{path} {source.name}" for path, source in self.linked.items()),
            *(part for item in self.written.items() for part in item),
        )


def version() -> str:
    return str(runpy.run_path(str(CHECKOUT / "sandboxd/version.py"))["__version__"])


def launcher(entry_point: str, flags: str, python: str = "python3") -> str:
    module, _, function = entry_point.partition(":")
    return (
        f"#!/usr/bin/{python} {flags}\n"
        "import sys\n\n"
        f'sys.path.insert(0, "/{SITE}")\n'
        f"from {module} import {function}\n\n"
        f"sys.exit({function}())\n"
    )


def _control_files(name: str) -> dict[str, str]:
    files = {f"DEBIAN/{file.name}": file.read_text() for file in files_under(PACKAGING / name)}
    control = Template(files["DEBIAN/control"]).substitute(
        version=version(),
        python=PYTHON,
        oldest_python=DEB_PYTHONS[0],
        newest_python=DEB_PYTHONS[-1],
        maintainer=MAINTAINER,
    )
    return {**files, "DEBIAN/control": control}


def launchers(python: str = "python3") -> dict[str, str]:
    scripts = project()["scripts"].items()
    return {
        **{f"usr/bin/{name}": launcher(entry, "-I", python) for name, entry in scripts},
        f"{LIB}/sandboxd-holder": launcher(HOLDER, "-IS", python),
    }


def daemon_package() -> Package:
    systemd = CHECKOUT / "systemd"
    copied = {
        f"{SITE}/sandboxd": CHECKOUT / "sandboxd",
        f"{LIB}/sandboxd-agent": guest.agent(),
        f"{LIB}/stop-holder": systemd / "stop-holder",
        **{f"lib/systemd/system/{unit}": systemd / unit for unit in UNITS},
        "usr/lib/sysusers.d/sandboxd.conf": systemd / "sandboxd.sysusers",
        "etc/sandboxd/sandboxd.toml": CHECKOUT / "sandboxd.toml",
        "etc/needrestart/conf.d/sandboxd.conf": systemd / "needrestart.conf",
        "usr/share/doc/sandboxd/README.md": CHECKOUT / "README.md",
    }
    if (CHECKOUT / "bpf").is_dir():
        copied[f"{LIB}/bpf"] = CHECKOUT / "bpf"
    written = {
        **_control_files("sandboxd"),
        **launchers(),
        "usr/share/doc/sandboxd/copyright": (PACKAGING / "sandboxd.copyright").read_text(),
    }
    return Package("sandboxd", copied, {SITE: wheel_tree()}, written, ("etc/sandboxd/conf.d",))


def guest_package() -> Package:
    linked = {f"usr/share/sandboxd/{name}": source for name, source in guest.assets().items()}
    written = {
        **_control_files("sandboxd-guest"),
        "usr/share/doc/sandboxd-guest/copyright": (PACKAGING / "sandboxd-guest.copyright").read_text(),
    }
    return Package("sandboxd-guest", linked=linked, written=written)


def stage(package: Package, root: Path, link: bool = False) -> None:
    """Lays the package out under `root`.

    `link` is quicker, but for one build at a time: tar fails on a file that another links meanwhile.
    """
    copy = os.link if link else shutil.copy

    def write(path: Path, content: bytes, executable: bool) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o755 if executable else 0o644)

    for path, source in package.linked.items():
        shutil.copytree(source, root / path, copy_function=copy, dirs_exist_ok=True)
    for path, source in package.copied.items():
        for file in files_under(source):
            write(root / path / file.relative_to(source), file.read_bytes(), os.access(file, os.X_OK))
        if any(source.glob("__init__.py")):
            compile_tree(root / path, f"/{path}", check_source=True)
    for path, text in package.written.items():
        write(root / path, text.encode(), text.startswith("#!"))
    for path in package.empty_directories:
        (root / path).mkdir(parents=True)


def build(
    package: Package, directory: Path, compression: str, finish: Callable[[Package, Path], None] | None = None
) -> Path:
    deb = directory / f"{package.name}_{version()}_amd64.deb"
    directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="staging-") as scratch:
        root = Path(scratch, "root")
        stage(package, root, link=not finish)
        if finish:
            finish(package, root)
        options = ("--root-owner-group", f"-Z{compression}", "-z1")
        run("dpkg-deb", *options, "--build", root, deb, doing=f"build {deb.name}")
    return deb
