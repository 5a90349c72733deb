"""The parts of the test host's tools that need no test host."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tools.devtools import cache, debian, guest, lockup, machine, service, ssh
from tools.devtools.errors import ToolError
from tools.devtools.shape import Shape, parse_mib


def write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def through_shell(*argv: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["bash", "-c", ssh.remote_command(argv)], capture_output=True, text=True)


def test_a_remote_command_keeps_its_arguments() -> None:
    arguments = ["", "a b", "$HOME", "`id`", "it's", '"', "*", "~", "x\ny", "; exit 3", "\\"]
    assert through_shell("printf", r"%s\0", *arguments).stdout.split("\0")[:-1] == arguments


def test_a_remote_command_keeps_its_streams_and_status() -> None:
    done = through_shell("sh", "-c", "echo out; echo err >&2; exit 7")
    assert (done.returncode, done.stdout, done.stderr) == (7, "out\n", "err\n")


def test_a_killed_remote_command_is_not_taken_for_a_failure_of_ssh() -> None:
    done = through_shell("sh", "-c", "kill -KILL $$")
    assert (done.returncode, done.stderr) == (137, "")


def test_each_node_gets_half_of_the_cpus_and_memory() -> None:
    arguments = " ".join(Shape(cpus=8, threads=2, memory_mib=8192).qemu_arguments())
    assert "8,sockets=2,cores=2,threads=2" in arguments
    assert "nodeid=0,cpus=0-3" in arguments
    assert "nodeid=1,cpus=4-7" in arguments
    assert arguments.count("size=4096M") == 2


@pytest.mark.parametrize(
    ("fields", "option"),
    [
        ({"cpus": 3}, "--cpus"),
        ({"cpus": 0}, "--cpus"),
        ({"cpus": 6, "threads": 2}, "--cpus"),
        ({"threads": 0}, "--threads"),
        ({"memory_mib": 64}, "--memory"),
    ],
)
def test_an_impossible_shape_names_the_option_to_change(fields: dict[str, int], option: str) -> None:
    with pytest.raises(ToolError, match=option):
        Shape(**fields)


def test_sizes_need_a_unit() -> None:
    assert (parse_mib("6G"), parse_mib("512MiB")) == (6144, 512)
    with pytest.raises(ToolError, match="like 6G"):
        parse_mib("6")


def test_a_panic_is_fatal_and_a_soft_lockup_is_not() -> None:
    soft = "[ 90.1] watchdog: BUG: soft lockup - CPU#1 stuck for 23s! [fc_vcpu 0:812]\r\n"
    panic = "Kernel panic - not syncing: Fatal exception"
    assert lockup.fatal_line(soft) is None
    assert lockup.fatal_line(f"{soft}[ 95.0] {panic}\r\n") == panic


@pytest.mark.parametrize(
    ("flag", "nested", "usable"), [("vmx", "Y", True), ("vmx", "N", False), ("hypervisor", "Y", False)]
)
def test_acceleration_needs_more_than_dev_kvm(tmp_path: Path, flag: str, nested: str, usable: bool) -> None:
    write(tmp_path / "dev/kvm", "")
    write(tmp_path / "proc/cpuinfo", f"flags\t: fpu {flag} sse\n")
    write(tmp_path / "sys/module/kvm_intel/parameters/nested", f"{nested}\n")
    assert machine.can_nest(tmp_path) is usable


def test_a_recorded_pid_counts_only_while_it_is_that_qemu(tmp_path: Path) -> None:
    pidfile = write(tmp_path / "qemu.pid", f"{os.getpid()}\n")
    assert machine.live_pid(pidfile) is None
    stand_in = [sys.executable, "-uc", "print(); input()", "-pidfile", str(pidfile)]
    with subprocess.Popen(stand_in, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline()
        write(pidfile, f"{process.pid}\n")
        assert machine.live_pid(pidfile) == process.pid
        process.kill()
    assert machine.live_pid(pidfile) is None


def test_clones_share_a_digest_until_a_file_changes(tmp_path: Path) -> None:
    first, second = (write(tmp_path / clone / "src/a.py", "1").parent for clone in ("first", "second"))
    write(second / "__pycache__/a.pyc", "ignored")
    assert cache.digest(first) == cache.digest(second)
    (second / "a.py").rename(second / "b.py")
    assert cache.digest(first) != cache.digest(second)
    write(first / "a.py", "2").rename(first / "b.py")
    assert cache.digest(first) != cache.digest(second)


def test_a_failed_build_is_not_cached(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def fail(out: Path) -> None:
        write(out / "half", "")
        raise ToolError("interrupted")

    monkeypatch.setattr(cache, "CACHE", tmp_path)
    with pytest.raises(ToolError):
        cache.cached("thing", "key", "a thing", fail)
    built = cache.cached("thing", "key", "a thing", lambda out: (out / "whole").touch())
    assert [file.name for file in built.iterdir()] == ["whole"]
    assert cache.cached("thing", "key", "a thing", fail) == built


def test_the_machines_own_debian_mirror_is_used_and_no_other() -> None:
    others = "http://mirror.test/ubuntu/ Ubuntu\nhttp://mirror.test/ports/ Debian Backports\n"
    ours = "http://mirror.test/debian/ Debian\nhttp://mirror.test/security/ Debian-Security\n"
    assert debian.sources(others) == []
    assert [line.split()[2:4] for line in debian.sources(ours + others)] == [
        ["http://mirror.test/debian/", "bookworm"],
        ["http://mirror.test/security/", "bookworm-security"],
    ]


def test_modules_load_once_and_after_what_they_need() -> None:
    modules = {"net": b"\0depends=net-failover,ring\0", "net_failover": b"\0depends=ring\0", "ring": b""}
    order = guest.load_order(["net", "ring"], lambda name: guest.dependencies(modules[name]))
    assert order == ["ring", "net_failover", "net"]


def test_the_payload_is_found_through_the_setup_header() -> None:
    setup = bytearray(1024)
    setup[0x1F1] = 1
    struct.pack_into("<II", setup, 0x248, 3, 7)
    assert guest.payload(bytes(setup) + b"...ELFsize...") == b"ELF"


def test_an_answer_that_is_no_template_ends_the_wait() -> None:
    assert service.parse_template(200, b'{"state": "building", "error": null}') == service.Template(
        "building"
    )
    refused = service.parse_template(401, b'{"message": "wrong token"}')
    assert refused.state == "failed"
    assert "wrong token" in refused.error
