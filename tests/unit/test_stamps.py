import os
import shutil

from sandboxd.host.stamps import first_damaged, stamp


def test_a_copy_without_its_times_is_whole_and_a_written_file_is_not(tmp_path):
    (folder := tmp_path / "saved").mkdir()
    for name in ("memory", "disk"):
        (folder / name).write_text(name)
        os.utime(folder / name, (1, 1))
    then = stamp(folder)
    assert (
        first_damaged(then, stamp(shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy)))
        is None
    )
    (folder / "new").touch()
    assert first_damaged(then, stamp(folder)) is None
    (folder / "disk").write_text("dusk")
    assert first_damaged(then, stamp(folder)) == "disk"
