"""At start: which workers the daemon runs. And their launchers, which outlive it as the holder does."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

from sandboxd.config import Config
from sandboxd.engine.leases.exits import ExitReasons
from sandboxd.engine.records import leases_on_record, records_folder
from sandboxd.host.cgroups import remove_cgroup
from sandboxd.host.files import own_folder, remove_tree
from sandboxd.host.launcher import WORKER_LAUNCHER
from sandboxd.host.launcher.client import Launcher, launcher_command
from sandboxd.host.slots import Claims
from sandboxd.model.ids import MOST_WORKERS
from sandboxd.model.roster import MAIN, Roster

_CPUS_PER_WORKER = 32


def worker_count(config: Config, cpus: int) -> int:
    if config.workers != "auto":
        return config.workers
    return min(max(1, round(cpus / _CPUS_PER_WORKER)), MOST_WORKERS)


async def draw_up_roster(config: Config, holder: Launcher) -> Roster:
    """A worker that the config no longer wants still runs if it has leases. The others' launchers end."""
    count = worker_count(config, len(os.sched_getaffinity(holder.pid)))
    active = tuple(range(1, count + 1)) if count > 1 else (MAIN,)
    leased = leases_on_record(config.runtime_dir)
    workers = tuple(sorted({*active, *leased.values()} - {MAIN}))
    for name in [name for name in holder.children if name.startswith(WORKER_LAUNCHER)]:
        if (number := int(name.removeprefix(WORKER_LAUNCHER))) not in workers:
            await _end_launcher(config, holder, number)
            records = records_folder(config.runtime_dir)
            ExitReasons(records).take_over(ExitReasons(Roster(me=number).own(records)))
    if not workers:
        remove_tree(_claims_folder(config))
        return Roster()
    ended = ExitReasons(records_folder(config.runtime_dir)).failed()
    return Roster(MAIN, active, workers, dict.fromkeys(ended, MAIN) | leased, config.fleet.tag)


def claims_of(config: Config, process: int) -> Claims:
    return Claims(_claims_folder(config), process)


def launcher_socket(config: Config, worker: int) -> Path:
    return own_folder(Roster(me=worker).own(config.runtime_dir)) / "launcher.sock"


async def require_launcher(config: Config, holder: Launcher, worker: int) -> None:
    if (name := f"{WORKER_LAUNCHER}{worker}") not in holder.children:
        await _end_launcher(config, holder, worker)
        await holder.spawn(name, launcher_command(str(launcher_socket(config, worker)), "--worker"))


async def _end_launcher(config: Config, holder: Launcher, worker: int) -> None:
    """With its slots. A launcher that was killed has left its VMMs running in them."""
    if process := holder.children.get(f"{WORKER_LAUNCHER}{worker}"):
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGTERM)
        await process.wait()
    claims = claims_of(config, worker)
    for index in claims.held():
        cgroups = holder.cgroup.glob(f"node*/slot{index}") if holder.cgroup else ()
        if all([await asyncio.to_thread(remove_cgroup, path) for path in cgroups]):
            claims.give_up(index)


def _claims_folder(config: Config) -> Path:
    """Among the records, so that the claims end with the holder."""
    return records_folder(config.runtime_dir) / ".slots"
