"""What a package installs and pip cannot: the agent and the units, made from the sources in the wheel."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sandboxd.errors import HostError
from sandboxd.host.files import file_digest, write_atomically

UNITS = ("sandboxd.service", "sandboxd-holder.service", "sandboxd.slice")
_PACKAGE = Path(__file__).parents[2]


def shipped(name: str) -> Path:
    """A file or folder from the top of the repository. A wheel has it inside the package."""
    for folder in (_PACKAGE, _PACKAGE.parent):
        if (folder / name).exists():
            return folder / name
    raise HostError(f"this install of sandboxd lacks {name}", "install sandboxd again")


def run(*argv: str | Path, fix: str | None = None) -> str:
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise HostError(f"{argv[0]} was not found", fix) from None
    if done.returncode:
        cause = " | ".join(done.stderr.strip().splitlines()[-3:]) or f"status {done.returncode}"
        raise HostError(f"{Path(argv[0]).name} failed: {cause}", fix)
    return done.stdout


def build_agent(target: Path) -> bool:
    """Compile the guest agent to `target`. Returns whether the file changed."""
    fix = "the guest agent needs make and musl-gcc (musl-tools on Debian); the deb and the rpm have it built"
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        run("make", "-C", shipped("guest"), f"OUT={scratch}", fix=fix)
        built = Path(scratch, "sandboxd-agent")
        if target.exists() and file_digest(target) == file_digest(built):
            return False
        Path(shutil.copy(built, target.with_suffix(".new"))).replace(target)
    return True


def unit_files(lib: Path) -> dict[Path, str]:
    """The units for this Python's sandboxd, and their programs, which go in `lib`."""

    def launcher(module: str, flags: str) -> str:
        path = f"sys.path.append({str(_PACKAGE.parent)!r})"
        return f"#!{sys.executable} {flags}\nimport sys\n\n{path}\nfrom {module} import main\n\nmain()\n"

    if any(character in f"{lib}{sys.executable}" for character in " \t\n%$\"'\\"):
        raise HostError(f"a unit cannot name {lib} or {sys.executable}", "use paths without spaces or quotes")
    systemd = shipped("systemd")
    files = {
        lib / "sandboxd": launcher("sandboxd.cli.daemon", "-I"),
        lib / "sandboxd-holder": launcher("sandboxd.host.launcher.server", "-IS"),
        lib / "stop-holder": (systemd / "stop-holder").read_text(),
        Path("/etc/sysusers.d/sandboxd.conf"): (systemd / "sandboxd.sysusers").read_text(),
        Path("/etc/needrestart/conf.d/sandboxd.conf"): (systemd / "needrestart.conf").read_text(),
    }
    for unit in UNITS:
        text = (systemd / unit).read_text().replace("/usr/lib/sandboxd/", f"{lib}/")
        files[Path("/etc/systemd/system", unit)] = text.replace("/usr/bin/sandboxd", f"{lib}/sandboxd")
    return files


def install_units(lib: Path) -> bool:
    """Write the systemd units and their programs. Returns whether any file changed."""
    if missing := [name for name in ("uvloop", "systemd") if not importlib.util.find_spec(name)]:
        raise HostError(
            f"the service needs the Python module {missing[0]}", "install sandboxd with [daemon,systemd]"
        )
    changed = False
    for path, text in unit_files(lib).items():
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, text.encode(), durable=True)
            os.chmod(path, 0o755 if text.startswith("#!") else 0o644)
            changed = True
    run("systemd-sysusers", "sandboxd.conf")
    run("systemctl", "daemon-reload")
    return changed


def is_packaged() -> bool:
    return _PACKAGE.is_relative_to("/usr/lib/sandboxd")
