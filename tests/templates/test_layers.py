"""The layer store: what is shared, what is read, and what a bad layer or a bad source leaves."""

import asyncio
import bz2
import dataclasses
import gzip
import lzma
import os
import random
import re
import stat
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from sandboxd import HostError, HostOverloaded, TemplateError
from sandboxd.config import Config
from sandboxd.model.layout import BadImage
from sandboxd.templates.layers import FILES, MOST_LAYERS, Form, empty_image
from sandboxd.templates.layers.apply import Applier
from sandboxd.templates.layers.groups import group
from sandboxd.templates.layers.limits import Damaged, Failure, Refused
from sandboxd.templates.layers.progress import Report, Transfer
from sandboxd.templates.layers.tar import Stream, members
from sandboxd.templates.layers.tree import Entry, File
from sandboxd.templates.store import Store
from tests.support.images import digest, entry, folder, hard_link, symlink, tar
from tests.support.layers import EROFS, FOLDER, blob, layer_store, zstd

BASE = tar(folder("etc"), entry("etc/base", b"base"), folder("tmp", mode=0o1777), symlink("conf", "etc"))
TOP = tar(entry("top", random.Random(0).randbytes(50_000)))


@pytest.fixture
async def store(tmp_path):
    async with layer_store(tmp_path / "store") as store:
        yield store


def leftovers(store):
    return [*os.listdir(store.store.path / "work"), *converters(store)]


def converters(store):
    """The processes at work on a layer: not the workers, which stay."""
    workers = psutil.Process(store.site.launcher.pid).children()
    return [process for worker in workers for process in worker.children(recursive=True)]


