"""`sandboxctl setup`, into a folder and from a mirror of the test's own."""

import hashlib
import tomllib

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxd.cli.sandboxctl.setup import setup
from sandboxd.config import load_config
from sandboxd.config.write import to_toml
from sandboxd.errors import SandboxdError
from sandboxd.host.install import releases, shipped
from tests.support.local import AGENT, ROOTFS
from tests.support.releases import mirror, write_release

KERNEL = b"\x7fELF and so on"


class Bare:
    def __init__(self, folder, port):
        self.served, self.prefix, self.config = folder / "served", folder / "local", folder / "sandboxd.toml"
        self.url = f"http://127.0.0.1:{port}"
        self.served.mkdir()
        (self.served / releases.KERNEL).write_bytes(KERNEL)
        self.config.write_text(f"""
            agent = "{AGENT}"
            kernel = "{self.prefix}/share/sandboxd/{releases.KERNEL}"
            firecracker.binary = "{folder}/none"
            templates.python.rootfs = "{ROOTFS}"
        """)

    def setup(self, *arguments):
        arguments = ["--config", self.config, "--prefix", self.prefix, "--no-start", *arguments]
        return CliRunner().invoke(setup, list(map(str, arguments)), catch_exceptions=False).output

    def installed(self):
        return {path.name: path.read_bytes() for path in self.prefix.rglob("*") if path.is_file()}


@pytest.fixture
def bare(tmp_path, monkeypatch):
    monkeypatch.setattr(releases, "KERNEL_SHA256", hashlib.sha256(KERNEL).hexdigest())
    with mirror(tmp_path / "served") as port:
        for upstream in ("_RELEASES", "_KERNELS"):
            monkeypatch.setattr(releases, upstream, f"http://127.0.0.1:{port}")
        yield Bare(tmp_path, port)


def test_by_default_it_takes_the_pinned_release_and_a_second_run_fetches_nothing(bare, monkeypatch):
    version = releases.DEFAULT_FIRECRACKER
    archive, sha256 = write_release(bare.served / f"v{version}", version)
    with pytest.raises(
        SandboxdError, match=f"has the SHA-256 {sha256}, not {releases.FIRECRACKER_SHA256[version]}"
    ):
        bare.setup()
    assert not bare.installed(), "the checksum file beside it does not outrank the pin"

    monkeypatch.setitem(releases.FIRECRACKER_SHA256, version, sha256)
    assert bare.setup().count("verified by sandboxd's own checksum") == 2
    assert bare.installed().keys() == {"firecracker", "jailer", releases.KERNEL}
    assert load_config(bare.config).firecracker.jailer == f"{bare.prefix}/bin/jailer"
    archive.unlink()
    (bare.served / releases.KERNEL).unlink()
    assert bare.setup().count(" kept ") == 4


@pytest.mark.parametrize("kind", ["mirror", "folder", "file", "URL"])
def test_a_release_without_a_pin_is_checked_by_its_own_file_and_says_so(bare, kind):
    archive, _ = write_release(bare.served, "1.15.9")
    places = {
        "mirror": ["--from", bare.url + "/", "--firecracker", "v1.15.9"],
        "folder": ["--from", bare.served, "--firecracker", "1.15.9"],
        "file": ["--from", archive, "--from", bare.served / releases.KERNEL],
        "URL": ["--from", f"{bare.url}/{archive.name}", "--from", bare.url],
    }[kind]
    assert "verified by the checksum file beside it" in bare.setup(*places)
    assert b"v1.15.9" in bare.installed()["firecracker"]


def test_a_bad_download_leaves_the_installed_release(bare):
    write_release(bare.served, "1.15.9")
    bare.setup("--from", bare.url, "--firecracker", "1.15.9")
    before = bare.installed()

    write_release(bare.served / "cut", "1.15.10")
    write_release(bare.served / "half", "1.15.10", {"firecracker": b"#!/bin/sh\n"})
    write_release(bare.served / "other", "1.15.10", dict.fromkeys(releases.PROGRAMS, before["jailer"]))
    changed, _ = write_release(bare.served / "changed", "1.15.10")
    changed.write_bytes(b"<html>")
    unsigned, _ = write_release(bare.served / "unsigned", "1.15.10")
    unsigned.with_name(f"{unsigned.name}.sha256.txt").unlink()
    for folder, more, cause in (
        ("cut", [], "broke off"),
        ("half", [], "holds no jailer"),
        ("other", [], "holds Firecracker 1.15.9"),
        ("changed", [], "has the SHA-256"),
        ("changed", ["--sha256", hashlib.sha256(b"<html>").hexdigest()], "not a release's archive"),
        ("unsigned", [], "no checksum is known"),
        ("empty", [], "there is no firecracker-v1.15.10"),
        ("", ["--firecracker", "1.16.1"], "vsock dead"),
    ):
        with pytest.raises(SandboxdError, match=cause):
            bare.setup("--from", f"{bare.url}/{folder}", "--firecracker", "1.15.10", *more)
        assert bare.installed() == before


def test_a_changed_kernel_is_refused(bare):
    write_release(bare.served, "1.15.9")
    (bare.served / releases.KERNEL).write_bytes(KERNEL + b"!")
    with pytest.raises(SandboxdError, match=f"{releases.KERNEL} has the SHA-256"):
        bare.setup("--from", bare.url, "--firecracker", "1.15.9")
    assert releases.KERNEL not in bare.installed()


def test_the_users_own_settings_are_never_papered_over(bare):
    bare.config.write_text(
        f'backend = "bubblewrap"\nagent = "{AGENT}"\ntemplates.python.rootfs = "/typo.tar"'
    )
    with pytest.raises(SandboxdError, match=r"/typo\.tar, which does not exist"):
        bare.setup()
    (later := bare.config.parent / "conf.d/50-site.toml").parent.mkdir()
    later.write_text('templates.python.rootfs = "/site.tar"')
    with pytest.raises(SandboxdError, match=r"sets templates\.python\.rootfs too"):
        bare.setup("--python", ROOTFS)
    later.unlink()
    assert not any(later.parent.iterdir())
    bare.setup("--python", ROOTFS)
    assert load_config(bare.config).templates["python"].rootfs == str(ROOTFS)


def test_the_python_template_can_change_between_an_image_and_an_archive(bare):
    bare.config.write_text(f'backend = "bubblewrap"\nagent = "{AGENT}"')
    for source in (ROOTFS, "registry.example/python:3", ROOTFS):
        bare.setup("--python", source)
        recipe = load_config(bare.config).templates["python"]
        assert [*filter(None, (recipe.rootfs, recipe.image))] == [str(source)]


def test_units_for_pip_name_only_programs_that_come_with_them(tmp_path):
    files = shipped.unit_files(tmp_path)
    lines = [line for text in files.values() for line in text.splitlines() if line.startswith("Exec")]
    programs = {line.partition("=")[2].lstrip("-+").split()[0] for line in lines}
    assert {name for name in programs if "sandboxd" in name or str(tmp_path) in name} == {
        str(path) for path in files if path.parent == tmp_path
    }


VALUES = st.recursive(
    st.booleans()
    | st.integers(-(2**62), 2**62)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=60)
@given(st.dictionaries(st.text(), VALUES, max_size=4))
def test_written_toml_reads_back(table):
    assert tomllib.loads(to_toml(table)) == table
