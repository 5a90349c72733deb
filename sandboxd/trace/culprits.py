"""Each part of an operation's time in an operator's words: which side caused it, who, and what helps."""

from collections.abc import Mapping
from typing import NamedTuple

from sandboxd.model.diagnosis import Side
from sandboxd.trace.processes import KERNEL, HostProcess


class Culprit(NamedTuple):
    side: Side
    name: str
    advice: str


_LOWER_DENSITY = "lower `density`; `labsweep run` finds the value that this host can take"
_MORE_MEMORY = "lower `host.memory_overcommit` or `density`, or add hosts"
_OWN_IO = "have the workload read and write less, or raise the template's `memory` so that it caches more"
_PREFETCH = "build it ahead with `sandboxctl template prefetch`"
_CONFINE = "confine the host's own work to the CPUs of `host.reserved_cpus`"
_FIRECRACKER_THREADS = ("fc_", "firecracker")

_CULPRITS = {
    "run_queue/sandbox": Culprit("host", "other sandboxes", _LOWER_DENSITY),
    "run_queue/refill": Culprit(
        "host", "pool refill", "lower `pool.refill_concurrency` or `pool.size`, or `density` to leave it room"
    ),
    "run_queue/daemon": Culprit("host", "the daemon", "give it CPUs of its own with `host.reserved_cpus`"),
    "run_queue/process": Culprit("host", "a host process", _CONFINE),
    "run_queue/wakeup": Culprit(
        "host", "idle CPUs that were slow to wake", "raise `host.halt_poll_ns`, or limit the CPUs' C-states"
    ),
    "run_queue/own_vmm": Culprit("workload", "the sandbox's own VMM", _OWN_IO),
    "run_queue": Culprit("host", "whatever else ran on its CPUs", _LOWER_DENSITY),
    "throttled": Culprit("host", "the CPU quota", "raise `limits.cpu_quota`, or set it to 0"),
    "page_fault/disk": Culprit(
        "host",
        "snapshot pages read back from disk",
        "leave the page cache more memory: lower `host.memory_overcommit` or `density`",
    ),
    "page_fault/cpu": Culprit(
        "workload", "memory touched for the first time", "touch it ahead, in the template's `prefault`"
    ),
    "wake": Culprit(
        "host",
        "a parked sandbox's memory, read back from disk",
        "raise `leases.park_after`, lower `density` if memory is tight, or move `store` to a faster disk",
    ),
    "memory_pressure": Culprit("host", "the kernel, short of memory", _MORE_MEMORY),
    "memory_pressure/turn": Culprit("host", "commands that waited for free memory", _MORE_MEMORY),
    "memory_pressure/create": Culprit("host", "creates that waited for free memory", _MORE_MEMORY),
    "kvm_exit": Culprit(
        "workload", "the guest's exits", "look for the code that makes them; `sandboxctl trace` counts them"
    ),
    "device_io/disk": Culprit(
        "host", "the host's disk", "move `store` to a faster disk, lift its I/O limits, or lower `density`"
    ),
    "device_io/queue": Culprit("host", "a VMM that waited for a CPU", _LOWER_DENSITY),
    "device_io/limit": Culprit(
        "host",
        "the sandbox's disk or network rate limit",
        "raise `limits.disk_bandwidth`, `limits.disk_iops` or `limits.network_bandwidth`",
    ),
    "device_io/cpu": Culprit("workload", "the guest's own I/O", _OWN_IO),
    "guest": Culprit(
        "workload", "the code computes more", "profile the workload; if it is parallel, raise `vcpus`"
    ),
    "guest_idle": Culprit(
        "workload", "the code sleeps or waits", "look for sleeps, retries and reads that block"
    ),
    "dispatch": Culprit(
        "host",
        "the daemon and its transport",
        "give it CPUs of its own with `host.reserved_cpus`, or pass less input and output",
    ),
    "dispatch/gate": Culprit(
        "host",
        "other commands ahead at the gate",
        "raise `gate.per_cpu` if CPUs are idle, or lower `density`",
    ),
    "backlog": Culprit(
        "host",
        "other /run_code programs ahead in line",
        "raise `run_code.concurrency` if CPUs are idle; otherwise add hosts, or send fewer requests at once",
    ),
    "compile": Culprit(
        "workload", "the compile step that its cases share", "make the source quicker to compile"
    ),
    "template": Culprit(
        "host", "finding the template in the cache", "move `store` to a faster disk, or give it a `pool`"
    ),
    "pull": Culprit("host", "pulling the template's image", f"{_PREFETCH}, or keep a registry nearby"),
    "convert": Culprit(
        "host", "converting the image's layers", f"{_PREFETCH}, or build your images on a shared base"
    ),
    "build": Culprit(
        "host", "the template's build", f"{_PREFETCH}, and raise `images.cache_size` if it was built before"
    ),
    "build/queue": Culprit(
        "host", "other templates' builds", f"{_PREFETCH}, or raise `images.build_concurrency`"
    ),
    "build/boot": Culprit(
        "host", "booting the first guest of its size", "use fewer sizes, or raise `images.cache_size`"
    ),
    "network": Culprit("host", "connecting the network", "ask for a network only where the code needs one"),
    "admission": Culprit(
        "host", "a full host", "raise `density` if `labsweep` allows, or ask for fewer sandboxes at once"
    ),
    "pool/hit": Culprit("host", "a pooled clone that was slow to answer", _LOWER_DENSITY),
    "pool/fork": Culprit("host", "restoring a fork's children", "raise `pool.refill_concurrency`"),
    "pool/saved": Culprit(
        "host",
        "restoring a checkpoint or a paused sandbox",
        "move `store` to a faster disk, or lower `density`",
    ),
    "capture": Culprit(
        "workload", "saving a fork's parent", "have the parent hold less in memory and on its disk"
    ),
    "pool": Culprit("host", "an empty pool", "raise `pool.size` or `pool.refill_concurrency`"),
}
_UNKNOWN = Culprit(
    "unknown", "not measured", "only the probes can tell; `sandboxctl status` says why they were off"
)


def culprit_of(part: str, process: HostProcess | None = None, exit_reason: str = "") -> Culprit:
    culprit = _CULPRITS.get(part, _UNKNOWN)
    if part == "run_queue/process" and process and process.name:
        return _process_culprit(process)
    if part == "kvm_exit" and exit_reason:
        return culprit._replace(name=f"the guest's {exit_reason} exits")
    return culprit


def _process_culprit(process: HostProcess) -> Culprit:
    """Only what can be found, and can be stopped, gets the advice to stop it."""
    name, pid, owner = process
    if owner == KERNEL:
        advice = "if it is kswapd or kcompactd, lower `host.memory_overcommit`; otherwise lower `density`"
        return Culprit("host", f"the kernel's thread {name} (pid {pid})", advice)
    if pid:
        advice = "stop it, or confine it to the CPUs of `host.reserved_cpus`"
        return Culprit("host", f"the host process {name} (pid {pid}, {owner})", advice)
    if name.startswith(_FIRECRACKER_THREADS):
        advice = "lower `density` to leave teardown room, and run no VMs here but sandboxd's"
        return Culprit("host", "a microVM that has ended", advice)
    return Culprit("host", f"the host process {name}", f"it has ended; {_CONFINE}")


_HOST_PARTS = frozenset(part for part, culprit in _CULPRITS.items() if culprit.side == "host")


def host_parts(parts: Mapping[str, float]) -> dict[str, float]:
    return {part: seconds for part, seconds in parts.items() if part in _HOST_PARTS}
