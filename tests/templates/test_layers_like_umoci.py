"""Seeded images, converted and mounted, against what umoci unpacks from them."""

import gzip
import os
import random
import stat
import struct
import subprocess
import tarfile

import pytest

from sandboxd.templates.layers import FILES, MOST_LAYERS
from tests.support import images
from tests.support.images import Image, entry, folder, hard_link, symlink, tar
from tests.support.layers import EROFS, FIRST_ID, FOLDER, describe, layer_store, mounted, mounts_erofs, zstd

pytestmark = pytest.mark.skipif(os.geteuid(), reason="owners, devices and mounts need root")

NAMES = ["a", "b", "c", "-é", "n" * 120]
SIZES = [0, 1, 100, 3000, 4031, 4032, 4033, 4096, 4097, 9000]
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode()


class Maker:
    """Makes entries that are valid, by keeping track of what exists."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.kinds = {}
        self.targets = {}
        #: What the current layer has made, which its own whiteouts leave alone.
        self.own = set()

    def pick(self, kind):
        paths = [path for path, its in self.kinds.items() if its == kind]
        return self.random.choice(paths) if paths else None

    def remove(self, path, keep=()):
        for other in list(self.kinds):
            if f"{other}/".startswith(f"{path}/") and other not in keep:
                del self.kinds[other]

    def header(self, *, xattrs=()):
        choice = self.random.choice
        pax = {"mtime": f"{choice([5, 1_700_000_000, 2_300_000_000])}.123456789"}
        pax |= {f"SCHILY.xattr.{name}": value for name, value in xattrs if self.random.random() < 0.3}
        return {"uid": choice([0, 0, 1000, 3_000_000]), "gid": choice([0, 0, 50]), "pax_headers": pax}

    def entry(self):
        choice, kinds = self.random.choice, self.kinds
        real = named = choice(["", self.pick("folder") or ""])
        if (link := self.pick("link")) and kinds.get(self.targets[link]) == "folder" and choice([0, 0, 1]):
            named, real = link, self.targets[link]
        if real not in kinds or not choice(range(8)):
            step = choice(NAMES)
            if kinds.get(f"{real}/{step}", "folder") == "folder" and choice([0, 1]):
                named, real = f"{named}/{step}", f"{real}/{step}"
        name, what = choice(NAMES), choice("ffffdddlhhwwop")
        path, given = f"{real}/{name}", choice(["", ".", "/"]) + f"{named}/{name}"
        if what == "w":
            self.remove(path, keep=self.own)
            return entry(f"{named}/.wh.{name}")
        if what == "o" and (real or not choice(range(10))):
            self.remove(real, keep={real, *self.own})
            return entry(f"{named}/.wh..wh..opq")
        self.own |= {path.rsplit("/", up)[0] for up in range(path.count("/"))}
        if real:
            kinds[real] = "folder"
        if what == "d":
            kinds[path] = "folder"
            xattrs = [("user.folder", choice("xy"))]
            return folder(given, mode=choice([0o755, 0o755, 0o700, 0o1777]), **self.header(xattrs=xattrs))
        self.remove(path)
        if what == "l" and (target := self.pick("folder")):
            kinds[path], self.targets[path] = "link", target
            text = choice([target, "../" * real.count("/") + target[1:]])
            return entry(given, type=tarfile.SYMTYPE, linkname=text, **self.header())
        target = self.pick("file")
        kinds[path] = "file"
        if what == "h" and target:
            return hard_link(given, target[1:])
        if what == "p":
            kind = choice([tarfile.FIFOTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE])
            return entry(
                given, type=kind, devmajor=choice([1, 300]), devminor=choice([3, 70000]), **self.header()
            )
        xattrs = [
            ("user.a", "v" * choice([1, 2000])),
            ("trusted.b", "t"),
            ("security.capability", CAPABILITY),
        ]
        data = self.random.randbytes(choice(SIZES))
        return entry(given, data, mode=choice([0o644, 0o4755, 0]), **self.header(xattrs=xattrs))

    def layers(self, count, entries):
        made = []
        for _ in range(count):
            self.own.clear()
            made.append(tar(*(self.entry() for _ in range(self.random.randint(1, entries)))))
        return [*made, tar(entry("last", **self.header()))]


def by_umoci(layers, path):
    layout = images.write_layout(path / "layout", v=Image(layers))
    command = ["umoci", "raw", "unpack", "--image", f"{layout}:v", path / "umoci"]
    subprocess.run(command, check=True, umask=0o022)
    return describe(path / "umoci")


def as_folder(facts):
    """What bubblewrap's form makes of a file."""
    facts = dict(facts)
    facts["owner"] = tuple(FIRST_ID + (it if it < 65536 else 65534) for it in facts["owner"])
    facts["xattrs"] = {key: value for key, value in facts["xattrs"].items() if key.startswith("user.")}
    facts["mode"] &= ~stat.S_ISUID
    return facts


