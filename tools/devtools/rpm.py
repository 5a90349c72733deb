"""The two rpms: the debs' files, laid out for Amazon Linux 2023, and what its Python 3.11 lacks."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from . import deb, documents
from .debian import PYTHON, recipe_output
from .paths import CACHE, CHECKOUT
from .programs import run
from .wheels import SITE, compile_tree, wheel_tree

SPEC = CHECKOUT / "packaging/rpm/sandboxd.spec"


def _stage(root: Path) -> None:
    daemon = deb.daemon_package()
    deb.stage(replace(daemon, written={**daemon.written, **deb.launchers(f"python{PYTHON}")}), root)
    deb.stage(deb.guest_package(), root)
    # The distribution builds these two for its system Python alone, which is 3.9.
    deb.stage(deb.Package("numpy", linked={SITE: wheel_tree("sweep")}), root)
    binding = root / SITE / "systemd"
    shutil.copytree(recipe_output("systemd-binding", "systemd's Python binding") / "systemd", binding)
    compile_tree(binding, f"/{SITE}/systemd", check_source=False)

    for module in (root / SITE).rglob("*.cpython-*.so"):
        if f"cpython-{PYTHON.replace('.', '')}" not in module.name:
            module.unlink()
    shutil.rmtree(root / "DEBIAN")
    shutil.rmtree(root / "etc/needrestart")
    (root / "lib/systemd").rename(root / "usr/lib/systemd")
    (root / "lib").rmdir()
    for name in ("sandboxd", "sandboxd-guest"):
        (licences := root / "usr/share/licenses" / name).mkdir(parents=True)
        (root / "usr/share/doc" / name / "copyright").rename(licences / "copyright")
    (root / "usr/share/doc/sandboxd-guest").rmdir()
    shutil.copyfile(CHECKOUT / "LICENSE", root / "usr/share/licenses/sandboxd/LICENSE")
    shutil.copyfile(SPEC.with_name("sandboxd.copyright"), root / "usr/share/licenses/sandboxd/copyright")
    documents.add_manuals(root, "site-functions")


def build(directory: Path) -> list[Path]:
    directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="staging-") as scratch:
        _stage(staged := Path(scratch, "staged"))
        macros = {
            "_topdir": scratch,
            "_dbpath": f"{scratch}/db",
            "staged": staged,
            "sandboxd_version": deb.version(),
            "python_version": PYTHON,
            "maintainer": deb.MAINTAINER,
            "release_date": f"{documents.release_date():%a %b %d %Y}",
        }
        defines = [f"--define={name} {value}" for name, value in macros.items()]
        run("rpmbuild", "-bb", *defines, SPEC, doing="build the rpms")
        return [
            Path(shutil.move(rpm, directory / rpm.name)) for rpm in sorted(Path(scratch).glob("RPMS/*/*"))
        ]