def gated(data, gate):
    """A blob whose second half comes when the future `gate` is done, or fails with it."""

    async def read():
        yield data[: len(data) // 2]
        await gate
        yield data[len(data) // 2 :]

    return blob(data, read=read)


async def until(condition):
    async with asyncio.timeout(30):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


async def test_every_copy_of_a_layer_shares_one_entry_and_is_read_once_ever(tmp_path):
    halves = TOP[:999], TOP[999:]
    skippable = b"\x50\x2a\x4d\x18\x02\0\0\0ab"
    copies = [
        TOP,
        b"".join(map(gzip.compress, halves)) + bytes(100),
        skippable + b"".join(map(zstd, halves)) + skippable,
        lzma.compress(TOP),
        bz2.compress(TOP),
    ]
    reads = []
    for _ in range(2):
        async with layer_store(tmp_path / "store") as store:
            blobs = [blob(copy, reads, diff_id=digest(TOP)) for copy in copies * 2]
            stacks = await asyncio.gather(*(store.stack(EROFS, it) for it in blobs))
            assert {tuple(stack) for stack in stacks} == {tuple(map(store.store.image, store.cache.notes))}
            assert len(store.cache.notes) == 1
    assert sorted(reads) == sorted(map(digest, copies))


async def test_only_a_flushed_layer_is_trusted_after_a_reboot(store, monkeypatch):
    def kept():
        restarted, rebooted = Store(store.store.path), Store(store.store.path)
        rebooted._boot = "another"
        return len(restarted.notes()), len(rebooted.notes())

    monkeypatch.setattr("sandboxd.engine.catalog.flushes._AFTER", 600)
    await store.stack(EROFS, BASE)
    assert kept() == (1, 0)
    monkeypatch.setattr("sandboxd.engine.catalog.flushes._AFTER", 0)
    await store.stack(FOLDER, BASE)
    await until(lambda: kept() == (2, 2))  # a new store also flushes what an earlier one left


async def test_claiming_anothers_layer_does_not_give_it(store):
    await store.stack(EROFS, TOP)
    for _ in range(2):
        with pytest.raises(BadImage, match=r"layer 1 is damaged.*the image says"):
            await store.stack(EROFS, blob(BASE, diff_id=digest(TOP)))
        await store.stack(EROFS, BASE)

    async def deny():
        raise TemplateError("this registry has no such blob")

    with pytest.raises(TemplateError, match="no such blob"):
        await store.stack(EROFS, blob(TOP, confirm=deny))


@pytest.mark.parametrize("how", ["cancelled", "fails"])
async def test_one_callers_end_does_not_fail_the_next(store, how):
    gate = asyncio.get_running_loop().create_future()
    first = asyncio.create_task(store.stack(FOLDER, gated(TOP, gate)))
    await until(lambda: converters(store))
    second = asyncio.create_task(store.stack(FOLDER, TOP))
    if how == "cancelled":
        first.cancel()
    else:
        gate.set_exception(HostOverloaded("the connection was cut"))
    with pytest.raises(asyncio.CancelledError if how == "cancelled" else HostOverloaded):
        await first
    [layer] = await second
    assert (layer / FILES / "top").stat().st_size == 50_000
    assert not leftovers(store)


@pytest.mark.parametrize("said", [TOP, TOP[:600] + bytes(4 << 20) + b"x"], ids=["whole", "damaged"])
async def test_a_source_that_disowns_its_bytes_has_the_last_word(store, said):
    async def read():
        yield said if said is TOP else b"x" + said
        raise HostOverloaded("its digest is wrong")

    with pytest.raises(HostOverloaded, match="its digest is wrong"):
        await store.stack(EROFS, blob(TOP, read=read))
    assert not store.cache.notes and not leftovers(store)


async def test_progress_tells_a_slow_source_from_converting(store):
    await store.stack(EROFS, BASE)
    gate = asyncio.get_running_loop().create_future()
    stacking = asyncio.create_task(store.stack(EROFS, BASE, gated(TOP, gate)))
    await until(lambda: "fetching 1 of 2 layers: 30 KiB of 60 KiB" in store.said)
    gate.set_result(None)
    await stacking
    assert store.said[-1].startswith("converting 1 of 2 layers")
    store.said.clear()
    await store.stack(EROFS, BASE, TOP)
    assert not store.said


def test_progress_names_the_slower_side_and_does_not_flicker(monkeypatch):
    now, said, it = [0.0], [], blob(TOP)
    monkeypatch.setattr("sandboxd.templates.layers.progress.time", SimpleNamespace(monotonic=lambda: now[0]))
    transfer = Transfer(lambda: None)
    report = Report([it], lambda _: False, {it.name: transfer}, said.append)
    for source, converter in [(0.03, 0.01)] * 100 + [(0.01, 0.03)] * 100:
        for for_source, seconds in (True, source), (False, converter):
            transfer.waits(for_source=for_source)
            report.update()
            now[0] += seconds
    assert [text.split()[0] for text in said] == ["fetching", "converting"]


def test_any_bytes_are_read_as_a_tar_or_refused_in_words():
    seeded, outcomes = random.Random(0), set()
    sparse = pax("s", b"x", GNU_sparse_size="9", GNU_sparse_map="4,1", mtime="1.5", SCHILY_xattr_user_a="b")
    whole = tar(sparse, folder("d"), symlink("l", "d"), entry("l/" + "n" * 150), hard_link("h", "s"))[:5120]
    places = [at for at, byte in enumerate(whole) if byte or at % 512 == 156]
    for _ in range(1000):
        data = bytearray(whole)
        for at in seeded.sample(places, 3):
            data[at] = seeded.choice(b"\0\x80\xff-./0179 =\nSLKxg")
        for at in range(0, len(data), 512):
            if data[at + 257 : at + 262] == b"ustar":
                data[at + 148 : at + 156] = b" " * 8
                data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
        applier = Applier([])
        try:
            with open(os.devnull, "rb") as end:
                for path, link, meta, content in members(Stream(end.fileno(), bytes(data), 1 << 20)):
                    assert sum(map(len, content)) == meta.size
                    applier.add(Entry(path, link, File(meta)))
            outcomes.add(None)
        except Failure as error:
            outcomes.add(type(error))
    assert {None, Damaged, Refused} <= outcomes


@pytest.mark.skipif(os.geteuid(), reason="an ordinary user has no privilege to drop")
@pytest.mark.parametrize("form", [EROFS, FOLDER])
async def test_what_reads_a_layer_is_not_root_and_sees_no_other_files(store, form):
    gate = asyncio.get_running_loop().create_future()
    stacking = asyncio.create_task(store.stack(form, gated(gzip.compress(TOP), gate)))

    def confined():
        readers = converters(store)[1:]
        limits = "".join(Path(f"/proc/{it.pid}/limits").read_text() for it in readers)
        return len(re.findall(r"Max processes +0 ", limits)) == 2 and readers

    for reader in await until(confined):
        assert 0 not in (*reader.uids(), *reader.gids())
        assert os.readlink(f"/proc/{reader.pid}/root").startswith(f"{store.store.path}/work/")
    gate.set_result(None)
    await stacking


@pytest.mark.parametrize("whom", ["idle worker", "busy worker", "reader"])
async def test_a_killed_converter_fails_at_most_its_own_layer(store, whom):
    await store.stack(EROFS, BASE)
    [worker] = store.site.launcher.children.values()
    if whom == "idle worker":
        await worker.stop()
    else:
        gate = asyncio.get_running_loop().create_future()
        stacking = asyncio.create_task(store.stack(EROFS, gated(TOP, gate)))
        [reader] = await until(lambda: converters(store)[1:])
        reader.kill() if whom == "reader" else await worker.stop()
        gate.set_result(None)
        with pytest.raises(HostError, match="converter of layer 1 failed: it was killed by signal 9"):
            await stacking
    assert await store.stack(EROFS, TOP)
    assert not leftovers(store)


def pax(name="a", data=b"", **records):
    return entry(name, data, pax_headers={key.replace("_", "."): value for key, value in records.items()})


BAD = {
    "no tar": (b"not a tar archive" * 99, "damaged or cut short: a header of the tar is not valid"),
    "cut in a file": (TOP[:9000], "ends inside a file"),
    "cut in a header": (TOP[:100], "ends inside a header"),
    "blanked header": (bytes(512) + TOP[512:], "is blank"),
    "cut gzip": (gzip.compress(TOP)[:-4], "compressed data ends early"),
    "wrong checksum": (gzip.compress(TOP)[:-8] + b"12345678", "cannot be decompressed"),
    "dots": (tar(entry("a/../../x")), r"points outside its root, at 'a/\.\./\.\./x'"),
    "dots in a link": (tar(hard_link("a", "../x")), r"outside its root, at 'a' -> '\.\./x'"),
    "dots in a whiteout": (tar(entry(".wh...")), "outside its root"),
    "file as root": (tar(symlink(".", "/")), "root that is no folder"),
    "long name": (tar(entry("n" * 256)), "over 255 bytes"),
    "deep": (tar(entry("d/" * 300 + "x")), "256 parts"),
    "long header": (tar(pax(comment="x" * (1 << 20))), "over 1 MiB of headers"),
    "large attribute": (tar(pax(SCHILY_xattr_user_a="x" * 65536)), "attributes that are too large"),
    "negative owner": (tar(pax(uid="-1")), "that Linux cannot hold"),
    "unknown type": (tar(entry("a", type=b"Z")), "unknown type 'Z'"),
}


@pytest.mark.parametrize("kind", BAD)
async def test_a_bad_layer_is_named_and_leaves_nothing(store, kind):
    data, said = BAD[kind]
    with pytest.raises(BadImage, match=f"^layer 1 .*{said}"):
        await store.stack(FOLDER, data)
    assert not store.store.image_keys() and not leftovers(store)


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        (lambda out: [symlink("a", str(out)), entry("a/x")], "points outside its root, at 'a/x'"),
        (lambda out: [symlink("a", "../" * 20), entry(f"a{out}/x")], "points outside its root"),
        (lambda out: [symlink("a", "a"), entry("a/x")], "points outside its root"),
        (lambda out: [hard_link("a", f"{out}/secret")], "has a hard link to no file"),
        (lambda out: [entry("conf/base/x")], "puts a file inside something that is no folder"),
    ],
)
async def test_a_layer_that_is_wrong_over_those_below_is_refused(store, tmp_path, entries, said):
    (out := tmp_path / "out").mkdir()
    (out / "secret").touch()
    with pytest.raises(BadImage, match=f"^layer 2 {said}"):
        await store.stack(FOLDER, BASE, tar(*entries(out)))
    assert [(path.name, path.stat().st_nlink) for path in out.iterdir()] == [("secret", 1)]
    assert not leftovers(store)


