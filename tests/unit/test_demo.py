import os

import pytest

from tools.devtools import demo, lockup
from tools.devtools.errors import ToolError


@pytest.fixture
def stages(tmp_path, monkeypatch):
    """Against a stand-in for tools/testhost, whose `up` clears the console and changes the address."""
    monkeypatch.chdir(tmp_path)
    testhost = tmp_path / "testhost"
    testhost.write_text(
        "#!/bin/sh\n[ $1 = env ] || { : >console; echo new >url; }\necho export SANDBOXD_URL=$(cat url)"
    )
    testhost.chmod(0o755)
    (tmp_path / "url").write_text("old")
    monkeypatch.setenv("SANDBOXD_URL", "old")
    monkeypatch.setattr(demo, "TESTHOST", testhost)
    monkeypatch.setattr(lockup, "CONSOLE", tmp_path / "console")
    monkeypatch.setattr(lockup, "live_pid", lambda _: os.getpid())
    return demo.Stages()


CRASH = "echo 'Kernel panic - not syncing' >console; exec sleep 600"


def test_a_stage_goes_on_after_the_test_host_crashes(stages):
    stages.run("", "sh", "-c", f"[ $SANDBOXD_URL = new ] || {{ {CRASH}; }}")
    assert stages.reboots == 1


def test_a_test_host_that_keeps_crashing_ends_the_demo(stages):
    with pytest.raises(lockup.HostLost):
        stages.run("", "sh", "-c", CRASH)


def test_a_stage_that_fails_is_not_run_again(stages):
    with pytest.raises(ToolError, match="status 3"):
        stages.run("", "sh", "-c", "exit 3")
    assert stages.reboots == 0
