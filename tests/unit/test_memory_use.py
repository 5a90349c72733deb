import subprocess
import sys

from sandboxd.host.threads import memory_use

MIB = 2**20
MAPPER = """
import mmap, sys
with open(sys.argv[1], "rb") as file:
    snapshot = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
for at in range(0, len(snapshot), 4096):
    snapshot[at]
snapshot[: 16 << 20] = bytes(16 << 20)
print(flush=True)
sys.stdin.read()
"""


def test_a_lone_clone_is_not_charged_the_snapshot_as_private(tmp_path):
    (snapshot := tmp_path / "memory").write_bytes(b"x" * 64 * MIB)
    command = [sys.executable, "-S", "-c", MAPPER, snapshot]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as clone:
        clone.stdout.readline()
        use = memory_use(clone.pid)
    assert use.pss >= 64 * MIB
    assert 16 * MIB <= use.private < 40 * MIB
