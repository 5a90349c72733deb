"""sandboxctl: the command list."""

import signal
import sys
from importlib import import_module
from typing import NoReturn

import click

from sandboxd.cli import output
from sandboxd.model.text import suggest
from sandboxd.version import __version__

#: Each command's `module:attribute` in this package, in the order of the help. Only the one that runs is
#: imported, but the help imports them all: import rich, aiohttp and the daemon's extras inside functions.
COMMANDS: dict[str, str] = {
    "run": "run_exec:run",
    "create": "lifecycle:create",
    "exec": "run_exec:execute",
    "shell": "shell:shell",
    "cp": "cp:cp",
    "ls": "lifecycle:ls",
    "inspect": "lifecycle:inspect",
    "renew": "lifecycle:renew",
    "rm": "lifecycle:rm",
    "fork": "fork_pause:fork",
    "pause": "fork_pause:pause",
    "resume": "fork_pause:resume",
    "checkpoint": "fork_pause:checkpoint",
    "export": "export_import:export",
    "import": "export_import:import_saved",
    "network": "network_forward:network",
    "network-log": "network_forward:network_log",
    "forward": "network_forward:forward",
    "template": "templates:template",
    "status": "status:status",
    "top": "top:top",
    "why": "why:why",
    "trace": "trace:trace",
    "topology": "status:topology",
    "setup": "setup:setup",
    "doctor": "doctor_drain:doctor",
    "selftest": "selftest:selftest",
    "drain": "doctor_drain:drain",
    "config": "config_check:config",
}


class _Commands(output.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            ctx.fail(f"no such command {cmd_name!r}; {suggest(cmd_name, COMMANDS)}")
        module, _, attribute = COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(import_module(f"{__name__}.{module}"), attribute)
        return command


@click.group(
    "sandboxctl",
    cls=_Commands,
    examples="""
        sandboxctl run -- python3 -c 'print(6 * 7)'
        sandboxctl status
        sandboxctl --url http://node7:7070 --token "$TOKEN" ls
    """,
)
@click.option("--url", metavar="URL", help="The daemon. Default: SANDBOXD_URL, else the local socket.")
@click.option("--token", metavar="TOKEN", help="Its token, for TCP. Default: SANDBOXD_TOKEN.")
@click.version_option(__version__, message="%(prog)s %(version)s")
def sandboxctl(url: str | None, token: str | None) -> None:
    """Run code in sandboxd's sandboxes, and look after its host."""


def main() -> NoReturn:
    # Unwind as after Ctrl-C, so that no sandbox or half-copied file stays behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    output.run(sandboxctl)
