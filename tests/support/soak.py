"""What the soak's parts share. `make test` runs them at scale 1, and `make soak` at 50."""

import os
import secrets

from sandboxd.workers import WORKER_VARIABLE
from tests.support.testhost import HOLDER
from tests.support.waiting import wait_for, wait_for_full_pool

SCALE = int(os.environ.get("SOAK_SCALE", "1"))


def rollout(box, turns=1):
    """Fails on a used sandbox, another's output, and a command that ran twice or not at all."""
    expected = ""
    for _ in range(turns):
        word = secrets.token_hex(8)
        result = box.exec(f"echo {word} >>turns; while read line; do echo $line; done <turns", timeout=60)
        expected += f"{word}\n"
        assert (result.exit_code, result.stdout.decode()) == (0, expected), result


def list_workers(main):
    """Shell text that prints the pids of that daemon's workers."""
    return f"for p in $(pgrep -P {main}); do ! grep -qs {WORKER_VARIABLE} /proc/$p/environ || echo $p; done"


def census(daemon):
    """What the daemon holds once it is at rest with a full pool."""
    own, holder = daemon.pids()
    helpers = (
        "-e --spawner -e --worker -e sandboxd.templates.layers.program -e sandboxd.host.net.proxy.server"
    )
    script = f"""
    launchers=$(echo {holder} $(pgrep -P {holder} -f -- '--worker$'))
    ours=$(echo {own} $({list_workers(own)}) $launchers)
    echo processes $(pgrep -a -P $(echo $launchers | tr ' ' ,) | grep -c -v {helpers})
    echo jails $(ls -d {daemon.store}/jails/*/* {daemon.store}/jails/.worker*/*/* 2>/dev/null | wc -l)
    # A slot's cgroup files are opened once, at its first use, which for an inherited slot may come late.
    echo descriptors $(for pid in $ours; do ls -l /proc/$pid/fd; done |
        awk '$NF !~ "/slot[0-9]+/" || seen[$NF]++' | wc -l)
    echo namespaces $(for pid in $launchers; do ls -l /proc/$pid/fd; done | grep -c net:)
    echo mounts $(cat /proc/{holder}/mountinfo | wc -l)
    echo disk_kib $(du -sk --exclude=history --exclude=jails {daemon.store} | cut -f1)
    statuses=$(printf '/proc/%s/status ' $ours)
    echo memory_kib $(awk '/RssAnon/ {{n+=$2}} END {{print n}}' $statuses)
    grep -q sandboxd-holder /proc/{holder}/cgroup && grep descendants {HOLDER}/cgroup.stat || true
    """

    def at_rest():
        wait_for_full_pool(client)
        if (status := client.status()).probes.state == "starting":  # their maps are descriptors too
            return None
        seen = {name: int(value) for name, value in map(str.split, daemon.run(script).splitlines())}
        if hasattr(daemon, "count_guests"):  # they are not processes
            seen["processes"] = daemon.count_guests()
        pooled = sum(node.pooled for node in status.nodes)
        seen["slots"] = sum(node.slots for node in status.nodes)
        return not status.leased and seen["processes"] == seen["jails"] == pooled and seen

    with daemon.client() as client:
        return wait_for(at_rest, "every process and jail but the pool's to go", step=0.3)


def assert_level(before, after, more_slots=16, more_memory_kib=8192):
    print(f"\nbefore {before}\nafter  {after}")
    # Slots are kept for reuse, and a higher peak makes more. Each is a cgroup, a namespace and a few files.
    slots = max(0, after["slots"] - before["slots"])
    assert slots <= more_slots
    slack = {
        "descriptors": 8 * slots + 8,
        "namespaces": slots,
        "nr_descendants": slots,
        "disk_kib": 1024,
        "memory_kib": more_memory_kib,
        "slots": slots,
    }
    grown = {
        name: value - before[name]
        for name, value in after.items()
        if value > before[name] + slack.get(name, 0)
    }
    assert not grown
