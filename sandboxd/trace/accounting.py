"""From counters to causes: pure functions. docs/tail-latency.md states the rules.

A part is a cause, or `cause/detail`. The parts of an operation add up to its duration.
"""

from collections.abc import Mapping, Sequence

from sandboxd.trace.kernel_stats import Stats, Tree

# As in bpf/layout.h. A reading is the vCPUs' nanoseconds in each of these, then their waits by culprit.
GUEST, QUEUE, EXIT, FAULT_CPU, FAULT_DISK, VMM_CPU, VMM_QUEUE, VMM_DISK, LIMITED, HALTED, PARTS = range(11)
_QUEUE_PARTS = (
    "run_queue/wakeup",
    "run_queue/sandbox",
    "run_queue/refill",
    "run_queue/daemon",
    "run_queue/process",
    "run_queue/own_vmm",
)

#: What a time-out does not count. A guest can cause the other parts at will.
_TAKEN = (
    "run_queue",
    "run_queue/sandbox",
    "run_queue/refill",
    "run_queue/daemon",
    "run_queue/process",
    "throttled",
    "page_fault/disk",
    "device_io/queue",
    "wake",
    "memory_pressure",
)
# Without probes, the most that a byte from swap may cost: a millisecond for a read of eight pages.
_SLOWEST_SWAP = 0.001 / (8 * 4096)
# The most that a fault on such a byte may cost, which only an emulator comes near.
_SLOWEST_FAULT = 0.0005 / 4096


def probe_parts(reading: Sequence[int], window: float, throttled: float | None) -> dict[str, float]:
    """Split `window` seconds by what the probes counted in it. `throttled` comes from the cgroup.

    Several vCPUs' busy times are added up, and scaled down together if they exceed the window.
    The guest was halted for the rest.
    """
    busy = sum(reading[:VMM_CPU]) / 1e9
    scale = (window / busy if busy > window else 1.0) / 1e9
    parts = {
        "guest": reading[GUEST] * scale,
        "kvm_exit": reading[EXIT] * scale,
        "page_fault/cpu": reading[FAULT_CPU] * scale,
        "page_fault/disk": reading[FAULT_DISK] * scale,
    }
    queue = reading[QUEUE]
    held = list(reading[PARTS:])
    if throttled is not None:
        stopped = min(queue, round(throttled * 1e9))
        parts["throttled"] = stopped * scale
        queue -= stopped
        # To the probes, a quota looks like a wait for a CPU that nobody holds.
        held[0] = max(0, held[0] - stopped)
    # A wait that is still going on has no culprit yet.
    known = sum(held)
    named = min(queue, known)
    for part, share in zip(_QUEUE_PARTS, held, strict=True):
        if share:
            parts[part] = named * share / known * scale
    parts["run_queue"] = (queue - named) * scale

    halted = sum(reading[VMM_CPU:PARTS])
    scale = min(1e-9, max(0.0, window - busy) / halted) if halted else 0.0
    parts["device_io/cpu"] = reading[VMM_CPU] * scale
    parts["device_io/queue"] = reading[VMM_QUEUE] * scale
    parts["device_io/disk"] = reading[VMM_DISK] * scale
    parts["device_io/limit"] = reading[LIMITED] * scale
    parts["guest_idle"] = reading[HALTED] * scale
    return parts


def fallback_parts(spent: Stats, window: float) -> dict[str, float]:
    """What schedstat and cgroups can tell of `window` seconds."""
    waited = spent.cpu_stall if spent.waited is None else spent.waited
    if waited is None:
        return {}
    busy = waited + (spent.ran or 0.0)
    scale = window / busy if busy > window else 1.0
    if spent.throttled is None:
        return {"run_queue": waited * scale}
    stopped = min(waited, spent.throttled)
    return {"run_queue": (waited - stopped) * scale, "throttled": stopped * scale}


def name_wake(parts: dict[str, float], read_back: int) -> None:
    """`read_back` bytes came from swap. Most were read ahead, and so came as faults without the disk."""
    most = parts["page_fault/disk"] + read_back * _SLOWEST_FAULT
    parts["wake"] = _take(parts, most, "page_fault/disk", "page_fault/cpu")


