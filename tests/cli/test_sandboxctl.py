"""sandboxctl as a user runs it, against a daemon with the bubblewrap backend."""

import base64
import json
import os
import random
import signal
import subprocess

import pytest


def test_run_passes_streams_and_status_and_leaves_nothing(ctl, client):
    line = 'cat; echo "$A $PWD" >&2; exit 3'
    data = random.Random(0).randbytes(5 << 20)  # more than commands.max_output
    ended = ctl(
        "run", "-l", "test=run", "-e", "A=b=c", "-w", "/tmp", "--", "sh", "-c", line, input=data, status=3
    )
    assert ended.stdout == data
    assert ended.stderr == b"b=c /tmp\n"
    assert client.list({"test": "run"}) == []


def test_options_end_where_the_command_begins(ctl, box):
    assert ctl("exec", box.id, "--timeout", "1m", "echo", "--json", "--", "-h").stdout == b"--json -- -h\n"
    assert ctl("exec", "-n", box.id, "--", "cat", input=b"unread").stdout == b""


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--timeout", "100ms", "sleep", "600"], 124, "sandboxctl: the command timed out after 100 ms"),
        (["python3", "-c", "import time; b = b'x' * (320 << 20); time.sleep(600)"], 137, "ran out of memory"),
        (["no-such-program"], 127, "no-such-program"),
        (["-t", "pyton", "true"], 125, "did you mean 'python'?"),
        (["-w", "/nowhere", "true"], 125, "/nowhere"),
    ],
)
def test_run_says_why_it_failed(ctl, arguments, status, said):
    assert said in ctl.one_line("run", *arguments, status=status)


def test_json_has_the_output_as_text_and_loses_no_byte(ctl, box):
    result = json.loads(
        ctl("exec", box.id, "--json", "sh", "-c", r"cat; printf '\377' >&2", input=b"hi").stdout
    )
    assert (result["sandbox_id"], result["exit_code"], result["stdout"]) == (box.id, 0, "hi")
    assert base64.b64decode(result["stderr_base64"]) == b"\xff"


