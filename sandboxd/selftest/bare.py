"""Cycles through the daemon, in turns with restores of its snapshot by Firecracker alone."""

import asyncio
import os
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

from sandboxd.backends.firecracker import snapshot
from sandboxd.backends.firecracker.api import check
from sandboxd.guestlink import GuestLink, Launch, dial_vsock
from sandboxd.host.jail import BINARY, MEMORY, SCRATCH_DISK, VM_STATE, Jail, is_read_only_drive
from sandboxd.host.restorer.load import finish, load
from sandboxd.host.tap import inside, make_tap
from sandboxd.model.units import format_duration
from sandboxd.selftest.trial import (
    LABELS,
    PATIENCE,
    TEMPLATE,
    Failed,
    Trial,
    expect,
    network_namespace,
    wait_until,
)

_CYCLES = 7
_COMMAND, _OUTPUT = ["/bin/echo", "ok"], b"ok\n"


def time_cycles(trial: Trial) -> str:
    client, store = trial.client, trial.config.store
    ours, theirs = trial.samples["first result"], trial.samples["first result, bare"] = [], []

    def pool_is_full() -> bool:
        template = client.template(TEMPLATE)
        return template.pooled >= template.pool_target

    with network_namespace() as namespace, tempfile.TemporaryDirectory(dir=store) as scratch:
        make_tap(namespace, owner=0)
        # A jail has the snapshot's files under the names that it records, and its node's copy of the memory.
        with trial.create() as box:
            jails = store / "jails"  # or a worker's folder in there
            root = Jail(
                next(filter(Path.exists, (it / BINARY / box.id for it in (jails, *jails.iterdir()))))
            ).root
            names = [VM_STATE, MEMORY, *filter(is_read_only_drive, os.listdir(root))]
            files = {name: Path(scratch, name) for name in names}
            for name, link in files.items():
                os.link(root / name, link)
            cpus = os.sched_getaffinity(box.info.pid)
        disk = store / "images" / str(client.template(TEMPLATE).key) / SCRATCH_DISK
        for cycle in range(_CYCLES):
            wait_until(pool_is_full, "the pool does not fill")
            began = time.monotonic()
            result = client.run(_COMMAND, template=TEMPLATE, labels=LABELS)
            ours.append(time.monotonic() - began)
            expect(result.stdout == _OUTPUT, f"echo printed {result.stdout!r}")

            wait_until(pool_is_full, "the pool does not fill")
            began = time.monotonic()
            (jail := Jail(Path(scratch, str(cycle)))).populate(files, disk, uid=0)
            theirs.append(_restore(store / "bin" / BINARY, jail, namespace, cpus) - began)
    mine, bare = median(ours), median(theirs)
    return (
        f"a first result took {format_duration(mine)}, and {format_duration(bare)} from bare Firecracker,"
        f" which is {bare / mine:.1f} times as long"
    )


def _restore(firecracker: Path, jail: Jail, namespace: Path, cpus: set[int]) -> float:
    """Returns when its command's result came, on the monotonic clock."""
    argv, quiet = [str(firecracker), "--api-sock", Jail.API_SOCKET], subprocess.DEVNULL
    with inside(namespace):
        vmm = subprocess.Popen(argv, cwd=jail.root, stdin=quiet, stdout=quiet, stderr=quiet)
    with vmm:
        try:
            os.sched_setaffinity(vmm.pid, cpus)
            request = snapshot.load_request(track_dirty_pages=False)
            if not (loaded := finish(load(jail.folder, vmm.pid, request))):
                raise Failed(f"bare Firecracker exited with {vmm.wait()}")
            check(loaded[1], "the snapshot")
            return asyncio.run(_ask(jail))
        finally:
            vmm.kill()


async def _ask(jail: Jail) -> float:
    async def dial() -> socket.socket:
        with jail.socket(Jail.VSOCK) as path:
            return await dial_vsock(path)()

    link = GuestLink(dial, patience=PATIENCE)
    try:
        outcome = await link.run("selftest", Launch(_COMMAND, {}, "/", ""))
        expect(outcome.stdout == _OUTPUT, f"echo printed {outcome.stdout!r} under bare Firecracker")
        return time.monotonic()
    finally:
        link.close()
