"""`sandboxctl run` and `exec`."""

import base64
import sys
from typing import Any, NoReturn

import click
import msgspec

from sandboxd.cli import output
from sandboxd.cli.sandboxctl import shared
from sandboxd.cli.sandboxctl.attach import attach
from sandboxd.cli.sandboxctl.progress import showing_build
from sandboxd.cli.sandboxctl.shared import Pairs, connect
from sandboxd.client.calls import ExecOptions
from sandboxd.client.sync import Sandbox
from sandboxd.model.command import ExecResult
from sandboxd.model.units import format_duration, format_size

# As in timeout(1) and docker run.
TIMED_OUT = 124
OWN_FAILURE = 125
# The lease is renewed meanwhile. This bounds how long a sandbox outlives a sandboxctl that was killed.
HELD_TTL = 120.0
_TIMEOUT = shared.duration_type(0, 366)
_STATUSES = """\
The exit status is CMD's own; or 124 after a time-out, 125 if sandboxd failed, 127 if CMD is missing.
Stdin is passed on. So is the first Ctrl-C or SIGTERM; the second kills CMD."""


class _TakesCommandLine(output.Command):
    """Everything from CMD on is CMD's, with or without a `--` before it."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, click.Option)]
        take_values = {name for option in options if not option.is_flag for name in option.opts}
        ours = len(self.params) - len(options) - 1
        index = 0
        while index < len(args) and args[index] != "--":
            if not args[index].startswith("-"):
                if not ours:
                    return super().parse_args(ctx, [*args[:index], "--", *args[index:]])
                ours -= 1
            index += 2 if args[index] in take_values else 1
        return super().parse_args(ctx, args)


_command_options = output.together(
    shared.process_options,
    click.option("--timeout", type=_TIMEOUT, help="Kill CMD after this long. Default: never."),
    click.option("--wall-clock", is_flag=True, help="Count time that the host takes from CMD too."),
    click.option("-n", "--no-stdin", is_flag=True, help="Leave stdin unread, and give CMD none."),
    click.option("--json", "as_json", is_flag=True, help="Print the output and result as JSON."),
    click.argument("argv", metavar="[--] CMD [ARG]...", nargs=-1, required=True),
)


@click.command(
    cls=_TakesCommandLine,
    failure=OWN_FAILURE,
    epilog=_STATUSES,
    examples="""
        sandboxctl run -- python3 -c 'print(6 * 7)'
        sandboxctl run --timeout 10s -- python3 - < solution.py
        sandboxctl run --json -- sh -c 'ls / | wc -l' | jq .timing
    """,
)
@shared.template_option
@shared.image_option
@shared.size_options
@shared.label_option
@shared.network_option
@shared.wait_option
@_command_options
def run(
    template: str,
    image: str | None,
    vcpus: int | None,
    memory: int | None,
    disk: int | None,
    labels: Pairs,
    network: str | list[str] | None,
    wait: float | None,
    **command: Any,
) -> NoReturn:
    """Run a command in a new sandbox, then destroy it."""
    client = connect()
    # A script takes stderr for the command's own.
    with showing_build(client, (image or template) if sys.stderr.isatty() else None):
        sandbox = client.create(
            template,
            image=image,
            labels=dict(labels),
            network=network,
            timeout=wait,
            ttl=HELD_TTL,
            vcpus=vcpus,
            memory=memory,
            disk=disk,
        )
    with sandbox:
        _run_in(sandbox, **command)


@click.command(
    "exec",
    cls=_TakesCommandLine,
    failure=OWN_FAILURE,
    epilog=_STATUSES,
    examples="""
        id=$(sandboxctl create)
        sandboxctl exec $id -- sh -c 'echo 42 > answer'
        sandboxctl exec $id -e LANG=C --timeout 5s -- cat answer
    """,
)
@shared.id_argument
@_command_options
def execute(sandbox_id: str, **command: Any) -> NoReturn:
    """Run a command in an existing sandbox."""
    _run_in(connect().get(sandbox_id), **command)


def _run_in(
    sandbox: Sandbox,
    argv: tuple[str, ...],
    env: Pairs,
    workdir: str | None,
    user: str | None,
    timeout: float | None,
    wall_clock: bool,
    no_stdin: bool,
    as_json: bool,
) -> NoReturn:
    options = ExecOptions(
        env=dict(env), cwd=workdir, user=user, timeout=timeout or None, wall_clock=wall_clock
    )
    result = attach(sandbox, argv, options, stdin=not no_stdin, stream=not as_json)
    if as_json:
        output.print_json(_as_json(sandbox, result))
    if result.timed_out:
        output.note(f"the command timed out after {format_duration(timeout or result.duration)}")
    if result.oom_killed:
        output.note(f"the command ran out of memory; the sandbox has {format_size(sandbox.info.memory)}")
    if result.crashed:
        output.note("the command crashed its sandbox")
    sys.exit(TIMED_OUT if result.timed_out else result.exit_code or int(result.crashed))


def _as_json(sandbox: Sandbox, result: ExecResult) -> dict[str, object]:
    fields: dict[str, object] = {"sandbox_id": sandbox.id, **msgspec.structs.asdict(result)}
    for name, data in (("stdout", result.stdout), ("stderr", result.stderr)):
        fields[name] = text = data.decode(errors="replace")
        if text.encode() != data:
            fields[f"{name}_base64"] = base64.b64encode(data).decode()
    return fields