async def test_a_layer_cannot_unpack_to_more_than_the_cache_or_fill_the_disk(tmp_path):
    def config(**images):
        return dataclasses.replace(Config(), images=dataclasses.replace(Config().images, **images))

    sparse = tar(pax(GNU_sparse_size=str(1 << 50), GNU_sparse_map="0,0"))
    async with layer_store(tmp_path / "store", config(cache_size=1 << 20)) as store:
        for bomb in (zstd(tar(entry("zeros", bytes(2 << 20)))), zstd(TOP + bytes(2 << 20)), sparse):
            with pytest.raises(
                TemplateError, match=r"layer 1 unpacks to over 1 MiB; raise images\.cache_size"
            ):
                await store.stack(EROFS, bomb)
        assert not store.store.image_keys() and not leftovers(store)


@pytest.mark.parametrize(
    "options",
    [["--format=gnu"], *(["--format=posix", f"--sparse-version={it}"] for it in ("0.0", "0.1", "1.0"))],
    ids=" ".join,
)
async def test_gnu_tars_sparse_files_long_names_and_old_times_are_read(store, tmp_path, options):
    name = f"{'d' * 120}/{'f' * 120}"
    (path := tmp_path / "root" / name).parent.mkdir(parents=True)
    with path.open("wb") as file:
        for number in range(60):
            file.seek(number * 16384 + 8192)
            file.write(b"%d" % number)
        file.truncate(2 << 20)
    os.utime(path, (0, -300_000_000))
    (tmp_path / "root/link").symlink_to(name)
    archive = subprocess.check_output(["tar", "--create", "--sparse", *options, "-C", tmp_path / "root", "."])
    assert len(archive) < 1 << 20
    [layer] = await store.stack(FOLDER, archive)
    copy = layer / FILES / "link"
    assert (copy.read_bytes(), copy.stat().st_mtime) == (path.read_bytes(), -300_000_000)


