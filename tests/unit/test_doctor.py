import subprocess

import pytest

from sandboxd.config import parse_config
from sandboxd.host.install.doctor import examine, examine_probes, mend
from sandboxd.host.install.versions import guest_kernel_version, known_fault
from tests.support.local import CHECKOUT

GOOD = {
    "proc/sys/kernel/osrelease": "6.12.9+bpo-amd64",
    "proc/cpuinfo": "flags : fpu vmx",
    "proc/cmdline": "console=ttyS0 quiet",
    "proc/swaps": "Filename Type Size",
    "proc/self/mounts": "/dev/a / ext4 rw,nodev 0 0\n/dev/b /var/lib/sandboxd xfs rw 0 0\n"
    "/dev/c /var/lib/sand tmpfs noexec 0 0\ncgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0",
    "proc/sys/kernel/numa_balancing": "0",
    "proc/sys/net/ipv4/neigh/default/gc_thresh3": "4096",
    "sys/fs/cgroup/cgroup.controllers": "cpuset cpu io memory pids",
    "sys/module/kvm/parameters/halt_poll_ns": "200000",
    "sys/module/kvm/parameters/min_timer_period_us": "200",
}


def findings(root, changes):
    for name, text in {**GOOD, **changes}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return {finding.check: finding for finding in examine(parse_config({"density": 1000}), root)}


@pytest.mark.parametrize(
    ("path", "text", "check", "level", "fix"),
    [
        ("proc/sys/kernel/osrelease", "5.10.0-9", "kernel", "failure", "5.14"),
        ("sys/fs/cgroup/cgroup.controllers", "cpu pids", "cgroup v2", "failure", "unified_cgroup_hierarchy"),
        ("proc/self/mounts", "/dev/a /var ext4 rw,nodev 0 0", "store", "failure", "remount,dev,exec /var"),
        ("proc/self/mounts", "/dev/a / ext4 rw 0 0", "store", "note", "XFS"),
        ("proc/self/mounts", "/dev/a / xfs rw 0 0", "VM creation", "warning", "favordynmods"),
        ("sys/kernel/mm/ksm/run", "1", "KSM", "warning", "echo 2 >/sys/kernel/mm/ksm/run"),
        ("proc/sys/kernel/numa_balancing", "1", "NUMA balancing", "warning", "kernel.numa_balancing=0"),
        ("proc/swaps", "Filename\n/swap file 1", "swap", "warning", "swapoff"),
        ("proc/cmdline", "console=ttyS0", "host console", "note", "quiet"),
        (
            "proc/sys/net/ipv4/neigh/default/gc_thresh3",
            "1024",
            "neighbour table",
            "warning",
            "gc_thresh3=4000",
        ),
        ("sys/module/kvm/parameters/min_timer_period_us", "50", "guest timers", "warning", "echo 200"),
        ("sys/module/kvm/parameters/halt_poll_ns", "900000", "halt polling", "warning", "echo 200000"),
        ("proc/self/mounts", "/dev/a /mnt ext4 rw 0 0\n" * 500, "mounts", "warning", "findmnt"),
    ],
)
def test_each_fault_is_found_with_its_effect_and_fix(tmp_path, path, text, check, level, fix):
    assert findings(tmp_path, {})[check].level == "ok"
    finding = findings(tmp_path, {path: text})[check]
    assert finding.level == level and finding.effect and fix in finding.fix


def test_only_mending_changes_a_setting(tmp_path):
    bad = {"sys/kernel/mm/ksm/run": "1", "proc/sys/net/ipv4/neigh/default/gc_thresh3": "128"}
    mendable = [finding for finding in findings(tmp_path, bad).values() if finding.setting]
    assert len(mendable) == 2 and (tmp_path / "sys/kernel/mm/ksm/run").read_text() == "1\n"
    for finding in mendable:
        mend(finding, tmp_path)
    assert not any(finding.setting for finding in examine(parse_config({"density": 1000}), tmp_path))


