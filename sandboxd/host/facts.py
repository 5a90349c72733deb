"""What kind of machine this is: for provenance, and for what a snapshot depends on."""

import os
from functools import cache

import psutil

from sandboxd.model.status import HostInfo


@cache
def cpu_facts() -> dict[str, str]:
    """The first CPU's entry in /proc/cpuinfo."""
    facts = {}
    with open("/proc/cpuinfo") as cpuinfo:
        for line in cpuinfo:
            if not line.strip():
                break
            key, _, value = line.partition(":")
            facts[key.strip()] = value.strip()
    return facts


@cache
def host_info() -> HostInfo:
    return HostInfo(
        hostname=os.uname().nodename,
        kernel=os.uname().release,
        cpu_model=cpu_facts().get("model name", os.uname().machine),
        cpus=psutil.cpu_count() or 1,
        memory=psutil.virtual_memory().total,
        virtualisation=_virtualisation(),
    )


def _virtualisation() -> str:
    if "hypervisor" not in cpu_facts().get("flags", "").split():
        return "metal"
    # QEMU's firmware tables with no paravirtual clock: nothing accelerates this machine.
    vendor = _read("/sys/class/dmi/id/sys_vendor")
    clocks = _read("/sys/devices/system/clocksource/clocksource0/available_clocksource")
    return "emulated" if vendor == "QEMU" and "kvm-clock" not in clocks else "virtual"


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""
