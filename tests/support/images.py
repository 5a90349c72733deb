"""Small container images, made by hand so that they can be wrong in any way."""

import gzip
import hashlib
import io
import json
import tarfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

BUSYBOX = Path("/bin/busybox")
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"
_APPLETS = ("sh", "cat", "id", "ls", "mkdir", "rm", "mv", "stat", "readlink", "sleep", "tar", "pwd", "nc")


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def entry(name, data=b"", **header):
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(data), 0o755
    for key, value in header.items():
        setattr(member, key, value)
    return member, data


def folder(name, **header):
    return entry(name, type=tarfile.DIRTYPE, **header)


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def tar(*entries):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for member, data in entries:
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@cache
def shell_layer():
    assert BUSYBOX.exists(), "run `make deps` first"
    return tar(
        folder("bin"),
        entry("bin/busybox", BUSYBOX.read_bytes()),
        *(symlink(f"bin/{name}", "busybox") for name in _APPLETS),
        entry("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n", mode=0o644),
    )


@cache
def _gzip(layer):
    return gzip.compress(layer, 1, mtime=0)


@dataclass
class Image:
    layers: list
    settings: dict = field(default_factory=dict)
    architecture: str = "amd64"
    compress: object = _gzip
    suffix: str = "+gzip"

    def __post_init__(self):
        rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in self.layers]}
        config = {"architecture": self.architecture, "os": "linux", "config": self.settings, "rootfs": rootfs}
        self.config, self.blobs = json.dumps(config).encode(), {}
        self.packed = [self._add(LAYER + self.suffix, self.compress(layer)) for layer in self.layers]
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self._add("application/vnd.oci.image.config.v1+json", self.config),
            "layers": self.packed,
        }
        self.descriptor = self._add(MANIFEST, json.dumps(manifest).encode())
        self.digest = self.descriptor["digest"]

    def _add(self, media_type, data):
        self.blobs[digest(data)] = data
        return {"mediaType": media_type, "digest": digest(data), "size": len(data)}

    @property
    def names(self):
        return [layer["digest"] for layer in self.packed]

    def damage(self, change):
        """Change the last layer's bytes, and not its digest."""
        name = self.packed[-1]["digest"]
        self.blobs[name] = change(self.blobs[name])
        return self


def marked(mark, *entries, **options):
    """A shell, and the file /mark."""
    return Image([shell_layer(), tar(entry("mark", mark.encode()), *entries)], **options)


def tiny(mark="", **options):
    """Two layers, with nothing to run."""
    return Image([tar(entry("base")), tar(entry("mark", mark.encode()))], **options)


def layout_files(**images):
    manifests = [
        image.descriptor | {"annotations": {"org.opencontainers.image.ref.name": tag}}
        for tag, image in images.items()
    ]
    blobs = {name: data for image in images.values() for name, data in image.blobs.items()}
    return {
        "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
        "index.json": json.dumps({"schemaVersion": 2, "manifests": manifests}).encode(),
        **{f"blobs/{name.replace(':', '/')}": data for name, data in blobs.items()},
    }


def write_layout(path, **images):
    for name, data in layout_files(**images).items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def oci_archive(**images):
    return tar(*(entry(name, data) for name, data in layout_files(**images).items()))


def docker_archive(**images):
    """As `docker save app:TAG...` writes it."""
    files, listing = {}, []
    for tag, image in images.items():
        config, layers = (
            f"{digest(image.config)[7:]}.json",
            [f"{digest(it)[7:]}/layer.tar" for it in image.layers],
        )
        files |= {config: image.config, **dict(zip(layers, image.layers, strict=True))}
        listing.append({"Config": config, "RepoTags": [f"app:{tag}"], "Layers": layers})
    files["manifest.json"] = json.dumps(listing).encode()
    return tar(*(entry(name, data) for name, data in files.items()))


def detailed():
    """An image with everything that must survive, for `check_detailed`."""
    lower = tar(
        folder("srv/app", uid=1000, gid=1000),
        entry(
            "srv/app/own", b"own", uid=1000, gid=50, mode=0o640, pax_headers={"SCHILY.xattr.user.kind": "x"}
        ),
        hard_link("srv/app/twin", "srv/app/own"),
        symlink("srv/app/link", "/srv/app/own"),
        entry('srv/app/"late"', pax_headers={"mtime": "2208988800.25"}),
        entry("data/kept"),
        entry("data/gone"),
        entry("opaque/old"),
    )
    upper = tar(entry("data/.wh.gone"), entry("opaque/.wh..wh..opq"), entry("opaque/new"))
    settings = {"Env": ["PATH=/bin", "GREETING=a=b c"], "User": "app", "WorkingDir": "/srv/app"}
    settings["Volumes"] = {"/srv/volume": {}}
    return Image([shell_layer(), lower, upper], settings)


def check_detailed(box):
    script = 'id -u; pwd; echo "$GREETING"; stat -c "%u:%g %a %h" own; readlink link; ls /data; ls -A /opaque'
    result = box.exec(script)
    said = result.stdout.decode().splitlines()
    assert said == ["1000", "/srv/app", "a=b c", "1000:50 640 2", "/srv/app/own", "kept", "new"], (
        result.stderr
    )
    result = box.exec("stat -c %y *late*; stat -c '%u %a' /srv/volume; ls -d /lost+found")
    assert result.stdout.decode().splitlines() == ["2040-01-01 00:00:00.250000000 +0000", "0 755"]
