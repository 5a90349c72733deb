"""A preset's files, made on this machine, since no test daemon's sandboxes reach a package index."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from msgspec.structs import replace

from sandboxd.cli.sandboxctl.presets import PRESETS
from tests.support.fronts import CACHE
from tests.support.local import ROOTFS

# How this machine reaches its packages.
_BORROWED = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs/ca-certificates.crt")
_INHERITED = ("http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL")


def preset_root(name):
    """The python template's root files after the preset's set-up, whose steps must be shell lines."""
    steps = PRESETS[name]["setup"]
    key = hashlib.sha256(repr((ROOTFS.resolve(), steps)).encode()).hexdigest()[:16]
    if not (archive := CACHE / f"preset-{name}-{key}.tar").exists():
        assert os.geteuid() == 0, "installing a preset's packages needs root"
        with tempfile.TemporaryDirectory() as root:
            subprocess.run(["tar", "-xf", ROOTFS, "--numeric-owner", "-C", root], check=True)
            Path(root, "etc/resolv.conf").touch()
            argv = ["bwrap", "--unshare-pid", "--bind", root, "/", "--proc", "/proc", "--dev", "/dev"]
            argv += [word for path in _BORROWED for word in ("--ro-bind", path, path)]
            env = {key: os.environ[key] for key in _INHERITED if key in os.environ}
            env |= {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}
            for step in steps:
                subprocess.run([*argv, "--chdir", "/", "sh", "-c", step], env=env, check=True)
            draft = archive.with_suffix(".partial")
            subprocess.run(["tar", "-cf", draft, "--numeric-owner", "-C", root, "."], check=True)
            draft.rename(archive)
    return archive


def build_preset(client, name):
    """As `sandboxctl template build NAME --preset NAME` does, but with the set-up done beforehand."""
    with preset_root(name).open("rb") as archive:
        root = client.upload_root(iter(lambda: archive.read(1 << 20), b""))
    fields = PRESETS[name] | {"rootfs": root, "setup": [], "setup_network": "none"}
    return client.build_template(name, replace(client.template("python").recipe, **fields))
