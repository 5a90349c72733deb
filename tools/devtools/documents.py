"""What a released package has for people and linters. The test host's packages skip it, for speed."""

import gzip
import hashlib
import os
import shutil
import tempfile
from datetime import UTC, datetime
from email.utils import format_datetime
from pathlib import Path

from .deb import MAINTAINER, PACKAGING, Package, version
from .paths import CHECKOUT, VENV_PYTHON
from .programs import run


def release_date() -> datetime:
    stamp = os.environ.get("SOURCE_DATE_EPOCH")
    return datetime.fromtimestamp(int(stamp), UTC) if stamp else datetime.now(UTC)


def add_manuals(root: Path, zsh_folder: str) -> None:
    places = {
        "man": "man/man1",
        "bash": "bash-completion/completions",
        "zsh": f"zsh/{zsh_folder}",
        "fish": "fish/vendor_completions.d",
    }
    with tempfile.TemporaryDirectory() as scratch:
        script, date = Path(__file__).with_name("manuals.py"), f"{release_date():%Y-%m-%d}"
        run(VENV_PYTHON, "-I", script, scratch, date, doing="write the man pages")
        for made, place in places.items():
            shutil.copytree(Path(scratch, made), root / "usr/share" / place)
    shutil.copytree(CHECKOUT / "docs", root / "usr/share/doc/sandboxd/docs")


def add_to_deb(package: Package, root: Path) -> None:
    if package.name == "sandboxd":
        add_manuals(root, "vendor-completions")
    changelog = (
        f"{package.name} ({version()}) stable; urgency=medium\n\n"
        f"  * Version {version()}. The repository's history has the changes.\n\n"
        f" -- {MAINTAINER}  {format_datetime(release_date())}\n"
    )
    (root / f"usr/share/doc/{package.name}/changelog.gz").write_bytes(
        gzip.compress(changelog.encode(), mtime=0)
    )
    overrides = root / "usr/share/lintian/overrides"
    overrides.mkdir(parents=True)
    shutil.copyfile(PACKAGING / f"{package.name}.lintian-overrides", overrides / package.name)

    files = [file for file in sorted(root.rglob("*")) if file.is_file() and file.parent.name != "DEBIAN"]
    sums = (f"{hashlib.md5(file.read_bytes()).hexdigest()}  {file.relative_to(root)}\n" for file in files)
    (root / "DEBIAN/md5sums").write_text("".join(sums))
    with (root / "DEBIAN/control").open("a") as control:
        control.write(f"Installed-Size: {sum(-(-file.stat().st_size // 1024) for file in files)}\n")
