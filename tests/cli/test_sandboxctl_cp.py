"""`sandboxctl cp`, against a daemon with the bubblewrap backend."""

import io
import os
import random
import tarfile

import pytest


def contents(root):
    """Each entry's link, its bytes and whether it is executable, or None for a directory."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (root / folder / name for name in folders + files):
            found[str(path.relative_to(root))] = (
                os.readlink(path)
                if path.is_symlink()
                else None
                if path.is_dir()
                else (path.read_bytes(), bool(path.stat().st_mode & 0o100))
            )
    return found


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    (root / "src/empty").mkdir(parents=True)
    (root / "src/größe 1\n$(x).py").write_text("print(1)")
    (root / "-rf").touch()
    (root / "run").write_text("#!/bin/sh\n")
    (root / "run").chmod(0o755)
    (root / "src/link").symlink_to("../run")
    return root


def test_a_large_file_goes_there_and_back_with_its_mode(ctl, box, tmp_path):
    data = random.Random(0).randbytes(6 << 20)
    (tmp_path / "a").write_bytes(data)
    (tmp_path / "a").chmod(0o700)
    ctl("cp", "a", f"{box.id}:new/")
    ctl("cp", f"{box.id}:/workspace/new/a", "b")
    assert contents(tmp_path) == {"a": (data, True), "b": (data, True)}


def test_dashes_are_stdin_and_stdout(ctl, box):
    ctl("cp", "-", f"{box.id}:a", input=b"\0text")
    assert ctl("cp", f"{box.id}:a", "-").stdout == b"\0text"
    assert ctl("cp", f"{box.id}:a", "/dev/stdout").stdout == b"\0text"


def test_a_directory_goes_there_and_back(ctl, box, project, tmp_path):
    ctl("cp", "project", f"{box.id}:")
    ctl("cp", f"{box.id}:project", "copy")
    assert contents(tmp_path / "copy") == contents(project)


def test_contents_merge_into_a_directory_that_exists(ctl, box, project):
    before = contents(project)
    ctl("cp", "project/.", f"{box.id}:")
    assert box.exec("echo new > ./-rf; echo added > src/added; rm src/*.py").ok
    ctl("cp", f"{box.id}:.", "project")
    assert contents(project) == before | {"-rf": (b"new\n", False), "src/added": (b"added\n", False)}


def test_links_neither_lead_out_nor_are_written_through(ctl, box, tmp_path):
    (tmp_path / "secret").write_text("mine")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/planted").symlink_to("../secret")
    assert box.exec(f"ln -s {tmp_path}/secret link; echo theirs > planted").ok
    assert "left out ./link" in ctl.one_line("cp", f"{box.id}:.", "out", status=0)
    assert contents(tmp_path) == {
        "secret": (b"mine", False),
        "out": None,
        "out/planted": (b"theirs\n", False),
    }


@pytest.mark.parametrize(
    ("name", "status", "said"), [("../escaped", 0, "lies outside"), ("b", 2, "tar failed")]
)
def test_a_bad_or_failing_tar_changes_nothing(ctl, box, tmp_path, name, status, said):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("kept"))
        tar.addfile(tarfile.TarInfo(name))
    box.write("/tmp/archive", archive.getvalue())
    box.write("/usr/local/bin/tar", f"#!/bin/sh\ncat /tmp/archive; exit {status}", mode=0o755)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/kept").write_text("old")
    assert said in ctl.one_line("cp", f"{box.id}:.", "out", status=1)
    assert contents(tmp_path) == {"out": None, "out/kept": (b"old", False)}


def test_a_failed_copy_names_its_cause_and_keeps_the_old_file(ctl, box, tmp_path):
    (tmp_path / "kept").write_text("old")
    box.write("kept", "old")
    assert "no file" in ctl.one_line("cp", f"{box.id}:missing", "kept", status=1)
    assert "missing: No such file" in ctl.one_line("cp", "missing", f"{box.id}:kept", status=1)
    assert "cannot replace the file" in ctl.one_line("cp", f"{box.id}:/tmp", "kept", status=1)
    assert "nowhere: No such file" in ctl.one_line("cp", f"{box.id}:kept", "nowhere/a", status=1)
    with ctl.start("cp", "-", f"{box.id}:kept") as process:
        process.stdin.write(bytes(2 << 20))  # more than the pipe holds, so the copy is under way
        process.stdin.flush()
        process.terminate()
        assert process.wait() == 143
    assert box.read("kept") == b"old"
    assert contents(tmp_path) == {"kept": (b"old", False)}


def test_several_sources_go_inside_the_target(ctl, box, project, tmp_path):
    ctl("cp", "project/src", "project/run", f"{box.id}:new")
    ctl("cp", f"{box.id}:new/src", f"{box.id}:new/run", "back")
    assert sorted(os.listdir(tmp_path / "back")) == ["run", "src"]
    assert (tmp_path / "back/src/empty").is_dir()
