"""The QEMU process behind the test host, and the record of it."""

import contextlib
import hashlib
import json
import os
import secrets
import select
import shutil
import signal
import socket
from dataclasses import asdict, dataclass
from pathlib import Path

from .cache import cached, digest
from .errors import ToolError
from .paths import STATE
from .programs import run
from .shape import Shape

#: Each test host's folder. The second is for tests of a fleet: a cable joins its eth1 to the first's.
FIRST, SECOND = STATE, STATE.with_name("second-testhost")
RECORD, PIDFILE, CONSOLE = "machine.json", "qemu.pid", "console.log"
API_PORT = 7070
STORE_BYTES = 64 << 30

# With other CPU models or without the first three kernel settings, nested guests die of triple faults.
EMULATED_CPU = "EPYC,+svm,+npt"
# Linux sees AMD's SMT siblings only through topoext, which the emulator offers only when forced.
# Forcing covers all of the model's features, so those that it really lacks are turned off.
FORCE_TOPOEXT = ",x-force-features=on,-fxsr-opt,-misalignsse,-nrip-save,-osvw,-xsavec"
KERNEL_ARGUMENTS = (
    "mitigations=off numa_balancing=disable transparent_hugepage=never "
    # Linux distrusts the TSC of two sockets, and would read an emulated HPET for every timestamp.
    "tsc=reliable "
    # Each of these costs far more when emulated, and sandboxd uses none.
    "init_on_alloc=0 audit=0 apparmor=0 "
    # The cloud kernel has NVMe and ext4 built in, so it needs no initramfs.
    "root=/dev/nvme0n1 rootwait rw "
    "console=ttyS0 quiet net.ifnames=0 cryptomgr.notests no_timer_check"
)


@dataclass(frozen=True)
class Machine:
    image: str
    shape: Shape
    accelerated: bool
    ssh_port: int
    api_port: int
    token: str
    folder: Path = FIRST

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.api_port}"

    @property
    def run_code_token(self) -> str:
        return hashlib.sha256(self.token.encode()).hexdigest()[:48]

    @property
    def docker_token(self) -> str:
        return hashlib.sha256(b"docker" + self.token.encode()).hexdigest()[:48]

    def variables(self) -> dict[str, str]:
        """What points each kind of client at it."""
        return {
            "SANDBOXD_URL": self.url,
            "SANDBOXD_TOKEN": self.token,
            "SANDBOX_FUSION_URL": f"{self.url}/run_code?token={self.run_code_token}",
            "E2B_API_URL": self.url,
            "E2B_SANDBOX_URL": self.url,
            "E2B_API_KEY": f"e2b_{self.token}",
            "DOCKER_HOST": f"tcp://127.0.0.1:{self.api_port}/docker/{self.docker_token}",
        }

    def __str__(self) -> str:
        return f"{self.shape}, {'hardware-accelerated' if self.accelerated else 'emulated'}"


def can_nest(root: Path = Path("/")) -> bool:
    """/dev/kvm alone proves nothing: it also opens on machines that cannot run a Linux guest."""
    flags = (root / "proc/cpuinfo").read_text().split()
    for flag, module in (("vmx", "kvm_intel"), ("svm", "kvm_amd")):
        nested = root / "sys/module" / module / "parameters/nested"
        if flag in flags and nested.exists() and nested.read_text().strip() in ("Y", "1"):
            return os.access(root / "dev/kvm", os.R_OK | os.W_OK)
    return False


def live_pid(pidfile: Path) -> int | None:
    """QEMU's recorded pid, unless it has ended or the number now names another process."""
    try:
        pid = int(pidfile.read_text())
        arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
    except (OSError, ValueError):
        return None
    return pid if b"-pidfile" in arguments and bytes(pidfile) in arguments else None


def recorded(folder: Path = FIRST) -> Machine | None:
    """The machine that was started and not taken down. Its QEMU may have died since."""
    try:
        fields = json.loads((folder / RECORD).read_text())
        return Machine(**{**fields, "shape": Shape(**fields["shape"]), "folder": folder})
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None


