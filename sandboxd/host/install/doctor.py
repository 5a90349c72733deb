"""Whether a host can run sandboxd, and run it well. Only `mend` changes anything."""

import fcntl
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sandboxd.config import Config
from sandboxd.errors import HostError
from sandboxd.host.cgroups import REQUIRED
from sandboxd.host.files import read_or_empty
from sandboxd.host.install.versions import (
    UPSTREAM_KERNELS,
    firecracker_version,
    guest_kernel_version,
    known_fault,
    numbers,
    unsupported_host,
    untested,
)

Level = Literal["ok", "note", "warning", "failure"]

_KVM_CREATE_VM = 0xAE01
_SEARCH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_CONNECTIONS_EACH = 64
_MANY_MOUNTS = 200
_DEFAULT_HALT_POLL_NS = 200_000
_SETUP = "run `sandboxctl setup`"
_INSTALL_GUEST = f"install sandboxd-guest, or {_SETUP}"
_NO_MICROVM = "no microVM can run"


@dataclass(frozen=True)
class Finding:
    """A failure keeps sandboxes from running. A warning costs speed or isolation."""

    check: str
    level: Level
    found: str
    effect: str | None = None
    fix: str | None = None
    #: A file of /proc or /sys and its value, where the fix is no more than that.
    setting: tuple[str, str] | None = None


def _finding(check: str, good: bool, level: Level, found: str, effect: str, fix: str) -> Finding:
    return Finding(check, "ok", found) if good else Finding(check, level, found, effect, fix)


def _exists(check: str, path: Path, level: Level, effect: str, fix: str) -> Finding:
    there = os.path.exists(path)
    return _finding(check, there, level, str(path) if there else f"{path} is missing", effect, fix)


def _setting(check: str, good: bool, found: str, effect: str, path: str, value: object) -> Finding:
    if good:
        return Finding(check, "ok", found)
    key = path.removeprefix("proc/sys/").replace("/", ".")
    fix = f"sysctl -w {key}={value}" if path.startswith("proc/sys/") else f"echo {value} >/{path}"
    return Finding(check, "warning", found, effect, fix, (f"/{path}", str(value)))


def mend(finding: Finding, root: Path = Path("/")) -> None:
    """Apply the finding's setting, which lasts until the next boot."""
    assert finding.setting
    path, value = finding.setting
    (root / path.lstrip("/")).write_text(value)


def which(name: str) -> str | None:
    return shutil.which(name, path=f"{os.environ.get('PATH', '')}:{_SEARCH}")


def examine_probes(root: Path = Path("/")) -> Finding:
    """What can be told about the probes without loading them."""
    return _Doctor(Config(), root).probes()


def examine(config: Config, root: Path = Path("/")) -> list[Finding]:
    """`root` is where /proc, /sys and /dev are looked for."""
    doctor = _Doctor(config, root)
    microvms = (*doctor.kvm(), *doctor.firecracker(), *doctor.store(), *doctor.tuning())
    backend = microvms if config.backend == "firecracker" else ()
    return [*doctor.platform(), *backend, *doctor.guest_files(), *doctor.programs()]


