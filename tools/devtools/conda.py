"""Programs that Debian lacks, from conda-forge's packages, pinned by hash."""

import hashlib
import os
import shutil
import urllib.request
import zipfile
from dataclasses import dataclass
from pathlib import Path

from .cache import cached
from .errors import ToolError
from .programs import run

CHANNEL_VARIABLE = "CONDA_FORGE_URL"


@dataclass(frozen=True)
class Pin:
    file: str
    sha256: str
    programs: tuple[str, ...]


PINS = (
    Pin(
        "kubernetes-helm-4.2.0-h519d9b9_0.conda",
        "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
        ("helm",),
    ),
    Pin(
        "kubernetes-server-1.34.3-h6950dcc_0.conda",
        "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
        ("kube-apiserver", "kube-controller-manager", "kube-scheduler"),
    ),
    Pin(
        "kubernetes-node-1.34.3-h6950dcc_0.conda",
        "d1f62e267993e810823d9feecd9937b0295115d285a703e345630a9df4131c16",
        ("kubelet",),
    ),
    Pin(
        "kubernetes-client-1.34.3-h6950dcc_0.conda",
        "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
        ("kubectl",),
    ),
    Pin(
        "etcd-3.4.16-ha8f183a_0.tar.bz2",
        "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
        ("etcd",),
    ),
    Pin(
        "docker-cli-29.5.2-h280c20c_0.conda",
        "6b952a650bc9e75b03146765cad68dae96c2adc05b29485ce677bdf430826c86",
        ("docker",),
    ),
)


def _from_mirror(mirror: str, pin: Pin, archive: Path) -> None:
    url = f"{mirror.rstrip('/')}/linux-64/{pin.file}"
    try:
        with urllib.request.urlopen(url, timeout=120) as response, archive.open("wb") as file:
            shutil.copyfileobj(response, file)
    except OSError as error:
        raise ToolError(f"could not fetch {url}: {error}; correct {CHANNEL_VARIABLE}") from None


def _with_micromamba(pin: Pin, archive: Path) -> None:
    if not shutil.which("micromamba"):
        raise ToolError(
            f"{pin.programs[0]} comes from conda-forge; install micromamba, "
            f"or set {CHANNEL_VARIABLE} to that channel's URL"
        )
    root = archive.parent / "micromamba"
    wanted = "=".join(pin.file.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2))
    run(
        *("micromamba", "create", "--yes", "--download-only", "--no-deps", "--name", "unused"),
        *("--root-prefix", root, "--override-channels", "--channel", "conda-forge", wanted),
        doing=f"fetch {pin.file}",
        env={"CONDA_PKGS_DIRS": str(root / "pkgs")},
    )
    next(root.rglob(pin.file)).rename(archive)


def _download(pin: Pin, archive: Path) -> None:
    if mirror := os.environ.get(CHANNEL_VARIABLE):
        _from_mirror(mirror, pin, archive)
    else:
        _with_micromamba(pin, archive)
    with archive.open("rb") as downloaded:
        if hashlib.file_digest(downloaded, "sha256").hexdigest() != pin.sha256:
            raise ToolError(f"{pin.file} has the wrong hash; set {CHANNEL_VARIABLE} to another mirror")


def program(name: str) -> Path:
    (pin,) = (pin for pin in PINS if name in pin.programs)

    def fetch(out: Path) -> None:
        work = out / "work"
        work.mkdir()
        _download(pin, archive := work / pin.file)
        if archive.suffix == ".conda":
            with zipfile.ZipFile(archive) as outer:
                archive = Path(outer.extract(f"pkg-{archive.stem}.tar.zst", work))
        run("tar", "--extract", "--no-same-owner", "--file", archive, "-C", work, doing=f"unpack {pin.file}")
        for each in pin.programs:
            (work / "bin" / each).rename(out / each)
        shutil.rmtree(work)

    return cached(pin.programs[0], pin.sha256[:16], f"a copy of {', '.join(pin.programs)}", fetch) / name