def _free_ports() -> tuple[int, int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def _cpu_arguments(shape: Shape, accelerated: bool) -> list[str]:
    if accelerated:
        return ["-accel", "kvm", "-cpu", "host,topoext=on"]
    return ["-accel", "tcg,thread=multi", "-cpu", EMULATED_CPU + (FORCE_TOPOEXT if shape.threads > 1 else "")]


def _qemu_fixes() -> Path:
    source = Path(__file__).with_name("qemu_fixes.c")

    def build(out: Path) -> None:
        flags = ("-shared", "-fPIC", "-Wall", "-Wextra", "-Werror")
        run("gcc", *flags, "-o", out / "fixes.so", source, doing=f"compile {source.name}")

    return cached("qemu-fixes", digest(source), "the fixes for QEMU", build) / "fixes.so"


def _cable_arguments(folder: Path) -> list[str]:
    server, mac = ("on", "52:54:00:00:03:01") if folder == FIRST else ("off", "52:54:00:00:03:02")
    return [
        *("-netdev", f"stream,id=cable,server={server},addr.type=unix,addr.path={FIRST / 'cable'}"),
        *("-device", f"virtio-net-pci,netdev=cable,mac={mac},romfile="),
    ]


def _token(folder: Path) -> str:
    """The hosts of a fleet share their tokens."""
    if folder == FIRST:
        return secrets.token_hex(24)
    if not ((first := recorded()) and live_pid(FIRST / PIDFILE) and (FIRST / "cable").exists()):
        raise ToolError("there is no first test host to join; run `tools/testhost down`, and then `up`")
    return first.token


def start(image: Path, shape: Shape, accelerated: bool, folder: Path) -> Machine:
    """Replaces whatever ran before with a machine on clean disks."""
    token = _token(folder)
    stop(folder)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    root, store = folder / "root.qcow2", folder / "store.raw"
    backing = ("-b", str(image / "root.ext4"), "-F", "raw")
    run("qemu-img", "create", "-f", "qcow2", *backing, root, doing="make the test host's disk")
    with store.open("wb") as file:
        file.truncate(STORE_BYTES)
    # Copied, so that the host stays reachable when the cache is emptied.
    for name in ("id", "known_hosts"):
        shutil.copy(image / name, folder)

    machine = Machine(image.name, shape, accelerated, *_free_ports(), token, folder)
    forwards = (
        f"hostfwd=tcp:127.0.0.1:{machine.ssh_port}-:22,hostfwd=tcp:127.0.0.1:{machine.api_port}-:{API_PORT}"
    )
    # The disks are thrown away with the machine, so no flush need reach the real one.
    disposable = "cache=unsafe,discard=unmap"
    run(
        *("qemu-system-x86_64", "-machine", "q35", "-nodefaults", "-display", "none"),
        *_cpu_arguments(shape, accelerated),
        *shape.qemu_arguments(),
        *("-kernel", str(image / "vmlinuz"), "-append", KERNEL_ARGUMENTS),
        *("-drive", f"file={root},format=qcow2,if=none,id=root,{disposable}"),
        *("-device", "nvme,drive=root,serial=root"),
        *("-drive", f"file={store},format=raw,if=virtio,{disposable}"),
        *("-device", "virtio-rng-pci"),
        *("-netdev", f"user,id=net,restrict=on,ipv6=off,{forwards}"),
        *("-device", "virtio-net-pci,netdev=net,romfile="),
        *_cable_arguments(folder),
        *("-serial", f"file:{folder / CONSOLE}", "-pidfile", str(folder / PIDFILE), "-daemonize"),
        doing="start QEMU",
        env={"LD_PRELOAD": str(_qemu_fixes())},
    )
    draft = folder / f"{RECORD}.new"
    draft.write_text(json.dumps({key: value for key, value in asdict(machine).items() if key != "folder"}))
    draft.rename(folder / RECORD)
    return machine


def stop(folder: Path) -> None:
    """As a power cut would. The second test host ends with the first."""
    if folder == FIRST:
        stop(SECOND)
    if pid := live_pid(folder / PIDFILE):
        with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(pid)) as process:
            signal.pidfd_send_signal(process.fileno(), signal.SIGKILL)
            if not select.select([process], [], [], 60)[0]:
                raise ToolError(
                    f"QEMU (pid {pid}) outlived SIGKILL; see what it waits for in /proc/{pid}/stack"
                )
    # ssh removes its control socket at this same moment.
    shutil.rmtree(folder, ignore_errors=True)
