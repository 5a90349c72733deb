"""`sandboxd`: the daemon."""

import asyncio
import gc
import os
import pickle
import resource
import signal
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sandboxd.cli import output
from sandboxd.config import DEFAULT_PATH, Config, load_config
from sandboxd.errors import ConfigError, HostError
from sandboxd.host import journal
from sandboxd.version import __version__
from sandboxd.workers import WORKER_VARIABLE

if TYPE_CHECKING:
    from sandboxd.workers.messages import Start


class _BadConfig(click.ClickException):
    exit_code = os.EX_CONFIG  # the unit does not restart on it


@output.command(
    "sandboxd",
    examples="""
        systemctl start sandboxd
        sandboxd --check
        sandboxd --config ./sandboxd.toml
    """,
)
@click.option("--config", "path", type=Path, default=DEFAULT_PATH, show_default=True, help="The config file.")
@click.option("--check", is_flag=True, help="Only check the config.")
@click.version_option(__version__)
def daemon(path: Path, check: bool) -> None:
    """Serve sandboxes. SIGHUP reads the config again.

    Under systemd, leased sandboxes outlive a restart. Started by hand, it has no cgroups, and its
    sandboxes end with it.
    """
    if descriptor := os.environ.pop(WORKER_VARIABLE, None):
        with open(int(descriptor), "rb") as file:
            start = pickle.load(file)
        return _run(start.config, _work(start))
    try:
        config = load_config(path)
        if not check:
            _run(config, _serve(path.absolute(), config, None))
    except ConfigError as error:
        if check or not (earlier := _config_of_live_leases()):
            raise _BadConfig(str(error)) from None
        _run(earlier, _serve(path.absolute(), earlier, f"{error} (the old config stays in force)"))


def _config_of_live_leases() -> Config | None:
    if runtime_dir := os.environ.get("RUNTIME_DIRECTORY"):
        from sandboxd.engine.settings import last_good_config

        return last_good_config(Path(runtime_dir))
    return None


def _run(config: Config, work: Coroutine[None, None, None]) -> None:
    journal.set_level(config.log_level)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    os.umask(0o022)
    try:
        import uvloop
    except ImportError:
        work.close()
        raise HostError("the daemon's dependencies are missing", "pip install 'sandboxd[daemon]'") from None
    uvloop.run(work)


async def _serve(path: Path, config: Config, trouble: str | None) -> None:
    from sandboxd.daemon import serve

    loop, stop, reload = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGHUP, reload.set)
    async with serve(path, config) as engine:

        async def follow_reloads() -> None:
            while await reload.wait():
                reload.clear()
                with suppress(ConfigError):  # it is logged, and shown in `status`
                    engine.host.reload()

        engine.host.settings.remember()
        if trouble:
            engine.host.settings.error = trouble
            journal.log("error", "bad_config", trouble)
        # What start-up has made lives for good, and need not be walked by every collection.
        gc.freeze()
        journal.log("info", "started", f"sandboxd {__version__} serves {config.backend} on {config.socket}")
        journal.notify("READY=1")
        chores = [asyncio.create_task(chore) for chore in (follow_reloads(), _feed_watchdog())]
        engine.host.holder_gone.add_done_callback(lambda _: stop.set())
        await stop.wait()
        journal.notify("STOPPING=1")
        for chore in chores:
            chore.cancel()
        if engine.host.holder_gone.done():
            raise HostError("the holder has stopped, and its sandboxes with it")


async def _work(start: "Start") -> None:
    from sandboxd.daemon import serve_as_worker

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    for number in (signal.SIGINT, signal.SIGHUP):  # a terminal sends them to the main process too
        loop.add_signal_handler(number, lambda: None)
    async with serve_as_worker(start) as launcher_gone:
        gc.freeze()
        launcher_gone.add_done_callback(lambda _: stop.set())
        await stop.wait()


async def _feed_watchdog() -> None:
    """From the event loop, so that a loop that hangs gets the daemon restarted."""
    while period := int(os.environ.get("WATCHDOG_USEC", 0)) / 1e6:
        journal.notify("WATCHDOG=1")
        await asyncio.sleep(period / 4)


def main() -> None:
    output.run(daemon)