def test_the_first_signal_is_passed_on_and_the_second_kills(ctl, box):
    line = "trap 'echo caught' INT; echo $$; while :; do sleep 1; done"
    with ctl.start("exec", box.id, "sh", "-c", line) as process:
        pid = int(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == b"caught\n"
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")
    assert box.exec(f"while kill -0 {pid}; do sleep 0.01; done", timeout=60).ok


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_an_exec_that_is_killed_ends_its_command(ctl, box, number):
    with ctl.start("exec", box.id, "sh", "-c", "echo $$; exec sleep 600") as process:
        pid = int(process.stdout.readline())
        process.send_signal(number)
        assert process.stdout.read() == process.stderr.read() == b""
    assert box.exec(f"while kill -0 {pid}; do sleep 0.01; done", timeout=60).ok


def test_an_exec_that_ends_in_order_spares_what_it_left_running(ctl, box):
    pid = int(ctl("exec", box.id, "sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!").stdout)
    assert box.exec(f"kill -0 {pid}").ok


def test_sigterm_ends_a_run_and_its_sandbox(ctl, client):
    with ctl.start("run", "-l", "test=term", "sh", "-c", "echo up; exec sleep 600") as process:
        process.stdout.readline()
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (143, b"")
    assert client.list({"test": "term"}) == []


def test_a_closed_pipe_ends_a_run_quietly(ctl, client):
    with ctl.start("run", "-l", "test=pipe", "yes") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")
    assert client.list({"test": "pipe"}) == []


def test_a_command_may_end_before_its_input_does(ctl):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        ended = ctl("run", "head", "-n1", stdin=endless.stdout)
    assert (ended.stdout, ended.stderr) == (b"y\n", b"")


def test_leases_are_made_listed_renewed_and_removed(ctl, client):
    label = "note=[red]\x1b[2J\nü"
    first, second, third = (
        ctl("create", "--count", "3", "-l", "test=ls", "-l", label, "-e", "A=b").stdout.decode().split()
    )
    assert client.get(first).exec("echo $A").stdout == b"b\n"
    table = ctl("ls", "-l", "test=ls").stdout.decode()
    assert sorted(row.split()[0] for row in table.splitlines()[1:]) == sorted([first, second, third])
    assert "note=[red]\\x1b[2J\\nü" in table
    assert "note=[red]\\x1b[2J\\nü" in ctl("inspect", first).stdout.decode()
    ctl("renew", first, "--ttl", "2h")
    job = client.get(first).start(["sleep", "654321"])
    shown, text = json.loads(ctl("inspect", first, "--json").stdout), ctl("inspect", first).stdout.decode()
    assert shown["ttl"] == 7200 and shown["memory_use"]["pss"] > 0
    assert [(it["id"], it["program"]) for it in shown["commands"]] == [(job.id, "sleep")]
    assert "sleep for" in text and "private" in text and "654321" not in text

    ended = ctl("rm", "missing", first, status=1)
    assert (ended.stdout.decode(), ended.stderr.count(b"\n")) == (f"{first}\n", 1)
    assert sorted(json.loads(ctl("rm", "-l", "test=ls", "--json").stdout)) == sorted([second, third])
    assert json.loads(ctl("ls", "-l", "test=ls", "--json").stdout) == []
    assert "destroyed" in ctl.one_line("exec", first, "true", status=125)


def test_status_and_topology(ctl, client):
    fields = [line.split(None, 1) for line in ctl("status").stdout.decode().split("\n\n")[0].splitlines()]
    assert dict(fields)["Backend"].startswith("bubblewrap")
    assert [value for name, value in fields if name == "Unenforced"] == client.status().unenforced != []
    assert json.loads(ctl("status", "--json").stdout)["backend"] == "bubblewrap"
    assert ctl("topology").stdout.split()[:2] == [b"NODE", b"CPUS"]
    nodes = json.loads(ctl("topology", "--json").stdout)["nodes"]
    assert os.sched_getaffinity(0) <= {cpu for node in nodes for core in node["cores"] for cpu in core}


def test_a_template_is_built_from_another_used_and_removed(ctl):
    options = ["--memory", "512M", "--pool", "0", "-e", "A=b", "-w", "/app"]
    built = json.loads(ctl("template", "build", "big", "--from", "python", *options, "--json").stdout)
    assert (built["state"], built["recipe"]["memory"]) == ("ready", 512 << 20)
    assert ctl("run", "-t", "big", "sh", "-c", "echo $A $PWD").stdout == b"b /app\n"
    assert [b"big", b"ready", b"1", b"512MiB"] in [
        r.split()[:4] for r in ctl("template", "ls").stdout.splitlines()
    ]
    ctl("template", "rm", "big")
    assert "big" in ctl.one_line("template", "rm", "big", status=1)


def test_a_preset_is_laid_between_the_python_template_and_the_options(ctl):
    build = ["template", "build", "more", "--preset", "run-code"]
    assert "bubblewrap backend has no network" in ctl(*build, status=1).stderr.decode()
    options = ["--setup", "echo last", "--setup-network", "none", "--pool", "0", "--no-wait", "--json"]
    recipe = json.loads(ctl(*build, *options).stdout)["recipe"]
    ctl("template", "rm", "more")
    assert (recipe["memory"], recipe["setup"][-1]) == (1280 << 20, "echo last")
    assert "numpy==" in recipe["setup"][1] and recipe["rootfs"].endswith("python.tar")


def test_the_python_template_has_python_pip_and_apt(ctl):
    assert ctl("run", "sh", "-c", "python -c 'import pip' && apt-get --version").stdout.startswith(b"apt ")


def test_a_template_is_built_from_an_archive(ctl, client, tmp_path):
    (tmp_path / "hello").write_text("hi")
    archive = subprocess.check_output(["tar", "-czf", "-", "hello"], cwd=tmp_path)
    try:
        failed = ctl("template", "build", "bare", "--rootfs", "-", input=b"no archive", status=1)
        assert b"cannot unpack the root files" in failed.stderr.splitlines()[-1]
        ctl("template", "build", "bare", "--rootfs", "-", "--pool", "0", input=archive)
        with client.create("bare") as box:
            # An image with no programs at all can still give and take files.
            ctl("cp", f"{box.id}:/hello", "copy")
            assert (tmp_path / "copy").read_text() == "hi"
            ctl("cp", ".", f"{box.id}:/in")
            assert box.read("/in/copy") == b"hi"
            assert "needs tar" in ctl.one_line("cp", f"{box.id}:/in", "out", status=1)
    finally:
        client.remove_template("bare")
