"""Sandboxes start clean, stay on their NUMA node, and fork."""

import os
from contextlib import ExitStack

from sandboxd.client.sync import Sandbox
from sandboxd.host.jail import vcpu_threads
from sandboxd.model.units import format_cpu_list, format_duration
from sandboxd.selftest.trial import Trial, expect, says

# A create goes to the least loaded node, so a few that stay leased reach them all.
_CREATES_A_NODE = 4
# What the shell holds in memory when it is forked is what it prints in each copy.
_REMEMBER = 'kept=$(cat /proc/sys/kernel/random/uuid); echo "$kept" >/tmp/kept; read _; echo "$kept"'


def cycle_on_each_node(trial: Trial) -> str:
    status = trial.client.status()
    nodes = {node.id: node.cpus for node in trial.client.topology().usable()}
    unseen = {node.id for node in status.nodes}
    with trial.create() as box:
        says(box, "echo used >/tmp/mark")
    with ExitStack() as leased:
        for _ in range(_CREATES_A_NODE * len(unseen)):
            box = leased.enter_context(trial.create())
            left = says(box, "cat /tmp/mark 2>/dev/null; echo used >/tmp/mark")
            expect(not left, "a new sandbox has the file that another wrote")
            answer = says(box, ["python3", "-c", "print(6 * 7)"])
            expect(answer == "42", f"Python on node {box.info.node} printed {answer!r}, not 42")
            if status.placement != "unpinned":
                _expect_within(box, nodes[box.info.node])
            unseen.discard(box.info.node)
            if not unseen:
                break
    expect(not unseen, f"no sandbox started on node {format_cpu_list(unseen)}")
    return f"a clean sandbox ran Python on each of {len(status.nodes)}, placed as {status.placement!r}"


def _expect_within(box: Sandbox, cpus: frozenset[int]) -> None:
    allowed = {cpu for thread in vcpu_threads(box.info.pid) for cpu in os.sched_getaffinity(thread)}
    expect(
        allowed and allowed <= cpus,
        f"a sandbox of node {box.info.node} may run on CPUs {format_cpu_list(allowed)}",
    )


def fork(trial: Trial) -> str:
    with trial.create() as parent:
        job = parent.start(_REMEMBER, keep_stdin=True)
        kept = says(parent, "until [ -s /tmp/kept ]; do sleep 0.1; done; cat /tmp/kept")
        with parent.fork(2) as children:
            names = set()
            for box in (*children, parent):
                found = says(box, "cat /tmp/kept; echo changed >/tmp/kept")
                expect(found == kept, f"after a fork, a file has {found!r}, not {kept!r}")
                copy = box.command(job.id)
                copy.write_stdin(b"\n", close=True)
                expect(copy.wait().stdout.strip() == kept.encode(), "a forked process has lost its memory")
                names.add(says(box, "cat /proc/sys/kernel/hostname"))
            expect(len(names) == len(children) + 1, "a fork's children share a host name")
            pause = format_duration(children[0].info.stages["capture"])
    return f"two children kept their parent's files and processes; it stood still for {pause}"
