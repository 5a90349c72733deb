"""A two-node machine with systemd, cgroup v2 and KVM, for running sandboxd from this checkout."""

import argparse
import os
import shlex
from pathlib import Path

from . import lockup, machine, ssh
from .debian import RELEASES
from .errors import ToolError
from .machine import Machine
from .shape import Shape, parse_mib

# As env(1) and timeout(1) have it, so that `run` can tell its own failure from the command's.
FAILED = 125
EXAMPLES = """\
examples:
  tools/testhost up && eval "$(tools/testhost env)"
  tools/testhost run -- journalctl -u sandboxd
  tools/testhost up --cpus 8 --threads 2
  tools/testhost up --release trixie
  tools/testhost --second run -- ip address
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tools/testhost",
        description=__doc__,
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--second",
        dest="folder",
        action="store_const",
        const=machine.SECOND,
        default=machine.FIRST,
        help="mean the second test host, which a cable joins to the first",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    up = commands.add_parser(
        "up",
        help="boot it if needed, install this checkout and wait for the python template",
        epilog="An option left out keeps the running host's value. Another value means a reboot.",
    )
    up.add_argument("--no-install", action="store_true", help="boot only, without sandboxd")
    up.add_argument("--cpus", type=int, help=f"CPUs in all (at first {Shape.cpus})")
    up.add_argument("--threads", type=int, help=f"threads a core, 1 or 2 (at first {Shape.threads})")
    up.add_argument("--memory", help=f"memory in all, such as 8G (at first {Shape.memory_mib}M)")
    up.add_argument("--release", choices=RELEASES, help=f"of Debian (at first {Shape.release})")
    run = commands.add_parser("run", help="run a command there as root", usage="%(prog)s -- CMD...")
    run.add_argument("argv", nargs=argparse.REMAINDER, metavar="CMD")
    watch = commands.add_parser(
        "watch",
        help="do `up`, then run a command here with its variables; again after a lock-up",
        usage="%(prog)s -- CMD...",
    )
    watch.add_argument("argv", nargs="+", metavar="CMD")
    commands.add_parser("env", help="print the export lines that point clients at it")
    commands.add_parser("status", help="describe it; fails unless it runs and answers")
    commands.add_parser("down", help="end it and delete its disks")
    return parser


def _running(folder: Path) -> Machine:
    host = machine.recorded(folder)
    if host is None:
        raise ToolError("no test host is running; start one with `tools/testhost up`")
    lockup.check_alive(folder)
    return host


def _run(folder: Path, argv: list[str]) -> int:
    argv = argv[1:] if argv[:1] == ["--"] else argv
    if not argv:
        raise ToolError("no command to run; write `tools/testhost run -- CMD...`")
    # A terminal merges stdout and stderr, which is harmless only where both go to one anyway.
    return ssh.run(_running(folder), argv, terminal=all(map(os.isatty, range(3))))


def _env(folder: Path) -> None:
    for name, value in _running(folder).variables().items():
        print(f"export {name}={shlex.quote(value)}")


def _status(folder: Path) -> None:
    from .service import template

    host = _running(folder)
    uptime = ssh.script(host, "uptime", doing="run a command").strip()
    print(f"machine   {host}")
    print(f"uptime    {uptime}")
    print(f"QEMU      pid {machine.live_pid(folder / machine.PIDFILE)}")
    print(f"console   {folder / machine.CONSOLE}")
    print(f"API       {host.url}")
    print(f"template  {template(host).state}")


def main() -> int:
    arguments = _parser().parse_args()
    folder = arguments.folder
    # Tests call `run` by the hundred, so what only the other commands need is imported late.
    match arguments.command:
        case "run":
            return _run(folder, arguments.argv)
        case "watch":
            from .watch import watch

            return watch(arguments.argv, folder)
        case "env":
            _env(folder)
        case "status":
            _status(folder)
        case "up":
            from .up import up

            memory_mib = None if arguments.memory is None else parse_mib(arguments.memory)
            asked = {name: getattr(arguments, name) for name in ("cpus", "threads", "release")}
            asked["memory_mib"] = memory_mib
            changes = {name: value for name, value in asked.items() if value is not None}
            up(changes, not arguments.no_install, folder)
        case "down":
            from .up import down

            down(folder)
    return 0
