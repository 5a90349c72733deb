"""The probe process: compiles the probes with BCC and keeps them attached while the daemon wants them.

It runs under the system's Python, 3.9 or later, and needs only bcc. Its stdin is a packet socket to the
daemon, with one JSON object in each packet:

    it says     {"version": 1, "maps": {NAME: VALUE_SIZE}} with the maps' descriptors, or {"error": TEXT}
    it is told  {"attach": BOOL}, and answers {"attached": BOOL}; or {"slots": CGROUP_PATH}

It ends when the socket closes, and the kernel then drops the probes.
"""

from __future__ import annotations

import json
import os
import socket
import sys
from ctypes import sizeof
from pathlib import Path
from typing import Any

VERSION = 1
# BCC rewrites map calls only in its main file, so these are joined and not included.
SOURCES = ("layout.h", "histograms.c", "states.c", "culprits.c", "kvm.c", "sched.c", "limiter.c")
MAPS = ("ids", "vcpus", "vmms", "vcpu_latency", "cpu_latency")
TRACEPOINTS = (
    "sched:sched_switch",
    "sched:sched_wakeup",
    "kvm:kvm_exit",
    "kvm:kvm_entry",
    "kvm:kvm_async_pf_not_present",
    "kvm:kvm_async_pf_ready",
    "filemap:mm_filemap_add_to_page_cache",
)
_ARMS_A_TIMER = "__x64_sys_timerfd_settime"
_HOST_PID_NAMESPACE = 0xEFFFFFFC


class Unavailable(Exception):
    """The cause, and after a semicolon its fix."""


def source() -> str:
    folder = Path(__file__).parent
    return "".join((folder / name).read_text() for name in SOURCES)


def compile_probes(rows: int, cpus: int, daemon: int) -> Any:
    try:
        import bcc
    except ImportError:
        raise Unavailable("BCC is not installed; install python3-bpfcc or python3-bcc") from None
    if not hasattr(bcc, "BPF"):
        raise Unavailable("the module bcc is not BCC; remove PyPI's bcc and install the distribution's")
    if os.geteuid():
        raise Unavailable("the probes need root; run sandboxd as root")
    if os.stat("/proc/self/ns/pid").st_ino != _HOST_PID_NAMESPACE:
        raise Unavailable("the probes see the host's thread ids; run sandboxd in the host's PID namespace")
    for name in TRACEPOINTS:
        if not bcc.BPF.tracepoint_exists(*name.split(":")):
            raise Unavailable(f"the tracepoint {name} is missing; load kvm, and mount tracefs and debugfs")

    class Probes(bcc.BPF):  # type: ignore[misc]
        def _trace_autoload(self) -> None:
            """BCC would attach everything at once."""

    flags = [f"-DROWS={rows}", f"-DCPUS={cpus}", f"-DDAEMON_PID={daemon}"]
    try:
        return Probes(text=source(), cflags=flags)
    except Exception:
        release = os.uname().release
        if not any(map(os.path.exists, (f"/lib/modules/{release}/build", "/sys/kernel/kheaders.tar.xz"))):
            raise Unavailable(f"the kernel's headers are missing; install those of {release}") from None
        raise Unavailable("BCC cannot build the probes; the journal has its messages") from None


def attach(probes: Any) -> None:
    for name in TRACEPOINTS:
        probes.attach_tracepoint(tp=name, fn_name="tracepoint__" + name.replace(":", "__"))
    try:
        probes.attach_kprobe(event=_ARMS_A_TIMER, fn_name="syscall__timerfd_settime")
    except Exception as error:  # a kernel may refuse kprobes, and the rest is worth having
        print(f"rate limiters' stalls will count as guest_idle: {error}", file=sys.stderr)


def detach(probes: Any) -> None:
    for name in TRACEPOINTS:
        probes.detach_tracepoint(tp=name)
    if probes.num_open_kprobes():
        probes.detach_kprobe(event=_ARMS_A_TIMER)


def serve(daemon: socket.socket, probes: Any) -> None:
    tables = [probes[name] for name in MAPS]
    hello = {"version": VERSION, "maps": {name: sizeof(probes[name].Leaf) for name in MAPS}}
    socket.send_fds(daemon, [json.dumps(hello).encode()], [table.map_fd for table in tables])
    attached = False
    while packet := daemon.recv(8192):
        request = json.loads(packet)
        if "slots" in request:
            probes["slots"][0] = request["slots"]
            continue
        if request["attach"] != attached:
            (attach if request["attach"] else detach)(probes)
        attached = request["attach"]
        daemon.send(json.dumps({"attached": attached}).encode())


def main() -> int:
    daemon = socket.socket(fileno=0)
    # The compiler takes seconds, and requests come first.
    os.nice(10)
    try:
        serve(daemon, compile_probes(*map(int, sys.argv[1:])))
    except ConnectionError:
        pass
    except Exception as error:  # BCC raises nothing more specific
        cause = str(error) if isinstance(error, Unavailable) else f"the kernel refused the probes: {error}"
        daemon.send(json.dumps({"error": cause[:1000]}).encode())
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