class _Doctor:
    def __init__(self, config: Config, root: Path) -> None:
        self._config = config
        self._root = root
        self._release = self._read("proc/sys/kernel/osrelease")

    def _read(self, path: str) -> str:
        return read_or_empty(self._root / path)

    def _install(self, debian: str, fedora: str | None = None) -> str:
        if re.search(r"^ID(_LIKE)?=.*(fedora|rhel|amzn)", self._read("etc/os-release"), re.M):
            return f"dnf install {fedora or debian}"
        return f"apt install {debian}"

    def platform(self) -> Iterator[Finding]:
        machine = os.uname().machine
        yield _finding(
            "CPU", machine == "x86_64", "failure", machine, "the guest is x86-64", "use an x86-64 host"
        )
        recent = numbers(self._release) >= (5, 14)
        effect = "sandboxes cannot be started or killed"
        yield _finding("kernel", recent, "failure", self._release, effect, "boot Linux 5.14 or later")
        if re.search(r"^ID=.?bottlerocket", self._read("etc/os-release"), re.M):
            effect = "the holder cannot be installed on it, nor so on EKS Auto Mode"
            yield Finding("system", "failure", "Bottlerocket", effect, "use Amazon Linux 2023 or Debian")
        offered = self._read("sys/fs/cgroup/cgroup.controllers").split()
        missing = [name for name in REQUIRED if name not in offered]
        yield _finding(
            "cgroup v2",
            not missing,
            "failure" if self._config.backend == "firecracker" else "warning",
            f"lacks {', '.join(missing)}" if missing else " ".join(offered),
            "sandboxd.service cannot confine sandboxes",
            "boot with systemd.unified_cgroup_hierarchy=1",
        )

    def kvm(self) -> Iterator[Finding]:
        fix = 'use a metal host with virtualisation on in its firmware, or set backend = "bubblewrap"'
        # /dev/kvm also opens on machines that cannot run a Linux guest.
        if not {"vmx", "svm"} & set(self._read("proc/cpuinfo").split()):
            yield Finding("KVM", "failure", "the CPU has neither vmx nor svm", _NO_MICROVM, fix)
            return
        try:
            with (self._root / "dev/kvm").open("r+b", buffering=0) as kvm:
                os.close(fcntl.ioctl(kvm, _KVM_CREATE_VM, 0))
        except PermissionError:
            yield Finding("KVM", "note", "/dev/kvm is closed to this user", "it was not tried", "use sudo")
        except OSError as error:
            fix = "modprobe kvm_intel || modprobe kvm_amd"
            yield Finding("KVM", "failure", f"/dev/kvm: {error.strerror}", _NO_MICROVM, fix)
        else:
            yield Finding("KVM", "ok", "it makes a VM")
        tun = (self._root / "dev/net/tun").exists()
        yield _finding("taps", tun, "failure", "/dev/net/tun", _NO_MICROVM, "modprobe tun")

    def firecracker(self) -> Iterator[Finding]:
        config = self._config
        for name in (config.firecracker.binary, config.firecracker.jailer):
            if not which(name):
                yield Finding("Firecracker", "failure", f"{name} was not found", _NO_MICROVM, _SETUP)
                return
        try:
            binary = config.firecracker.binary
            version = firecracker_version(Path(which(binary) or binary), binary)
            if fault := known_fault(version, guest_kernel_version(config.kernel)):
                raise fault
        except HostError as error:
            fix = f"{_SETUP}, or {error.hint}"
            yield Finding("Firecracker", "failure", error.message, "sandboxd will not start", fix)
        else:
            caveat = untested(version)
            yield _finding("Firecracker", not caveat, "note", version, caveat or "", "sandboxctl selftest")
            yield self._upstream_support(version)
        yield _exists("guest kernel", config.kernel, "failure", _NO_MICROVM, _INSTALL_GUEST)

    def _upstream_support(self, version: str) -> Finding:
        cpu = " ".join(
            re.findall(r"^(?:vendor_id|cpu family|model)\s*: (\w+)", self._read("proc/cpuinfo"), re.M)[:3]
        )
        if unsupported := unsupported_host(version, self._release, cpu):
            found, fix = f"Firecracker {version} on {unsupported[0]}", f"install {unsupported[1]} or later"
            return Finding("upstream support", "warning", found, "guests may crash", fix)
        tested = numbers(self._release)[:2] in UPSTREAM_KERNELS
        kernels = " or ".join(f"{major}.{minor}" for major, minor in UPSTREAM_KERNELS)
        effect, fix = "Firecracker's makers do not test on it", f"prefer Linux {kernels}"
        return _finding("upstream support", tested, "note", f"Linux {self._release}", effect, fix)

    def guest_files(self) -> Iterator[Finding]:
        yield _exists("guest agent", self._config.agent, "failure", "no sandbox can run", _SETUP)
        for name, recipe in self._config.templates.items():
            if recipe.rootfs:
                fix = _INSTALL_GUEST if name == "python" else "correct its rootfs"
                yield _exists(f"template {name}", Path(recipe.rootfs), "warning", "it cannot be built", fix)

    def probes(self) -> Finding:
        effect = "`timing` and `why` are partial"
        find = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('bcc'))"
        python = self._root / "usr/bin/python3"
        if not python.exists() or subprocess.run([python, "-I", "-c", find], check=False).returncode:
            fix = self._install("python3-bpfcc", "python3-bcc")
            return Finding("probes", "warning", "BCC is not installed", effect, fix)
        headers = (f"lib/modules/{self._release}/build", "sys/kernel/kheaders.tar.xz")
        if not any((self._root / path).exists() for path in headers):
            fix = self._install(f"linux-headers-{self._release}", f"'kernel-devel-uname-r = {self._release}'")
            return Finding("probes", "warning", "the kernel's headers are missing", effect, fix)
        return Finding("probes", "ok", "BCC and the kernel's headers are installed")

    def store(self) -> Iterator[Finding]:
        store = self._config.store.resolve()
        mounts = [line.split() for line in self._read("proc/self/mounts").splitlines()]
        if not (above := [mount for mount in mounts if store.is_relative_to(mount[1])]):
            return
        _, point, kind, options, *_ = max(reversed(above), key=lambda mount: len(mount[1]))
        if barred := {"nodev", "noexec"} & set(options.split(",")):
            fix = f"mount -o remount,dev,exec {point}, or move `store`"
            yield Finding("store", "failure", f"{point} is {', '.join(sorted(barred))}", "no jail works", fix)
        else:
            effect = "disks are copied in full for each fork and pause"
            reflinks = kind in ("xfs", "btrfs")
            yield _finding(
                "store", reflinks, "note", f"{kind} at {point}", effect, "put `store` on XFS or Btrfs"
            )

    def tuning(self) -> Iterator[Finding]:
        for check, path, off, effect in (
            ("KSM", "sys/kernel/mm/ksm/run", 2, "guests can probe each other's memory"),
            ("NUMA balancing", "proc/sys/kernel/numa_balancing", 0, "guests stall as pages move"),
        ):
            on = self._read(path) in ("1", "3")
            yield _setting(check, not on, "on" if on else "off", effect, path, off)
        swap = any("sandboxd-parked" not in line for line in self._read("proc/swaps").splitlines()[1:])
        effect = "parked sandboxes' memory goes to the host's own swap, and stays there until overwritten"
        fix = "swapoff --all, or encrypt the swap"
        yield _finding("swap", not swap, "warning", "on" if swap else "off", effect, fix)
        smt = self._read("sys/devices/system/cpu/smt/active") == "1"
        effect = "sandboxes on sibling threads can observe and slow each other"
        yield _finding("SMT", not smt, "note", "on" if smt else "off", effect, 'set placement = "core"')
        if numbers(self._release) >= (6, 0):  # from which moving a thread between cgroups is slow
            never = self._read("sys/module/kvm/parameters/nx_huge_pages") == "never"
            quick = never or "favordynmods" in self._read("proc/self/mounts")
            fix = "mount -o remount,favordynmods /sys/fs/cgroup"
            found = "quick" if quick else "cgroups lack favordynmods"
            yield _finding("VM creation", quick, "warning", found, "each restore waits on a lock", fix)
        arguments = self._read("proc/cmdline")
        loud = "console=tty" in arguments and not re.search(r"\b(quiet|loglevel=[0-3])\b", arguments)
        effect, fix = "kernel messages slow restores", "boot with quiet loglevel=1"
        yield _finding("host console", not loud, "note", "verbose" if loud else "quiet", effect, fix)
        if (period := self._read(path := "sys/module/kvm/parameters/min_timer_period_us")).isdigit():
            effect = "a guest's timers can keep a host CPU busy"
            yield _setting("guest timers", int(period) >= 200, f"{period} us apart", effect, path, 200)
        polling = self._read(path := "sys/module/kvm/parameters/halt_poll_ns")
        if polling.isdigit() and self._config.host.halt_poll_ns is None:
            usual, effect = int(polling) <= _DEFAULT_HALT_POLL_NS, "idle guests keep host CPUs busy"
            yield _setting("halt polling", usual, f"{polling} ns", effect, path, _DEFAULT_HALT_POLL_NS)
        mounts = len(self._read("proc/self/mounts").splitlines())
        effect, fix = "the jailer copies them all at each restore", "unmount what is unused; see `findmnt`"
        yield _finding("mounts", mounts <= _MANY_MOUNTS, "warning", str(mounts), effect, fix)
        yield from self._tables()

    def _tables(self) -> Iterator[Finding]:
        density = self._config.density or 16 * (os.cpu_count() or 1)
        if density == "auto":
            density = self._config.auto_density.ceiling or 64 * (os.cpu_count() or 1)
        for check, path, needed in (
            ("neighbour table", "proc/sys/net/ipv4/neigh/default/gc_thresh3", 4 * density),
            ("connection table", "proc/sys/net/netfilter/nf_conntrack_max", _CONNECTIONS_EACH * density),
        ):
            if self._config.network.enabled and (size := self._read(path)):
                effect = f"with network in {density} sandboxes, packets are dropped"
                yield _setting(check, int(size) >= needed, f"{size} entries", effect, path, needed)

    def programs(self) -> Iterator[Finding]:
        needs: list[tuple[str, str, Level, str]] = []
        if self._config.backend == "bubblewrap":
            needs.append(("bwrap", "bubblewrap", "failure", "no sandbox can run"))
        else:
            needs.append(("mke2fs", "e2fsprogs", "failure", "no template can be built"))
            needs.append(("nft", "nftables", "note", "sandboxes cannot have network"))
        for program, package, level, effect in needs:
            path = which(program)
            yield _finding(program, bool(path), level, path or "not found", effect, self._install(package))
