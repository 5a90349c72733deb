"""What passes under Docker passes here. tests/oracle found most of these, and has the values from Docker."""

import json
import os

import pytest

from sandboxd import LimitExceeded

MIB = 1 << 20
LONGEST = 131_071

# One program, since Python is slow to start in the test host.
FACTS = """
import json, mmap, os, resource, socket, threading
def works(action):
    try:
        action()
        return True
    except (OSError, RuntimeError) as error:
        return str(error)
def thread_with_a_large_stack():
    threading.stack_size(1 << 28)
    threading.Thread(target=int).start()
def access_time():
    with open("read", "w") as file:
        file.write("x")
    os.utime("read", (1, 1))
    open("read").read()
    return os.stat("read").st_atime > 1
print(json.dumps({
    "large stack": works(thread_with_a_large_stack),
    "large mapping": works(lambda: mmap.mmap(-1, 1 << 30)),
    "low port": works(lambda: socket.create_server(("127.0.0.1", 80))),
    "ping": works(lambda: socket.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP)),
    "access time": access_time(),
    "own group": os.getgid() in os.getgroups() or os.getuid() == 0,
    "stack limit": resource.getrlimit(resource.RLIMIT_STACK)[0] == 8 << 20,
    "mtab": os.readlink("/etc/mtab") == "/proc/mounts",
    "resolver": os.path.isfile("/etc/resolv.conf"),
    "dockerenv": os.path.isfile("/.dockerenv"),
    "no lost+found": not os.path.exists("/lost+found"),
}))
"""
DEEP = """
import functools, sys
sys.setrecursionlimit(10**6)
@functools.lru_cache(None)
def depth(n):
    return n and 1 + depth(n - 1)
print(depth(50_000))
"""


@pytest.fixture
def in_a_microvm(client):
    return client.status().backend == "firecracker"


def test_what_an_ordinary_user_can_do(box, in_a_microvm):
    result = box.exec(["python3", "-c", FACTS], user="user" if in_a_microvm or not os.geteuid() else None)
    assert result.ok, result.stderr
    assert {name: value for name, value in json.loads(result.stdout).items() if value is not True} == {}


def test_a_small_microvm_has_the_limits_of_a_large_host(box, in_a_microvm):
    if not in_a_microvm:
        pytest.skip("bubblewrap has the host's own")
    own_cgroup = "/sys/fs/cgroup$(cut -c4- /proc/self/cgroup)"
    script = f"ulimit -n; ulimit -p; cat /proc/sys/fs/file-max {own_cgroup}/pids.max"
    files, processes, all_files, threads = box.exec(script).stdout.split()
    assert (files, processes) == (b"1048576", b"unlimited")
    assert int(all_files) > 1 << 20 and int(threads) > 1500


def test_the_hostname_is_the_same_everywhere(box):
    result = box.exec("uname -n; cat /etc/hostname; echo $HOSTNAME; getent hosts ip6-localhost")
    assert result.stdout.decode().split()[:4] == [box.id, box.id, box.id, "::1"]
    assert box.exec("echo $HOSTNAME", env={"HOSTNAME": "chosen"}).stdout == b"chosen\n"


def test_only_a_terminal_has_a_type(box):
    assert box.start(["printenv", "TERM"], terminal=(24, 80)).wait().stdout == b"xterm\r\n"
    assert (
        box.start(["printenv", "TERM"], terminal=(24, 80), env={"TERM": "dumb"}).wait().stdout == b"dumb\r\n"
    )
    assert box.exec(["printenv", "TERM"]).exit_code == 1


def test_root_has_the_home_and_groups_that_the_image_gives_it(box, in_a_microvm):
    assert box.exec("echo wheel:x:10:root >>/etc/group; sed -i 1s,/root,/admin, /etc/passwd").ok
    home, *groups = box.exec("echo $HOME; id -G").stdout.split()
    assert home == b"/admin"
    assert groups == [b"0", b"10"] or (os.geteuid() and not in_a_microvm)


@pytest.mark.long_in_host
def test_deep_recursion_runs_under_a_raised_stack_limit(box):
    assert box.exec(["python3", "-c", DEEP], stack_limit=128 * MIB).stdout == b"50000\n"


def test_the_longest_arguments_and_variables_arrive(box):
    script = 'echo $# ${#1} ${#A}; exec true "$@"'
    result = box.exec(["sh", "-c", script, "sh", *["x" * LONGEST] * 30], env={"A": "y" * (LONGEST - 2)})
    assert (result.stdout, result.exit_code) == (b"30 131071 131069\n", 0), result.stderr


def test_a_shell_line_may_be_longer_than_an_argument(box):
    text = "é$1'\"\\\U0001f600\n" * 20_000
    result = box.exec(f"echo $0 $#; cat <<'END'\n{text}END\nexit 3")
    assert (result.stdout.decode(), result.exit_code) == (f"/bin/sh 0\n{text}", 3)


def test_what_linux_cannot_run_is_refused(client, box):
    with pytest.raises(LimitExceeded, match="argument 1 takes 131,072 bytes"):
        box.exec(["true", "é" * 65_536])
    with pytest.raises(LimitExceeded, match="the variable 'A' takes"):
        box.exec(["true"], env={"A": "x" * (LONGEST - 1)})
    with pytest.raises(LimitExceeded, match="the variable 'A' takes"):
        client.create("python", env={"A": "x" * (LONGEST - 1)})
