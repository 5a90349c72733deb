"""What the kernel says of each VMM."""

import json
import re

import pytest

from tests.support.testhost import HOLDER
from tests.support.waiting import wait_for

FIRST_UID = 1_900_000_000
# Channel 0 at about 1 kHz: mov al, 0x34; out 0x43, al; mov al, 0; out 0x40, al; mov al, 4; out 0x40, al; ret
START_PIT = """
import ctypes, mmap
assert ctypes.CDLL(None).ioperm(0x40, 4, 1) == 0
code = mmap.mmap(-1, 4096, prot=7)
code.write(bytes.fromhex("b034 e643 b000 e640 b004 e640 c3"))
ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()
"""


def read_back(testhost, info):
    script = f"""
    cd /proc/{info.pid}
    echo "# status"; cat task/*/status
    echo "# cgroup"; cat cgroup
    echo "# limits"; cd {info.cgroup}
    cat cpuset.cpus.effective cpuset.mems.effective memory.max pids.max cpu.weight
    cd /proc/{info.pid}
    echo "# root"; ls root/
    echo "# namespace"; readlink ns/net /proc/1/ns/net
    echo "# links"; nsenter -t {info.pid} -n ip -o -d link
    echo "# addresses"; nsenter -t {info.pid} -n ip -o address
    echo "# open"; cat fdinfo/*
    echo "# memory"; grep memory numa_maps
    """
    parts = re.split(r"^# (\w+)\n", testhost.run(script), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def values(text, name):
    return set(re.findall(rf"^{name}:\s+(.*)$", text, flags=re.M))


def test_each_vmm_is_jailed_and_confined_to_its_node(testhost, client):
    cpus = {node.id: node.cpus for node in client.status().nodes}
    namespaces = set()
    with client.create_group("python", 2) as group:
        assert {box.info.node for box in group} == {0, 1}
        for box in group:
            # Dirties some of the snapshot's pages, and reads others.
            assert box.exec(["python3", "-c", "import json; x = b'x' * (8 << 20)"]).ok
            info, seen = box.info, read_back(testhost, box.info)

            assert info.uid == FIRST_UID + info.slot
            for ids in ("Uid", "Gid"):
                assert values(seen["status"], ids) == {"\t".join([str(info.uid)] * 4)}
            assert values(seen["status"], "CapEff") == {"0" * 16}
            vcpu = next(thread for thread in seen["status"].split("Name:") if "fc_vcpu" in thread)
            assert values(vcpu, "Seccomp") == {"2"}
            assert "etc" not in seen["root"].split() and "scratch.ext4" in seen["root"].split()

            assert info.cgroup == f"{HOLDER}/node{info.node}/slot{info.slot}"
            assert seen["cgroup"] == f"0::{info.cgroup.removeprefix('/sys/fs/cgroup')}\n"
            cpuset, mems, memory, pids, weight = seen["limits"].split()
            assert (cpuset, mems, pids, weight) == (cpus[info.node], str(info.node), "1024", "100")
            assert info.memory < int(memory) < 2 * info.memory
            assert values(seen["status"], "Cpus_allowed_list") == {cpus[info.node]}

            own, hosts = seen["namespace"].split()
            assert own != hosts
            namespaces.add(own)
            assert re.findall(r"^\d+: (\w+)", seen["links"], flags=re.M) == ["lo", "tap0"]
            assert "LOWER_UP" in seen["links"] and f"user {info.uid}" in seen["links"]
            assert values(seen["open"], "iff") == {"tap0"}

            pages = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", seen["memory"])}
            assert [name for name in pages if re.fullmatch(r"N\d", name)] == [f"N{info.node}"]
            assert pages[f"N{info.node}"] > pages["anon"] > 2048, "both shared and private pages are counted"
    assert len(namespaces) == 2


def test_the_journal_tells_one_sandboxs_story_and_no_secret(testhost, client):
    with client.create("python", env={"KEY": "s3cret-1"}, labels={"note": "a\nEVENT=forged"}) as box:
        box.exec(["echo", "s3cret-2"], env={"OTHER": "s3cret-3"})
    entries = testhost.run(f"journalctl --sync; journalctl SANDBOX_ID={box.id} -o export")
    events = [event for event in re.findall(r"^EVENT=(.*)$", entries, flags=re.M) if "slow" not in event]
    assert events == ["leased", "command", "destroyed"]
    everything = testhost.run("journalctl -u sandboxd -n 200 -o export")
    assert "s3cret" not in everything and testhost.token not in everything


def test_the_socket_is_for_root_and_its_group(testhost):
    ask = "curl -s --unix-socket /run/sandboxd/sandboxd.sock localhost/healthz || echo refused"
    assert testhost.run(f"setpriv --reuid 1234 --regid 1234 --clear-groups {ask}") == "refused\n"
    assert testhost.run(f"setpriv --reuid 1234 --regid 1234 --groups sandboxd {ask}") == "ok\n"


def test_doctor_finds_this_host_fit(testhost):
    findings = {finding["check"]: finding for finding in json.loads(testhost.run("sandboxctl doctor --json"))}
    assert {findings[check]["level"] for check in ("KVM", "cgroup v2", "store")} == {"ok"}
    assert findings["Firecracker"]["level"] in ("ok", "note"), "the test host may have one that is new to us"
    assert "favordynmods" in findings["VM creation"]["fix"]


@pytest.mark.long
def test_a_guests_timer_thread_joins_its_cgroup_once_it_is_busy(testhost, client):
    with client.create("python", vcpus=2) as box:
        cgroups = (
            f"for pid in {box.info.pid} $(pgrep -x kvm-pit/{box.info.pid}); do cat /proc/$pid/cgroup; done"
        )
        vmm, thread = testhost.run(cgroups).split()
        assert thread == "0::/"
        # The emulator refuses port I/O from user space on a restored vCPU, until that vCPU starts anew.
        assert box.exec("for up in 0 1; do echo $up >/sys/devices/system/cpu/cpu1/online; done").ok
        assert box.exec(["taskset", "--cpu-list", "1", "python3", "-c", START_PIT]).ok
        wait_for(lambda: testhost.run(cgroups).split() == [vmm, vmm])
