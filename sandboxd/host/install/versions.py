"""Firecracker releases, and pairs of one with a guest kernel, that are known not to work."""

import re
import subprocess
from pathlib import Path

from sandboxd.errors import HostError

#: What the host tests have passed with. The second is a build from source, made before 1.17.0 was released.
TESTED = ("1.12.1", "1.17.0-dev")
#: The host kernels on which upstream tests, of those that sandboxd runs on.
UPSTREAM_KERNELS = ((6, 1), (6, 18))
_GRANITE_RAPIDS = ("GenuineIntel 6 173", "GenuineIntel 6 174")


def firecracker_version(binary: Path, name: str) -> str:
    try:
        output = subprocess.run([binary, "--version"], capture_output=True, timeout=60, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(f"cannot run {name}: {error}", "install Firecracker's release for x86-64") from None
    if match := re.match(rb"Firecracker v(\S+)", output):
        return match[1].decode()
    raise HostError(f"{name} is not Firecracker", "correct firecracker.binary")


def guest_kernel_version(kernel: Path) -> str | None:
    """The version in the kernel folder's `config`. Searching `vmlinux` would read 50 MB at each start."""
    try:
        with (kernel / "config").open() as config:
            match = re.search(r"^# Linux/\S+ (\S+) Kernel", config.read(512), re.M)
    except (OSError, UnicodeError):
        return None
    return match[1] if match else None


def numbers(version: str) -> tuple[int, ...]:
    match = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, match[0].split("."))) if match else ()


def untested(firecracker: str) -> str | None:
    return (
        None if firecracker in TESTED else f"sandboxd's own tests have run only with {' and '.join(TESTED)}"
    )


def known_fault(firecracker: str, guest_kernel: str | None) -> HostError | None:
    version = numbers(firecracker)
    if version < (1, 12):
        return HostError(
            f"Firecracker {firecracker} is older than sandboxd supports", "install 1.12.1 or later"
        )
    if version[:3] in ((1, 16, 0), (1, 16, 1)):
        return HostError(
            f"Firecracker {firecracker} can leave vsock dead after a restore or a pause",
            "install another release",
        )
    if version < (1, 14) and guest_kernel and numbers(guest_kernel) >= (6, 17):
        return HostError(
            f"Firecracker {firecracker} corrupts vsock data with guest kernel {guest_kernel}",
            "install 1.14 or later, or use a guest kernel before 6.17",
        )
    return None


def unsupported_host(firecracker: str, host_kernel: str, cpu: str) -> tuple[str, str] | None:
    """What upstream does not support this release on, and the first release that it does."""
    version = numbers(firecracker)
    if numbers(host_kernel) >= (6, 18) and version < (1, 16):
        return f"Linux {host_kernel}", "1.16"
    if cpu in _GRANITE_RAPIDS and version < (1, 15):
        return "Granite Rapids, as in EC2's m8i", "1.15"
    return None
