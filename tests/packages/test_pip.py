"""What pip installs runs the main job with no checkout in reach."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sandboxd.host.files import remove_tree
from tests.support.local import CHECKOUT, ROOTFS
from tests.support.waiting import wait_for

pytestmark = pytest.mark.long


@pytest.fixture
def folder():
    # Not pytest's folder, whose path is too long for a socket.
    folder = Path(tempfile.mkdtemp(prefix="sandboxd-pip-"))
    folder.chmod(0o755)
    yield folder
    remove_tree(folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_grades_humaneval(folder, source):
    programs = folder / "venv/bin"
    env = {**os.environ, "SANDBOXD_URL": f"unix://{folder}/run/sandboxd.sock", "SANDBOXD_TOKEN": ""}

    def run(*argv):
        done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run(programs / "pip", "wheel", "--no-deps", CHECKOUT)
        wanted = f"{next(folder.glob('*.whl'))}[daemon,sweep]"
    else:
        wanted = f"sandboxd[daemon,sweep] @ git+file://localhost{CHECKOUT}"
    run(programs / "pip", "install", "--no-compile", wanted)

    config = folder / "sandboxd.toml"
    config.write_text(f'backend = "bubblewrap"\nstore = "{folder}/store"\nruntime_dir = "{folder}/run"\n')
    options = ["--config", config, "--prefix", folder, "--python", ROOTFS, "--no-start"]
    assert f"built {folder}/lib/sandboxd/sandboxd-agent" in run(programs / "sandboxctl", "setup", *options)
    probes = "from sandboxd.trace.probes import loader_command; print(loader_command()[-1])"
    loader = Path(run(programs / "python", "-c", probes).strip())
    assert loader.is_relative_to(folder) and loader.with_name("kvm.c").exists()

    tasks, grader = (
        run(CHECKOUT / "tools/humaneval").strip(),
        shutil.copy(CHECKOUT / "examples/grade_humaneval.py", folder),
    )
    with subprocess.Popen([programs / "sandboxd", "--config", config], cwd=folder) as daemon:
        try:
            wait_for((folder / "run/sandboxd.sock").exists)
            run(programs / "python", grader, tasks, "verdicts.jsonl")
            run(programs / "labsweep", "run", "--densities", "1,2", "--rounds", "3", "--out", "sweep")
        finally:
            daemon.terminate()
    assert len((folder / "verdicts.jsonl").read_text().splitlines()) >= 164
    assert json.loads(run(programs / "labsweep", "analyze", "sweep", "--json"))["configs"]
