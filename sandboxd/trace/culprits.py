"""Each part of an operation's time in an operator's words: which side caused it, who, and what helps."""

from collections.abc import Mapping
from typing import NamedTuple

from sandboxd.model.diagnosis import Side


class Culprit(NamedTuple):
    side: Side
    name: str
    advice: str


_LOWER_DENSITY = "lower `density`; `labsweep run` finds the value that this host can take"
_OWN_IO = "have the workload read and write less, or raise the template's `memory` so that it caches more"

_CULPRITS = {
    "run_queue/sandbox": Culprit("host", "other sandboxes", _LOWER_DENSITY),
    "run_queue/refill": Culprit(
        "host", "pool refill", "lower `pool.refill_concurrency` or `pool.size`, or `density` to leave it room"
    ),
    "run_queue/daemon": Culprit("host", "the daemon", "give it CPUs of its own with `host.reserved_cpus`"),
    "run_queue/process": Culprit(
        "host", "a host process", "stop it, or confine it to the CPUs of `host.reserved_cpus`"
    ),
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
    "kvm_exit": Culprit(
        "workload", "the guest's exits", "look for the code that makes them; `sandboxctl trace` counts them"
    ),
    "device_io/disk": Culprit(
        "host", "the host's disk", "move `store` to a faster disk, lift its I/O limits, or lower `density`"
    ),
    "device_io/queue": Culprit("host", "a VMM that waited for a CPU", _LOWER_DENSITY),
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
    "admission": Culprit(
        "host", "a full host", "raise `density` if `labsweep` allows, or ask for fewer sandboxes at once"
    ),
    "pool/hit": Culprit("host", "a pooled clone that was slow to answer", _LOWER_DENSITY),
    "pool/fork": Culprit("host", "restoring a fork's children", "raise `pool.refill_concurrency`"),
    "capture": Culprit(
        "workload", "saving a fork's parent", "have the parent hold less in memory and on its disk"
    ),
    "pool": Culprit("host", "an empty pool", "raise `pool.size` or `pool.refill_concurrency`"),
}
_UNKNOWN = Culprit(
    "unknown", "not measured", "only the probes can tell; `sandboxctl status` says why they were off"
)


def culprit_of(part: str, process: str = "", exit_reason: str = "") -> Culprit:
    culprit = _CULPRITS.get(part, _UNKNOWN)
    if part == "run_queue/process" and process:
        return culprit._replace(name=f"the host process {process}")
    if part == "kvm_exit" and exit_reason:
        return culprit._replace(name=f"the guest's {exit_reason} exits")
    return culprit


_HOST_PARTS = frozenset(part for part, culprit in _CULPRITS.items() if culprit.side == "host")


def host_parts(parts: Mapping[str, float]) -> dict[str, float]:
    return {part: seconds for part, seconds in parts.items() if part in _HOST_PARTS}
