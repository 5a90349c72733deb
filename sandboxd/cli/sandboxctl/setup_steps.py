"""The steps of `sandboxctl setup`. Each keeps what it finds in working order."""

import os
import shutil
import tarfile
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandboxd.client.sync import Client
from sandboxd.config import DEFAULT_PATH, Config, load_config, parse_config
from sandboxd.config.parse import PYTHON_ROOTFS, merge
from sandboxd.config.write import to_toml
from sandboxd.errors import ConfigError, HostError, InvalidRequest
from sandboxd.host.files import file_digest, write_atomically
from sandboxd.host.install import releases, shipped
from sandboxd.host.install.doctor import examine, which
from sandboxd.host.install.versions import firecracker_version, guest_kernel_version, known_fault, untested
from sandboxd.model.reference import parse_reference

DROP_IN = "conf.d/10-setup.toml"
PYTHON_IMAGE = "python:3.11-slim"
# What no step can mend.
_PRECONDITIONS = ("CPU", "kernel", "cgroup v2", "KVM", "taps", "store", "bwrap", "mke2fs")


@dataclass(frozen=True)
class Step:
    what: str
    outcome: str


class Setup:
    def __init__(self, path: Path, prefix: Path, places: Sequence[str]) -> None:
        self._path = path
        self._prefix = prefix
        self._places = places
        self._lib = prefix / "lib/sandboxd"
        self._drop_in = path.parent / DROP_IN
        self._config = load_config(path) if path.exists() else parse_config({})
        self._changed = False

    def steps(
        self, version: str | None, sha256: str | None, python: str | None, start: bool
    ) -> Iterator[Step]:
        service = self._path == DEFAULT_PATH and Path("/run/systemd/system").is_dir()
        self._check_host(start)
        root_files = _root_files(python) if python else None
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(shipped.shipped("sandboxd.toml"), self._path)
            self._config = load_config(self._path)
        if self._config.backend == "firecracker":
            yield Step("Firecracker", self._firecracker(version, sha256))
            yield Step("guest kernel", self._kernel())
        yield Step("guest agent", self._agent())
        yield Step("python", self._python(root_files))
        if service and not shipped.is_packaged():
            self._changed |= shipped.install_units(self._lib)
            yield Step("units", "in /etc/systemd/system")
        if not service:
            yield Step("service", f"none for this config; run `sandboxd --config {self._path}`")
        elif not start:
            yield Step("service", "left as it is; `systemctl enable --now sandboxd` starts it")
        else:
            yield Step("service", self._start())
            if "python" in self._config.templates:
                yield Step("first sandbox", self._first_sandbox())
        if faults := [f.check for f in examine(self._config) if f.level in ("warning", "failure")]:
            yield Step("doctor", f"`sandboxctl doctor` has advice on {', '.join(faults)}")

    def _check_host(self, start: bool) -> None:
        for folder in (self._path.parent, self._prefix):
            if not os.access(next(filter(Path.exists, (folder, *folder.parents))), os.W_OK):
                raise HostError(f"cannot write to {folder}", "use sudo, or another --config and --prefix")
        for finding in examine(self._config) if start else ():
            if finding.level == "failure" and finding.check in _PRECONDITIONS:
                raise HostError(
                    f"{finding.check}: {finding.found}, so {finding.effect}",
                    f"{finding.fix} (--no-start installs all the same)",
                )

    def _set(self, keys: dict[str, Any]) -> None:
        """Adds to the drop-in, or leaves it as it was."""
        before = self._drop_in.read_bytes() if self._drop_in.exists() else None
        table = merge(tomllib.loads(before.decode()) if before else {}, keys)
        text = f"# Written by `sandboxctl setup`.\n{to_toml(table)}".encode()
        self._drop_in.parent.mkdir(exist_ok=True)
        write_atomically(self._drop_in, text, durable=True)
        try:
            config = load_config(self._path)
            if _without_none(merge(config.source, keys)) != _without_none(config.source):
                wanted = to_toml(keys).partition(" =")[0]
                raise ConfigError(f"a drop-in after {self._drop_in} sets {wanted} too", "remove that there")
        except ConfigError:
            if before is None:
                self._drop_in.unlink()
            else:
                write_atomically(self._drop_in, before, durable=True)
            raise
        self._config, self._changed = config, self._changed or text != before

    def _firecracker(self, version: str | None, sha256: str | None) -> str:
        version = version or releases.version_named_in(self._places)
        kernel, found = guest_kernel_version(self._config.kernel), self._installed_firecracker()
        if found and not known_fault(found, kernel) and version in (None, found) and not sha256:
            return f"kept {found}"
        version = version or releases.DEFAULT_FIRECRACKER
        if fault := known_fault(version, kernel):
            raise fault
        folder = self._prefix / "bin"
        fetched = releases.install_firecracker(version, folder, self._places, sha256)
        self._changed = True
        # In full, since the service's PATH is not the caller's.
        self._set({"firecracker": {"binary": str(folder / "firecracker"), "jailer": str(folder / "jailer")}})
        done = f"installed {version} from {fetched.source}, verified by {fetched.checked_by}"
        return f"{done}; {caveat}" if (caveat := untested(version)) else done

    def _installed_firecracker(self) -> str | None:
        names = self._config.firecracker
        with suppress(HostError):
            if (binary := which(names.binary)) and which(names.jailer):
                return firecracker_version(Path(binary), names.binary)
        return None

    def _kernel(self) -> str:
        kernel, ours = self._config.kernel, self._prefix / "share/sandboxd" / releases.KERNEL
        if kernel.exists() and (kernel != ours or file_digest(ours) == releases.KERNEL_SHA256):
            return f"kept {kernel}"
        _refuse_to_replace("kernel", kernel, Config.kernel, ours)
        fetched = releases.install_kernel(ours, self._places)
        self._changed = True
        self._set({"kernel": str(ours)})
        return f"installed {fetched.source}, verified by {fetched.checked_by}"

    def _agent(self) -> str:
        agent, ours = self._config.agent, self._lib / "sandboxd-agent"
        if agent.exists() and agent != ours:
            return f"kept {agent}"
        _refuse_to_replace("agent", agent, Config.agent, ours)
        # Each time, since pip may have brought new sources.
        self._changed |= shipped.build_agent(ours)
        self._set({"agent": str(ours)})
        return f"built {ours}"

    def _python(self, wanted: dict[str, str | None] | None) -> str:
        if not (recipe := self._config.templates.get("python")):
            return "the config has turned it off"
        if not wanted:
            if recipe.image or Path(recipe.rootfs or "").exists():
                return f"kept {recipe.image or recipe.rootfs}"
            _refuse_to_replace("templates.python.rootfs", Path(recipe.rootfs or ""), Path(PYTHON_ROOTFS))
            wanted = _root_files(PYTHON_IMAGE)
        self._set({"templates": {"python": wanted}})
        return f"to be built from {wanted['image'] or wanted['rootfs']}"

    def _start(self) -> str:
        fix = "see `journalctl -u sandboxd` and `sandboxctl doctor`"
        shipped.run("systemctl", "enable", "sandboxd.service", fix=fix)
        # A package restarts the daemon when it is upgraded, and pip does not. No sandbox ends by it.
        stale = self._changed or not shipped.is_packaged()
        shipped.run("systemctl", "restart" if stale else "start", "sandboxd.service", fix=fix)
        return "enabled and running"

    def _first_sandbox(self) -> str:
        with Client(f"unix://{self._config.socket}") as client:
            client.wait_for_template("python")
            with client.create("python", labels={"by": "setup"}) as box:
                result = box.exec(["python3", "-c", "print(6 * 7)"], timeout=120)
        if result.stdout != b"42\n":
            said = result.stderr.decode(errors="replace").strip()[-300:]
            raise HostError(f"python3 failed in the first sandbox: {said}", "check the python template")
        return f"{box.id} ran python3; try `sandboxctl run -- uname -a`"


def _root_files(python: str) -> dict[str, str | None]:
    if (path := Path(python)).is_file():
        if not tarfile.is_tarfile(path):
            raise InvalidRequest(f"{python} is not a tar archive")
        return {"rootfs": os.path.abspath(path), "image": None}
    if python.startswith(("/", ".")) or python.endswith((".tar", ".tgz", ".gz", ".xz", ".zst")):
        raise InvalidRequest(f"there is no file {python}", "give --python a tar archive or an image's name")
    return {"image": str(parse_reference(python)), "rootfs": None}


def _without_none(table: dict[str, Any]) -> dict[str, Any]:
    return {k: _without_none(v) if isinstance(v, dict) else v for k, v in table.items() if v is not None}


def _refuse_to_replace(key: str, path: Path, *replaceable: Path) -> None:
    if path not in replaceable:
        raise ConfigError(f"{key} is set to {path}, which does not exist", "correct it, or unset it")
