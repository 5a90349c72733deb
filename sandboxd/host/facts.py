"""What kind of machine this is: to name beside measurements, and for what a snapshot depends on."""

import os
from functools import cache
from itertools import takewhile

import psutil

from sandboxd.host.files import read_or_empty
from sandboxd.model.status import HostInfo


@cache
def cpu_facts() -> dict[str, str]:
    """The first CPU's entry in /proc/cpuinfo."""
    with open("/proc/cpuinfo") as cpuinfo:
        entries = [line.partition(":") for line in takewhile(str.strip, cpuinfo)]
    return {key.strip(): value.strip() for key, _, value in entries}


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
    vendor = read_or_empty("/sys/class/dmi/id/sys_vendor")
    clocks = read_or_empty("/sys/devices/system/clocksource/clocksource0/available_clocksource")
    return "emulated" if vendor == "QEMU" and "kvm-clock" not in clocks else "virtual"