async def test_an_image_cannot_steer_the_overlay_or_gain_rights_on_the_host(store):
    names = ("trusted.overlay.redirect", "user.overlay.redirect", "security.capability", "user.kept")
    marks = {f"SCHILY.xattr.{name}": "/x" for name in names}
    layer = tar(folder("d", pax_headers=marks), entry("f", mode=0o6755, pax_headers=marks))
    [made] = await store.stack(FOLDER, layer)
    assert [os.listxattr(made / FILES / name) for name in "df"] == [["user.kept"]] * 2
    assert stat.S_IMODE((made / FILES / "f").stat().st_mode) == 0o755
    [made] = await store.stack(EROFS, layer)
    assert b"kept" in (image := (made / FILES).read_bytes()) and b"overlay" not in image


async def test_a_layer_is_copied_only_where_those_below_change_what_it_does(store):
    for name, shared, count in (
        ("etc/a", True, 2),
        ("new/a", True, 2),
        ("tmp/a", True, 3),
        ("conf/a", False, 2),
    ):
        [alone] = await store.stack(FOLDER, layer := tar(entry(name)))
        stack = await store.stack(FOLDER, BASE, layer)
        assert (stack[1] == alone, len(stack)) == (shared, count)


async def test_an_ordinary_user_can_copy_files_that_their_modes_close(store):
    form = Form("folder", None)
    closed = tar(entry("shadow", b"one", mode=0), folder("shut", mode=0), entry("shut/in", b"two"))
    lower, upper = await store.stack(form, closed, tar(hard_link("a", "shadow"), hard_link("b", "shut/in")))
    assert [stat.S_IMODE((lower / FILES / name).stat().st_mode) for name in ("shadow", "shut")] == [0, 0]
    assert [(upper / FILES / name).stat().st_size for name in "ab"] == [3, 3]
    assert (upper / FILES / "b").read_bytes() == b"two"


async def test_layers_that_show_nothing_are_not_mounted(store):
    base, top = await store.stack(EROFS, BASE, TOP)
    assert await store.stack(EROFS, TOP, tar(), BASE, b"", TOP) == [base, top]
    assert len(await store.stack(EROFS, BASE, TOP, tar(entry(".wh..wh..opq"), entry("only")))) == 1
    with pytest.raises(BadImage, match="empty"):
        await store.stack(EROFS, tar(folder(".")))


async def test_a_damaged_layer_is_read_again(store, monkeypatch):
    monkeypatch.setattr("sandboxd.engine.catalog.cache._QUIET", 0.01)
    [layer] = await store.stack(FOLDER, TOP)
    (layer / FILES / "top").unlink()
    await until(lambda: not store.cache.notes)
    assert await store.stack(FOLDER, TOP) == [layer]
    assert (layer / FILES / "top").exists()


def test_merging_spares_large_layers_wherever_they_lie():
    seeded = random.Random(0)
    for count in range(1, 128, 7):
        sizes = [seeded.randrange(1, 1000) for _ in range(count)]
        large = seeded.sample(range(count), min(count, 5))
        runs = group([10**9 if at in large else size for at, size in enumerate(sizes)], MOST_LAYERS)
        assert [at for run in runs for at in run] == list(range(count))
        assert len(runs) == min(count, MOST_LAYERS)
        assert all(range(at, at + 1) in runs for at in large)
    assert group([1] * 4, 3) == [range(1), range(1, 2), range(2, 4)]


async def test_an_erofs_image_is_valid_and_little_larger_than_its_files(store, tmp_path):
    seeded = random.Random(0)
    files = {f"{number:040}": seeded.randbytes(int(seeded.expovariate(1 / 3000))) for number in range(1000)}
    [layer] = await store.stack(EROFS, tar(*(entry(name, data) for name, data in files.items())))
    subprocess.run(["fsck.erofs", f"--extract={tmp_path / 'out'}", layer / FILES], check=True)
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == files
    size = (layer / FILES).stat().st_size
    assert not size % 4096 and size < 1.15 * sum(map(len, files.values()))
    (tmp_path / "empty").write_bytes(empty_image())
    subprocess.run(["fsck.erofs", "--extract", tmp_path / "empty"], check=True)