def estimate_wake(parts: dict[str, float], spent: Stats, window: float, read_back: int) -> None:
    """Without the probes: the time off CPUs and run queues, as far as `read_back` bytes could explain it."""
    blocked = window - (spent.ran or 0.0) - sum(parts.values())
    parts["wake"] = max(0.0, min(blocked, read_back * _SLOWEST_SWAP))


def name_shortage(parts: dict[str, float], window: float, stalled: float) -> None:
    """The kernel held the sandbox up for `stalled` seconds while the host was short, or while it woke."""
    if (stalled := stalled - parts.get("wake", 0.0)) > 0:
        unmeasured = min(stalled, max(0.0, window - sum(parts.values())))
        sources = ("page_fault/disk", "page_fault/cpu", "kvm_exit", "device_io/disk", "guest_idle")
        parts["memory_pressure"] = unmeasured + _take(parts, stalled - unmeasured, *sources)


def _take(parts: dict[str, float], seconds: float, *sources: str) -> float:
    taken = 0.0
    for source in sources:
        if source in parts:
            share = min(parts[source], seconds - taken)
            parts[source] -= share
            taken += share
    return taken


def used_by_others(before: Tree, now: Tree, cpus: int) -> float:
    """The CPU time of all else on the host, for each of the sandbox's `cpus`."""
    return max(0.0, now.host_busy - before.host_busy - (now.ran - before.ran)) / cpus


def estimate_waiting(before: Tree, now: Tree, window: float, vcpus: int, cpus: int) -> float:
    """What the host took of `window` seconds from a sandbox with neither vCPUs nor a cgroup.

    A process that has ended leaves its CPU time to its parent, but not its waiting. So all CPU time is taken
    to have waited at the rate of the living. They also wait for each other, which code can do at will, so
    that stands only as far as others used the CPUs, or a thread waited for longer than the sandbox ran.
    """
    if not (living := sum(ran for ran, _ in now.threads.values())):
        return 0.0
    ran = max(0.0, now.ran - before.ran)
    at_their_rate = ran * sum(waited for _, waited in now.threads.values()) / living
    longest = max(sum(times) - sum(before.threads.get(thread, ())) for thread, times in now.threads.items())
    not_its_own = max(used_by_others(before, now, cpus), longest - ran)
    return max(0.0, min(at_their_rate, not_its_own, window - ran / vcpus))


def add_dispatch(parts: dict[str, float], duration: float, window: float, guest_seconds: float) -> None:
    """Complete the parts of a command that was with the guest for `window` of its `duration`.

    By the guest's own clock it ran for `guest_seconds`. The rest of the window was transport, as far as
    the guest was halted: so a guest that lies can turn only its own idleness into `dispatch`.
    """
    transport = _take(parts, max(0.0, window - guest_seconds), "guest_idle", "device_io/cpu")
    parts["dispatch"] = duration - window + transport
    parts["unattributed"] = max(0.0, duration - sum(parts.values()))


def taken_by_host(parts: Mapping[str, float]) -> float:
    return sum(parts.get(part, 0.0) for part in _TAKEN) + _inside_wake(parts)


def taken_by_wake(parts: Mapping[str, float]) -> float:
    return parts.get("wake", 0.0) + _inside_wake(parts)


def _inside_wake(parts: Mapping[str, float]) -> float:
    """Each page that comes back also costs exits and interrupts, which look like the guest's own work."""
    return min(parts.get("wake", 0.0), parts.get("guest", 0.0) + parts.get("kvm_exit", 0.0))


def cause_of(part: str) -> str:
    return part.partition("/")[0]


def by_cause(parts: Mapping[str, float]) -> dict[str, float]:
    causes: dict[str, float] = {}
    for part, seconds in parts.items():
        cause = part.partition("/")[0]
        causes[cause] = causes.get(cause, 0.0) + seconds
    return causes
