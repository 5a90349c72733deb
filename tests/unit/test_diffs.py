"""When a capture may be a diff, and on top of which file. tests/host has the diffs themselves."""

import os

from sandboxd.backends.firecracker import diffs
from sandboxd.host.jail import MEMORY, Jail
from sandboxd.model.units import GIB


def test_releases_and_guests_whose_diffs_would_be_wrong():
    for version in ("1.12.1", "1.13.2", "1.14.0", "1.14.1", "1.14.2", "1.15.0"):
        assert "tracking" in diffs.obstacle(version, GIB, tracked=False)
        assert not diffs.obstacle(version, 3 * GIB, tracked=True)
        assert bool(diffs.obstacle(version, 4 * GIB, tracked=True)) == (version in ("1.14.0", "1.14.1"))


def test_the_base_is_the_last_file_that_is_known_to_be_right(tmp_path):
    (jail := Jail(tmp_path)).root.mkdir()
    (jail.root / MEMORY).write_text("loaded")
    assert diffs.Base(jail).find(6).read_text() == "loaded"
    diffs.Base(jail).forget()
    assert diffs.Base(jail).find(6) is None, "a snapshot that nobody collected has reset the bitmap"

    (saved := tmp_path / "checkpoint").write_text("second")
    diffs.Base(jail).keep(saved, None)
    saved.unlink()
    base = diffs.Base(jail).find(6)
    assert base.read_text() == "second"
    assert diffs.Base(jail).find(7) is None
    os.utime(base, ns=(0, 1))
    assert diffs.Base(jail).find(6) is None, "it has been written to"
