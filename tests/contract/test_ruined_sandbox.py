"""Whatever code does to its sandbox, the next command has a result. An error would escape scoring."""

import os

import pytest

from sandboxd import SandboxdError


def cannot_run(box, cause, **options):
    result = box.exec(["/bin/true"], **options)
    assert result.exit_code == 126 and cause in result.stderr.decode(), result


def origin_of(call, *arguments, **options):
    with pytest.raises(SandboxdError) as raised:
        call(*arguments, **options)
    return raised.value.origin


def test_ruined_directories_and_accounts(client):
    with client.create("python") as box:
        user = "user" if client.status().backend == "firecracker" or not os.geteuid() else None
        # Changes elsewhere leave the caller's mistakes errors.
        assert box.exec("touch /tmp/file /home/user/file /etc/file").ok
        for mistake in ({"cwd": "/nowhere"}, {"cwd": "nowhere"}, {"cwd": "/usr/bin/true"}, {"user": "ghost"}):
            assert origin_of(box.exec, ["true"], **mistake) == "request"
        assert origin_of(box.write, "file", b"", user="ghost") == "request"

        assert box.exec(f"mkdir -p made/below; rm -r made /var/cache; ln -s {'x' * 300} long; chmod 000 .").ok
        cannot_run(box, "/var/cache", cwd="/var/cache")
        cannot_run(box, "made/below", cwd="made/below")
        cannot_run(box, "too long", cwd="long")
        if user:
            cannot_run(box, "Permission denied", user=user)
        for ruin, cause in (("", "No such file"), ("touch", "Not a directory"), ("ln -s workspace", "loop")):
            assert box.exec(f"rm -rf /workspace; {ruin or ':'} /workspace", cwd="/").ok
            cannot_run(box, cause)
        assert box.start(["true"], terminal=(24, 80)).wait().exit_code == 126
        assert origin_of(box.write, "file", b"") == origin_of(box.read, "file") == "sandbox"

        for ruin in ("echo garbled >/etc/passwd", "rm /etc/passwd; mkfifo /etc/passwd", "rm -r /etc"):
            assert box.exec(ruin, cwd="/").ok
            cannot_run(box, "/etc/passwd", cwd="/", user="user")
        assert origin_of(box.write, "/file", b"", user="user") == "sandbox"

        box.exec("rm -rf /tmp /dev /bin/sh; umount -l /dev /proc /sys", cwd="/")
        assert box.exec("true", cwd="/").exit_code == 127
        assert box.exec(["true"], cwd="/").ok
        assert box.start(["true"], cwd="/", terminal=(24, 80)).wait().exit_code in (0, 126)


def test_an_agent_without_descriptors(client):
    with client.create("python") as box:
        lowered = box.exec(["prlimit", "--pid=1", "--nofile=0"]).ok
        assert lowered == (client.status().backend == "firecracker"), "bubblewrap's filter refuses it"
        assert box.exec(["true"]).exit_code == (126 if lowered else 0)


def test_a_frozen_cgroup(client):
    if client.status().backend != "firecracker":
        pytest.skip("only a microVM has cgroups")
    with client.create("python") as box:
        assert box.exec("echo 1 >/sys/fs/cgroup/workload/cgroup.freeze", timeout=2).timed_out
        assert box.exec(["true"]).exit_code == 137
