"""labsweep as a user runs it, against a bubblewrap daemon."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from sandboxd import Client, Conflict, Forbidden, NotFound
from sandboxd.sweep.columns import CAUSES
from tests.support.local import BIN, SANDBOXES_TOKEN
from tests.support.waiting import wait_for

QUICK = ("--samples=2", "--rounds=1", "--repeats=1", "--out=run")


class Lab:
    def __init__(self, daemon, folder):
        self.daemon, self.folder = daemon, folder

    @contextmanager
    def start(self, *arguments):
        argv = ["env", "--default-signal", BIN / "labsweep", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(argv, env=self.daemon.env, cwd=self.folder, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def __call__(self, *arguments, status=0):
        with self.start(*arguments) as process:
            out, errors = process.communicate()
        assert process.returncode == status, errors
        return errors if status else out

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json"))

    def tasks(self, *lines):
        (self.folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return "--tasks=tasks.jsonl"

    def rows(self):
        return list(csv.DictReader((self.folder / "run/samples.csv").read_text().splitlines()))

    def passes(self):
        path = self.folder / "run/run.json"
        return json.loads(path.read_text())["passes"] if path.exists() else []


@pytest.fixture
def lab(start_daemon, tmp_path):
    return Lab(start_daemon(), tmp_path)


def test_from_a_sweep_to_a_reloaded_daemon(lab):
    with lab.daemon.client() as client:
        before = client.status().settings
        with client.create():
            assert "--force" in lab("run", "--densities=1", *QUICK, status=1)
        printed = lab("run", "--densities=1,2", "--workload=agent", "--turns=2", "--think=10ms", *QUICK)
        assert "ROLLOUTS/H" in printed and printed.endswith(f"Report: {lab.folder}/run/report.html\n")
        status = client.status()
        assert (status.settings, status.overridden_by, status.leased) == (before, None, 0)

        rows = lab.rows()
        assert sorted((row["density"], row["round"]) for row in rows) == [
            *[("1", "0"), ("1", "1"), ("1", "2")],
            *[("2", "0"), ("2", "0"), ("2", "1"), ("2", "1")],
        ]
        for row in rows:
            assert row["verdict"] == "pass" and int(row["create_us"]) and int(row["destroy_us"])
            duration, turns = int(row["duration_us"]), map(int, row["turn_us"].split("|"))
            assert sum(int(row[f"{cause}_us"]) for cause in CAUSES) == pytest.approx(duration, abs=20)
            assert sum(turns) == pytest.approx(duration + int(row["think_us"]), abs=5)

        config = lab.json("analyze", "run")["configs"]["shared"]
        cell = config["cells"][0]
        assert cell["working_memory"]["private"] > cell["idle_memory"]["private"] + 15 * 2**20
        assert "svg" in (lab.folder / lab("report", "run", "-o", "other.html").strip()).read_text()
        assert "of the 100 samples needed" in lab("apply", "run", "--config", lab.daemon.config, status=1)
        arguments = (
            "run",
            lab.tasks("true"),
            "--auto",
            "--densities=3",
            "--host-price=1",
            *QUICK,
            "--out=more",
        )
        (cell,) = lab.json(*arguments)["configs"]["shared"]["cells"]
        assert cell["samples"] == 102
        with client.create() as box:
            lab("apply", "more", "--config", lab.daemon.config)
            assert client.status().density == 3 != status.density
            assert box.exec("true").ok


def test_an_interrupted_sweep_resumes_and_repeats_no_cell(lab):
    tasks = lab.tasks({"command": "true", "think": 0.2})
    with lab.start("run", tasks, "--densities=1,2,3", "--warmup=0", "--mode=barrier", *QUICK) as sweep:
        wait_for(lab.passes)
        sweep.send_signal(signal.SIGINT)
        assert "--resume run" in sweep.communicate()[1]
    with lab.daemon.client() as client:
        assert (client.status().overridden_by, client.list()) == (None, [])
    first = lab.passes()
    with (lab.folder / "run/samples.csv").open("a") as file:
        file.write("shared,3,0,1,half a ro")
    assert "another sweep" in lab("run", "--densities=5", "--out=run", status=1)
    lab("run", "--resume=run")
    assert lab.passes()[: len(first)] == first
    assert sorted(row["density"] for row in lab.rows()) == list("1122333")


def test_ceilings_refusals_and_time_outs_are_reported(lab):
    tasks = lab.tasks({"command": "sleep 60", "timeout": 0.05})
    arguments = ("run", tasks, "--densities=1,99999", "--memory=256M,8T", "--mode=open", "--rate=20", *QUICK)
    assert len(lab.json(*arguments, "--dry-run")["cells"]) == 4 and not (lab.folder / "run").exists()
    findings = lab.json(*arguments)
    (config,) = findings["configs"].values()
    assert [(cell["density"], cell["timeouts"]) for cell in config["cells"]] == [(1, 2)]
    assert 0 < config["ceiling"]["density"] < 99999
    assert any(caveat.startswith("shared memory=8TiB was not run") for caveat in findings["caveats"])


def test_auto_climbs_to_the_top_where_there_is_no_cliff(lab):
    tasks = lab.tasks("true")
    arguments = ("run", tasks, "--auto", "--densities=1,2,3,4,5,6,7,8,9,10,11,12", "--warmup=0", *QUICK)
    findings = lab.json(*arguments, "--mode=barrier", "--cliff-factor=1000")
    assert [cell["density"] for cell in findings["configs"]["shared"]["cells"]] == [1, 7, 10, 11, 12]
    assert findings["configs"]["shared"]["cliff_density"] is None


def test_recorded_episodes_replay(lab):
    with lab.daemon.client() as client, lab.start("record", "--label=run=r1", "--episodes=1") as recorder:
        assert "recording" in recorder.stderr.readline()
        with client.create(labels={"run": "other"}) as box:
            box.exec("echo not-this-one")
        with client.create(labels={"run": "r1"}, env={"WORD": "hello"}) as box:
            box.write("check", "#!/bin/sh\ntest $WORD = hello && cmp - data", mode=0o755)
            box.write("data", b"\xff")
            box.start("sleep 600")
            assert box.exec(["./check"], stdin=b"\xff").ok
            box.start("exit 3").wait()
        assert recorder.wait() == 0
    path = lab.folder / "episodes.jsonl"
    turns = json.loads(path.read_text())["turns"]
    assert [(turn["command"], turn.get("background"), turn.get("expect_exit")) for turn in turns] == [
        ("sleep 600", True, None),
        (["./check"], None, None),
        ("exit 3", None, 3),
    ]
    assert path.stat().st_mode & 0o777 == 0o600
    assert "exists" in lab("record", "--label=a=b", status=1)
    lab("run", "--tasks=episodes.jsonl", "--densities=2", "--mode=turn-barrier", *QUICK)
    assert {row["verdict"] for row in lab.rows()} == {"pass"}


def test_a_recording_is_for_admins_is_bounded_and_lapses(local_daemon):
    labels = {"recorded": "yes"}
    with Client(local_daemon.tcp_url, SANDBOXES_TOKEN) as user, pytest.raises(Forbidden):
        user.record("mine", labels)
    with local_daemon.client() as client, client.create(labels=labels) as earlier:
        client.record("mine", labels, ttl=600)
        with pytest.raises(Conflict):
            client.record("another", labels)
        earlier.exec("true")
        earlier.destroy()
        for size in (17 * 2**20, 1):
            with client.create(labels=labels) as box:
                box.write("file", bytes(size))
                box.exec("true")
        for _ in range(2):  # a reply that was lost can be asked for again
            reply = client.record("mine", labels)
            assert ([episode.id for episode in reply.episodes], reply.too_large) == ([box.id], 1)
        assert client.record("mine", labels, received=1, ttl=0.01).episodes == []
        wait_for(lambda: "the recording has ended" in local_daemon.log.read_text())
        with pytest.raises(NotFound):
            client.record("mine", labels, received=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --densities=1,x", "'x' is not a whole number"),
        ("run --configs=shard", "did you mean 'shared'"),
        ("run --tasks=missing.jsonl", "cannot read missing.jsonl"),
        ("run --template=nope", "nope"),
        ("run --memory=5", "cannot have 5 B of memory"),
        ("run --resume=. --seed=1", "leave out --seed"),
        ("analyze .", "run.json"),
        ("analyze x.csv --gpu-price=nan", "not a number"),
    ],
)
def test_bad_input_gets_one_line(local_daemon, tmp_path, arguments, message):
    with Lab(local_daemon, tmp_path).start(*arguments.split()) as process:
        (line,) = process.communicate()[1].splitlines()
    assert process.returncode and message in line
    assert not list(tmp_path.iterdir())


def test_without_numpy_help_works_and_the_rest_says_what_to_install():
    code = "import sys; sys.modules['numpy'] = None; from sandboxd.cli.labsweep import main; main()"
    helped, refused = (
        subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
        for arguments in (["run", "--help"], ["analyze", "x.csv"])
    )
    assert helped.returncode == 0 and "--densities" in helped.stdout
    assert refused.returncode == 1 and "python3-numpy" in refused.stderr


def test_auto_is_drawn_over_the_fixed_densities_and_can_start_from_their_best(lab):
    lab("run", lab.tasks("true"), "--auto", "--densities=1,2", "--configs=auto,shared", *QUICK)
    found = lab.json("analyze", "run")
    auto, fixed = found["configs"]["auto"], found["configs"]["shared"]
    assert found["recommended_config"] == "shared"
    assert all(cell["limit"] for cell in auto["cells"]) and not any(cell["limit"] for cell in fixed["cells"])
    assert "p99 of auto at density 2" in (lab.folder / "run/report.html").read_text()
    lab("apply", "run", "--auto", "--config", lab.daemon.config)
    with lab.daemon.client() as client:
        settings = client.status().settings
    assert (settings["density"], settings["auto_density.start"]) == ("auto", fixed["recommended_density"])
    assert lab.json("apply", "run", "--print", "--config", lab.daemon.config)["settings"]["density"] == "auto"


def test_memory_is_the_peak_of_a_command_that_frees_it(lab):
    tasks = lab.tasks(["python3", "-c", "import time; held = b'x' * 2**26; time.sleep(1)"])
    (cell,) = lab.json("run", tasks, "--densities=1", *QUICK, "--samples=1")["configs"]["shared"]["cells"]
    assert 2**26 < cell["working_memory"]["private"] < 2**27


def test_each_task_runs_in_the_template_that_it_names(lab):
    with lab.daemon.client() as client:
        recipe = client.template("python").recipe
        client.import_templates({"a": replace(recipe, env={"WHO": "a"}, pool=0)})
    tasks = lab.tasks(
        {"id": "a", "template": "a", "command": "echo $WHO", "expect_stdout": "a"},
        {"id": "b", "command": "echo $WHO", "expect_stdout": ""},
    )
    assert "leave it out" in lab("run", tasks, "--memory=1G", status=2)
    lab("run", tasks, "--densities=2", *QUICK)
    assert {(row["task"], row["verdict"]) for row in lab.rows()} == {("a", "pass"), ("b", "pass")}
    shutil.rmtree(lab.folder / "run")
    lab("run", tasks, "--densities=2", "--template=a", *QUICK)
    assert {(row["task"], row["verdict"]) for row in lab.rows()} == {("a", "pass"), ("b", "fail")}
