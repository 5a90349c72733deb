"""The probes' C, built natively and fed made-up events, and read back as the daemon reads it.

This covers the logic and Intel's codes. tests/host/test_probes.py covers the kernel.
"""

import ctypes
import mmap
import re
import runpy
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandboxd.trace import accounting
from sandboxd.trace.counters import SIZES, Counters
from sandboxd.trace.exit_reasons import exit_name

CHECKOUT = Path(__file__).parents[2]
MS = 1_000_000
ROWS = 8
DAEMON, VMM, VCPU, OTHER_VMM, OTHER_VCPU, HOG, JAILER = 50, 100, 101, 200, 201, 300, 400
PREEMPTED, SLEEPING, ON_DISK = 0x100, 1, 2
INTEL, AMD = 1, 2
FIELDS = "now cpu thread pid in_slots exit_reason isa info1 prev_pid prev_state next_pid target_cpu"


class Event(ctypes.Structure):
    _fields_ = [*((name, ctypes.c_uint64) for name in FIELDS.split()), ("name", ctypes.c_char * 16)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("probes") / "probes.so"
    flags = f"-O2 -Wall -Wextra -Werror -Wno-unknown-pragmas -DROWS={ROWS} -DCPUS=2 -DDAEMON_PID={DAEMON}"
    shim = CHECKOUT / "tests/support/bcc_shim.h"
    source = runpy.run_path(str(CHECKOUT / "bpf/loader.py"))["source"]()
    command = ["cc", *flags.split(), "-shared", "-fPIC", "-include", shim, "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(str(path))


def constant(library, name):
    return ctypes.c_uint64.in_dll(library, name).value


class Host:
    """Two CPUs and a leased sandbox, whose vCPU is asleep."""

    def __init__(self, library):
        self.library = library
        self.maps = {}
        for name in (*SIZES, "cpus"):
            size = constant(library, f"{name}_value_size") * constant(library, f"{name}_entries")
            memory = self.maps[name] = mmap.mmap(-1, size)
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            ctypes.c_void_p.in_dll(library, f"{name}_memory").value = address
        self.counters = Counters(self.maps, ROWS)
        self.start = self.now = 1000 * MS
        self.running = [0, 0]
        self.box = self.counters.track(VMM, [VCPU], self.now)
        self.box.lease()
        for cpu in (0, 1):
            self.switch(0, cpu=cpu)

    def fire(self, name, cpu=0, arguments=(), **fields):
        thread = self.running[cpu]
        facts = {"pid": thread, "name": b"task%d" % thread, "in_slots": thread == JAILER, **fields}
        event = Event(now=self.now, cpu=cpu, thread=thread, **facts)
        ctypes.memmove(ctypes.byref(Event.in_dll(self.library, "current")), bytes(event), len(bytes(event)))
        getattr(self.library, name)(ctypes.byref(event), *arguments)
        return self

    def after(self, milliseconds):
        self.now += round(milliseconds * MS)
        return self

    def wake(self, thread, cpu=0):
        return self.fire("sched_wakeup", pid=thread, target_cpu=cpu)

    def switch(self, thread, state=PREEMPTED, cpu=0):
        self.fire("sched_switch", cpu, prev_pid=self.running[cpu], prev_state=state, next_pid=thread)
        self.running[cpu] = thread
        return self

    def enter(self):
        return self.fire("kvm_entry")

    def exit(self, code, isa=INTEL, info=0):
        return self.fire("kvm_exit", exit_reason=code, isa=isa, info1=info)

    def arm_timer(self, milliseconds, every=0, thread=VMM):
        setting = (ctypes.c_uint64 * 4)(*divmod(every * MS, 1000 * MS), *divmod(milliseconds * MS, 1000 * MS))
        self.switch(thread).fire("syscall__timerfd_settime", arguments=(3, 0, setting))
        return self.switch(0, SLEEPING)

    def run_guest(self):
        return self.wake(VCPU).switch(VCPU).enter()

    def halt(self):
        return self.exit(12).switch(0, SLEEPING)

    def parts(self):
        """In milliseconds."""
        parts = accounting.probe_parts(self.box.read(self.now), (self.now - self.start) / 1e9, None)
        return {part: round(seconds * 1000, 3) for part, seconds in parts.items() if seconds > 1e-7}


@pytest.fixture
def host(library):
    return Host(library)


def test_the_daemon_knows_each_maps_size(library):
    assert {name: constant(library, f"{name}_value_size") for name in SIZES} == SIZES


@pytest.mark.parametrize(
    ("isa", "code", "info", "part", "name"),
    [
        (INTEL, 10, 0, "kvm_exit", "cpuid"),
        (INTEL, 0x8000_0021, 0, "kvm_exit", "invalid_state"),
        (INTEL, 48, 0, "page_fault/cpu", "ept_violation"),
        (INTEL, 12, 0, "guest_idle", "hlt"),
        (INTEL, 0, 0, "kvm_exit", "exception_nmi"),
        (INTEL, 0x78, 0, "kvm_exit", "vmx_0x78"),
        (AMD, 0x72, 0, "kvm_exit", "cpuid"),
        (AMD, 0x400, 4, "page_fault/cpu", "npf"),
        (AMD, 0x400, 13, "kvm_exit", "mmio"),
        (AMD, 0x78, 0, "guest_idle", "hlt"),
        (AMD, 0xA6, 0, "guest_idle", "idle_hlt"),
        (AMD, 12, 0, "kvm_exit", "svm_0xc"),
    ],
)
def test_exits_are_told_apart_by_vendor(host, isa, code, info, part, name):
    host.run_guest().after(5).exit(code, isa, info).after(2).enter()
    assert host.parts() == {"guest": 5, part: 2}
    assert list(host.box.histograms()[1]) == [name]


def test_a_halt_behind_a_rate_limiter_is_not_idleness(host):
    host.run_guest().halt().after(500).arm_timer(100).after(40)
    assert host.parts() == {"guest_idle": 500, "device_io/limit": 40}
    host.arm_timer(1200).after(10).arm_timer(100).after(1200)
    assert host.parts() == {"guest_idle": 510, "device_io/limit": 1240}
    host.arm_timer(100).run_guest().after(30).halt().after(90).run_guest()
    assert host.parts() == {"guest_idle": 530, "device_io/limit": 1310, "guest": 30}


def test_other_timers_are_no_rate_limit(host):
    host.run_guest().halt().arm_timer(100, every=100).arm_timer(100, thread=HOG).after(50)
    assert host.parts() == {"guest_idle": 50}


def test_preemption_inside_an_exit_is_counted_once(host):
    host.run_guest().exit(10).after(1).switch(HOG).after(30).switch(VCPU).after(2).enter()
    assert host.parts() == {"kvm_exit": 3, "run_queue/process": 30}
    for queue, exits in (host.box.histograms(), host.counters.cpu_histograms([0, 1])):
        assert queue.counts[14] == 1  # 16,384 to 32,767 microseconds
        assert (exits["cpuid"].counts[11], exits["cpuid"].seconds) == (1, 0.003)


def test_a_wait_is_shared_among_those_who_held_the_cpu(host):
    host.counters.track(OTHER_VMM, [OTHER_VCPU], host.now).lease()
    host.switch(HOG).after(500).wake(VCPU).after(20)
    for thread, held in ((OTHER_VCPU, 8), (DAEMON, 4), (JAILER, 2), (VMM, 1), (HOG + 1, 3)):
        host.switch(thread).after(held)
    host.switch(VCPU)
    assert host.parts() == {
        "guest_idle": 500,
        "run_queue/process": 23,
        "run_queue/sandbox": 8,
        "run_queue/daemon": 4,
        "run_queue/refill": 2,
        "run_queue/own_vmm": 1,
    }
    assert host.box.suspect() == (HOG, "task300")


def test_a_clone_counts_as_the_pool_until_it_is_leased(host):
    host.counters.track(OTHER_VMM, [OTHER_VCPU], host.now)
    host.run_guest().switch(OTHER_VCPU).after(7).switch(VCPU)
    assert host.parts() == {"run_queue/refill": 7}


def test_a_wait_shows_before_it_ends(host):
    host.run_guest().switch(HOG).after(40)
    assert host.parts() == {"run_queue": 40}


def test_a_halt_is_device_io_while_the_vmm_is_busy(host):
    host.run_guest().halt().after(10).wake(VMM, 1).after(1).switch(VMM, cpu=1).after(2)
    host.switch(0, ON_DISK, cpu=1).after(50)
    expected = {"guest_idle": 10, "device_io/queue": 1, "device_io/cpu": 2, "device_io/disk": 50}
    assert host.parts() == expected
    assert host.wake(VCPU).parts() == expected


def test_a_vmm_that_works_beside_its_guest_costs_it_nothing(host):
    host.run_guest().switch(VMM, cpu=1).after(10).switch(0, SLEEPING, cpu=1).halt().after(5)
    assert host.parts() == {"guest": 10, "guest_idle": 5}


def test_a_halt_is_a_page_fault_while_a_page_is_on_its_way(host):
    host.run_guest().exit(48).fire("kvm_async_pf_not_present").enter().halt().after(30)
    assert host.parts() == {"page_fault/disk": 30}
    host.wake(VCPU).switch(VCPU).fire("kvm_async_pf_ready").enter().halt().after(9)
    assert host.parts() == {"page_fault/disk": 30, "guest_idle": 9}


def test_reading_a_page_in_is_the_hosts_work_even_on_a_cpu(host):
    host.run_guest().exit(48).after(1).fire("mm_filemap_add_to_page_cache").after(4).enter()
    host.exit(10).fire("mm_filemap_add_to_page_cache").after(2)
    assert host.parts() == {"page_fault/cpu": 1, "page_fault/disk": 4, "kvm_exit": 2}


def test_a_page_that_never_arrives_earns_bounded_time(host):
    host.run_guest().exit(48).fire("kvm_async_pf_not_present").enter().halt().after(60_000)
    assert host.parts() == {"page_fault/disk": 2000, "guest_idle": 58_000}


def test_a_wake_up_that_comes_before_the_sleep_starts_no_wait(host):
    host.run_guest().exit(12).wake(VCPU).after(3).enter().after(4)
    assert host.parts() == {"guest_idle": 3, "guest": 4}


def test_storms_earn_no_time(host):
    host.run_guest()
    for code in (10, 48) * 50:
        host.exit(code).after(1).switch(VMM).after(1).switch(VCPU).enter()
        host.halt().wake(VCPU).after(1).switch(VCPU).enter()
    assert sum(host.parts().values()) == 300
    assert accounting.taken_by_host(host.parts()) == 0


def test_more_reasons_than_columns_lose_no_exit(host):
    host.run_guest()
    for code in range(100, 160):
        host.exit(code).after(1).enter()
    exits = host.box.histograms()[1]
    assert "other" in exits
    assert sum(sum(each.counts) for each in exits.values()) == 60


def test_the_costliest_exit_is_that_of_the_command(host):
    host.run_guest().exit(10).after(100).enter()
    before = host.box.copy_latency()
    host.exit(10).after(1).enter().exit(30).after(5).enter().exit(48).after(50).enter()
    assert host.box.costliest_exit(before) == "io_instruction"


def test_rows_run_out_and_come_back(host):
    others = [host.counters.track(1000 + 2 * i, [1001 + 2 * i], host.now) for i in range(ROWS - 1)]
    assert others[-1] is None
    others[0].release()
    # The kernel has given a dead sandbox's ids to a new one, before the old one is released.
    reborn = host.counters.track(VMM, [VCPU], host.now)
    host.box.release()
    host.box = reborn
    assert host.run_guest().after(3).parts() == {"guest": 3}


ACTIONS = st.one_of(
    st.tuples(st.just("wake"), st.sampled_from([VCPU, VMM])),
    st.tuples(st.just("switch"), st.sampled_from([0, VCPU, VMM, HOG]), st.sampled_from([0, 1, 2, 0x100])),
    st.tuples(st.just("exit"), st.sampled_from([10, 12, 48])),
    st.tuples(
        st.just("fire"), st.sampled_from(["kvm_entry", "kvm_async_pf_not_present", "kvm_async_pf_ready"])
    ),
)


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 3000)), max_size=40))
def test_any_events_account_for_all_time_once(library, steps):
    host = Host(library)
    before = host.box.read(host.now)
    for (action, *arguments), pause in steps:
        getattr(host, action)(*arguments).after(pause)
        reading = host.box.read(host.now)
        assert sum(reading[: accounting.PARTS]) == host.now - host.start
        # What the daemon made of an open stretch, the probes confirm when they close it.
        assert all(now >= earlier - 2 for now, earlier in zip(reading, before, strict=True))
        before = reading


@pytest.mark.parametrize(
    ("header", "prefix", "isa"), [("vmx", "EXIT_REASON", INTEL), ("svm", "SVM_EXIT", AMD)]
)
def test_exit_names_are_the_kernels(header, prefix, isa):
    macros = subprocess.run(
        ["cc", "-E", "-dM", "-"],
        input=f"#include <asm/{header}.h>",
        text=True,
        capture_output=True,
        check=True,
    ).stdout
    kernels = {int(code, 0): name.lower() for name, code in re.findall(rf"{prefix}_(\w+) (\d\w*)\n", macros)}
    ours = {code: exit_name(isa << 16 | code) for code in kernels}
    named = {code for code, name in ours.items() if not re.match(rf"{header}_0x|exception_\d|isa", name)}
    assert len(named) > 40
    assert {code: ours[code] for code in named} == {code: kernels[code] for code in named}