async def compare(store, layers, path, packed=None):
    path.mkdir()
    expected = by_umoci(layers, path)
    for form in (FOLDER, EROFS):
        stack = await store.stack(form, *(packed or layers))
        assert len(set(stack)) == len(stack) <= MOST_LAYERS
        for layer in stack if form == EROFS else ():
            subprocess.run(["fsck.erofs", "--extract", layer / FILES], check=True)
        if form == EROFS and not mounts_erofs():
            pytest.skip("this machine cannot mount an EROFS image")
        found = mounted(stack, path / "mounts")
        wanted = {name: as_folder(it) if form == FOLDER else dict(it) for name, it in expected.items()}
        for facts in (*wanted.values(), *found.values()):
            if stat.S_ISDIR(facts["mode"]):  # a layer that only implies a folder leaves its time open
                del facts["mtime"]
        assert found == wanted


@pytest.fixture
async def store(tmp_path):
    async with layer_store(tmp_path / "store") as store:
        yield store


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 200))]
)
async def test_any_image_gives_umocis_tree(store, tmp_path, seed):
    layers = Maker(seed).layers(4, 40)
    packed = [pack(layer) for layer, pack in zip(layers, [zstd, gzip.compress, bytes] * 2, strict=False)]
    await compare(store, layers, tmp_path / "image", packed)


@pytest.mark.parametrize("count", [16, pytest.param(126, marks=pytest.mark.long)])
async def test_merged_layers_give_umocis_tree(store, tmp_path, count):
    await compare(store, Maker(count).layers(count, 8), tmp_path / "image")


ACL = struct.pack("<I" + "HHI" * 5, 2, 1, 7, 0, 2, 5, 1000, 4, 5, 0, 16, 5, 0, 32, 5, 0)
BELOW = tar(
    folder("d", mode=0o750, uid=7),
    folder("d/sub", mode=0o700),
    entry("d/sub/file", b"lower"),
    hard_link("twin", "d/sub/file"),
    hard_link("third", "twin"),
    symlink("link", "d"),
)
ODD = {
    "whiteouts in a folder that no other layer has": [folder("new"), entry("new/.wh.a"), entry("no/.wh.a")],
    "a folder removed and made again": [entry(".wh.d"), entry("d/new")],
    "a folder made and then removed": [entry("d/sub/new"), entry(".wh.d")],
    "a file and then a folder": [entry("d"), folder("d")],
    "a folder in place of a link": [folder("link"), entry("link/new")],
    "a whiteout through a link": [entry("link/sub/.wh.file")],
    "a link to a lower file that then goes": [hard_link("new", "link/sub/file"), entry(".wh.twin")],
    "two entries that are one file": [entry("d/a", b"1"), hard_link("b", "link/a"), entry("link/a", b"2")],
    "a path that changes its meaning": [entry("link/a", b"1"), folder("link"), entry("link/a", b"2")],
    "a whiteout of nothing in an implied folder": [entry("d/sub/.wh.none")],
    "links that real images have": [
        symlink("var/run", "/d/sub"),
        entry("var/run/x/pid"),
        symlink("dangling", "../../nowhere"),
        entry(".wh.link"),
        entry("link/a"),
    ],
    "a large folder": [entry(f"d/{'+x'[n % 2]}{n:0{1 + n % 200}}") for n in range(400)],
    "a long link": [symlink("long", "x/" * 2040)],
}


async def test_odd_layers_give_umocis_tree(store, tmp_path):
    for name, entries in ODD.items():
        await compare(store, [BELOW, tar(*entries)], tmp_path / name.replace(" ", "-"))


async def test_any_name_keeps_its_time_to_the_nanosecond(store, tmp_path):
    late, early = ({"pax_headers": {"mtime": it}} for it in ("2300000000.000000001", "-1.5"))
    layer = tar(folder("a\nb", **late), entry("a\nb/\udcff", **early))
    for form in (FOLDER, EROFS)[: 1 + mounts_erofs()]:
        found = mounted(await store.stack(form, layer), tmp_path / "mounts")
        times = {name: facts["mtime"] for name, facts in found.items()}
        assert times == {"a\nb": 2_300_000_000_000_000_001, "a\nb/\udcff": -1_500_000_000}


async def test_an_access_list_names_the_sandboxs_users(store, tmp_path):
    name = "system.posix_acl_access"
    layer = tar(entry("f", pax_headers={f"SCHILY.xattr.{name}": ACL.decode(errors="surrogateescape")}))
    for form, user in ((FOLDER, FIRST_ID + 1000), (EROFS, 1000))[: 1 + mounts_erofs()]:
        found = mounted(await store.stack(form, layer), tmp_path / "mounts")
        assert struct.unpack_from("<HHI", found["f"]["xattrs"][name], 12) == (2, 5, user)
