"""Brings the test host to the point where it runs commands and has KVM."""

import time
from pathlib import Path

from . import machine, ssh
from .errors import ToolError, say
from .machine import Machine
from .shape import Shape

BOOT_SECONDS = 300
# 0xAE01 is KVM_CREATE_VM. The modules are loaded by udev, which may still be at work.
KVM_PROBE = """
systemctl is-system-running --wait || systemctl --failed
udevadm settle
grep -qwE 'vmx|svm' /proc/cpuinfo || { echo 'the CPU has neither vmx nor svm'; exit 1; }
python3 -IS -c 'import fcntl; fcntl.ioctl(open("/dev/kvm", "wb"), 0xAE01, 0)'
"""


def _boot(image: Path, shape: Shape, accelerated: bool, folder: Path) -> Machine:
    started = time.monotonic()
    host = machine.start(image, shape, accelerated, folder)
    say(f"booting the test host: {host}")
    try:
        ssh.connect(host, BOOT_SECONDS)
        ssh.script(host, KVM_PROBE, doing="use KVM")
    except BaseException:
        machine.stop(folder)
        raise
    say(f"booted in {time.monotonic() - started:.0f} s")
    return host


def _reason_to_replace(host: Machine, image: Path, shape: Shape) -> str | None:
    if host.shape != shape:
        return f"it has {host.shape}"
    if host.image != image.name:
        return "its image is out of date"
    try:
        ssh.script(host, "true", doing="run a command")
    except ToolError as error:
        return str(error).partition(";")[0]
    return None


def ensure_running(image: Path, shape: Shape, folder: Path) -> Machine:
    if host := machine.recorded(folder):
        reason = _reason_to_replace(host, image, shape)
        if reason is None:
            return host
        say(f"replacing the test host: {reason}")
    if machine.can_nest():
        try:
            return _boot(image, shape, accelerated=True, folder=folder)
        except ToolError as error:
            say(f"falling back to emulation: {str(error).partition(';')[0]}")
    return _boot(image, shape, accelerated=False, folder=folder)