@pytest.mark.parametrize(
    ("system", "bcc", "headers"),
    [
        ("ID=debian", "apt install python3-bpfcc", "apt install linux-headers-6.12.9+bpo-amd64"),
        ('ID="amzn"\nID_LIKE="fedora"', "dnf install python3-bcc", "dnf install 'kernel-devel"),
    ],
)
def test_the_probes_needs_are_named_for_the_distribution(tmp_path, system, bcc, headers):
    findings(tmp_path, {"etc/os-release": system})
    assert examine_probes(tmp_path).fix == bcc
    findings(tmp_path, {"usr/bin/python3": "#!/bin/sh"})
    (tmp_path / "usr/bin/python3").chmod(0o755)
    assert examine_probes(tmp_path).fix.startswith(headers)
    findings(tmp_path, {"sys/kernel/kheaders.tar.xz": ""})
    assert examine_probes(tmp_path).level == "ok"


def test_a_kvm_device_alone_is_not_enough(tmp_path):
    finding = findings(tmp_path, {"proc/cpuinfo": "flags : fpu hypervisor", "dev/kvm": ""})["KVM"]
    assert finding.level == "failure" and "neither vmx nor svm" in finding.found


@pytest.mark.parametrize(
    ("firecracker", "kernel", "bad"),
    [
        ("1.12.1", "6.12.9", False),
        ("1.12.1", "6.17.0", True),
        ("1.14.0", "6.18", False),
        ("1.9.1", None, True),
        ("1.16.1-dirty", None, True),
        ("1.16.10", None, False),
    ],
)
def test_known_bad_versions(firecracker, kernel, bad):
    assert bool(known_fault(firecracker, kernel)) == bad


@pytest.mark.parametrize(
    ("firecracker", "kernel", "model", "level", "fix"),
    [
        ("1.12.1", "6.1.0-40-amd64", 143, "ok", None),
        ("1.12.1", "6.12.9", 143, "note", "prefer Linux 6.1 or 6.18"),
        ("1.12.1", "6.18.2", 143, "warning", "install 1.16 or later"),
        ("1.14.4", "6.1.0", 173, "warning", "install 1.15 or later"),
        ("1.15.1", "6.1.0", 173, "ok", None),
        ("1.17.0", "6.18.2", 173, "ok", None),
    ],
)
def test_upstreams_table_of_hosts_is_known(tmp_path, monkeypatch, firecracker, kernel, model, level, fix):
    for name in ("firecracker", "jailer"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho Firecracker v{firecracker}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    cpu = f"vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: {model}\nmodel name\t: Intel\n" * 2
    found = findings(tmp_path, {"proc/sys/kernel/osrelease": kernel, "proc/cpuinfo": cpu})["upstream support"]
    assert (found.level, found.fix) == (level, fix)


def test_bottlerocket_cannot_run_sandboxes(tmp_path):
    assert "system" not in findings(tmp_path, {"etc/os-release": "ID=debian"})
    assert findings(tmp_path, {"etc/os-release": "ID=bottlerocket"})["system"].level == "failure"


def test_the_shipped_guest_kernels_version_is_read():
    assert guest_kernel_version(CHECKOUT / "build/guest/kernel").startswith("6.12.")


@pytest.mark.parametrize(("unit", "spared"), [("sandboxd-holder.service", "1"), ("sandboxd.service", "0")])
def test_needrestart_spares_the_holder_alone(unit, spared):
    # needrestart evaluates its config, and skips a unit that matches a key whose value is 0.
    script = "our %nrconf; do $ARGV[0]; my $o = $nrconf{override_rc};"
    script += "print 0 + grep { $ARGV[1] =~ /$_/ && !$o->{$_} } keys %$o"
    argv = ["perl", "-e", script, CHECKOUT / "systemd/needrestart.conf", unit]
    assert subprocess.run(argv, capture_output=True, text=True, check=True).stdout == spared
