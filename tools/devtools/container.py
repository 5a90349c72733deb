"""The container image, written as an OCI archive. Its layers are in the order of how rarely they change."""

import hashlib
import io
import json
import tarfile
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from . import deb
from .cache import cached, digest
from .debian import recipe_output
from .paths import CACHE, CHECKOUT
from .programs import run

_OCI = "application/vnd.oci.image"


@dataclass(frozen=True)
class Layer:
    blob: Path
    sha256: str
    #: That of the archive before compression.
    diff_id: str


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compress(archive: Path, out: Path) -> None:
    run("zstd", "--quiet", "-T0", "-o", out / "blob", archive, doing="compress a layer")
    (out / "hashes").write_text(f"{_sha256(out / 'blob')} {_sha256(archive)}")


def read_layer(folder: Path) -> Layer:
    return Layer(folder / "blob", *(folder / "hashes").read_text().split())


def debian_layer() -> Layer:
    root = recipe_output("container-root", "the image's Debian root")
    key = digest(root.name)
    return read_layer(
        cached("debian-layer", key, "its layer", lambda out: _compress(root / "layer.tar", out))
    )


def write_layer(package: deb.Package, out: Path) -> None:
    with tempfile.TemporaryDirectory(dir=CACHE, prefix="staging-") as scratch:
        deb.stage(package, root := Path(scratch, "root"))
        # /lib is a link in the layer below, which a folder of that name would hide.
        if (root / "lib").exists():
            (root / "lib/systemd").rename(root / "usr/lib/systemd")
        archive = Path(scratch, "layer.tar")
        same_each_time = ("--sort=name", "--mtime=@1", "--owner=0", "--group=0", "--numeric-owner")
        tops = sorted({path.name for path in root.iterdir()} - {"DEBIAN", "lib"})
        run("tar", "--create", "--file", archive, *same_each_time, "-C", root, *tops, doing="make a layer")
        _compress(archive, out)


def _with_id(package: deb.Package, path: str, *more: str) -> deb.Package:
    """The pod names its copies on the node by these."""
    return replace(package, written={**package.written, path: digest(package.key(), *more)})


def write_image(
    target: Path,
    name: str,
    layers: Sequence[Layer],
    entry_point: Sequence[str],
    arguments: Sequence[str] = (),
) -> None:
    documents: dict[str, bytes] = {}

    def document(kind: str, content: object) -> dict[str, object]:
        data = json.dumps(content).encode()
        documents[f"blobs/sha256/{(sha256 := hashlib.sha256(data).hexdigest())}"] = data
        return {"mediaType": f"{_OCI}.{kind}.v1+json", "digest": f"sha256:{sha256}", "size": len(data)}

    platform = {"architecture": "amd64", "os": "linux"}
    settings = {
        "Entrypoint": entry_point,
        "Cmd": arguments,
        "Env": ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"],
        "Labels": {"org.opencontainers.image.version": deb.version()},
    }
    root = {"type": "layers", "diff_ids": [f"sha256:{layer.diff_id}" for layer in layers]}
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_OCI}.manifest.v1+json",
        "config": document("config", {**platform, "config": settings, "rootfs": root}),
        "layers": [
            {
                "mediaType": f"{_OCI}.layer.v1.tar+zstd",
                "digest": f"sha256:{layer.sha256}",
                "size": layer.blob.stat().st_size,
            }
            for layer in layers
        ],
    }
    names = {"org.opencontainers.image.ref.name": name.rpartition(":")[2], "io.containerd.image.name": name}
    entry = {**document("manifest", manifest), "platform": platform, "annotations": names}
    documents["index.json"] = json.dumps({"schemaVersion": 2, "manifests": [entry]}).encode()
    documents["oci-layout"] = b'{"imageLayoutVersion": "1.0.0"}'
    with tarfile.open(target, "w") as archive:
        for path, data in documents.items():
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
        for layer in layers:
            archive.add(layer.blob, f"blobs/sha256/{layer.sha256}")


def name() -> str:
    return f"localhost/sandboxd:{deb.version()}"


def build(directory: Path) -> Path:
    base, daemon = debian_layer(), deb.daemon_package()
    guest = _with_id(deb.guest_package(), "usr/share/sandboxd/id")
    guest_layer = cached("guest-layer", guest.key(), "the guest's layer", partial(write_layer, guest))
    daemon = replace(
        daemon,
        copied={**daemon.copied, f"{deb.LIB}/enter-root": CHECKOUT / "packaging/container/enter-root"},
        written={**daemon.written, "usr/bin/sandboxd-pod": deb.launcher("sandboxd.cli.pod:main", "-I")},
    )
    directory.mkdir(exist_ok=True)
    target = directory / f"sandboxd-{deb.version()}.oci.tar"
    with tempfile.TemporaryDirectory() as scratch:
        write_layer(_with_id(daemon, f"{deb.LIB}/id", base.sha256), Path(scratch))
        write_image(
            target,
            name(),
            [base, read_layer(guest_layer), read_layer(Path(scratch))],
            ["sandboxd-pod"],
            ["--help"],
        )
    return target
